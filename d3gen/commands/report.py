from pathlib import Path
from typing import Annotated

import typer

from d3gen.utils.atomic_io import format_json
from d3gen.utils.formatting import escape_controls


def run_command(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="Run directories, power traces, trainer_state.json files, or the JSON of bench or eval.",
        ),
    ],
    to: Annotated[
        Path | None, typer.Option(help="The page. Default: DIR/report.html for one run, else ./report.html.")
    ] = None,
    json: Annotated[
        bool, typer.Option("--json", help="Print the metrics, and write a page only if --to is given.")
    ] = False,
    tokenizer: Annotated[
        str | None, typer.Option(help="The teacher's directory or hub id, if it has moved since the run.")
    ] = None,
) -> None:
    """Write one self-contained HTML page about runs, benchmarks, power traces, training or evaluations."""
    from d3gen.report.inputs import build_sections, read_input

    inputs = [read_input(path, tokenizer) for path in paths]
    if to or not json:
        from d3gen.report.html import resolve_output_path, write_page

        page = resolve_output_path(paths, to)
        write_page(page, build_sections(inputs))
        typer.echo(escape_controls(f"Wrote {page}"), err=json)
    if json:
        metrics = [{"path": str(item.path), **item.get_metrics()} for item in inputs]
        typer.echo(format_json(metrics if len(metrics) > 1 else metrics[0]))
