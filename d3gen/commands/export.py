import signal
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from d3gen.commands.flags import add_flags
from d3gen.config import load_settings
from d3gen.run.selection import SelectionSettings
from d3gen.utils.atomic_io import format_json
from d3gen.utils.formatting import escape_controls


@add_flags(SelectionSettings)
def run_command(
    run_directory: Annotated[Path, typer.Argument(metavar="DIR", help="The run directory.")],
    format: Annotated[
        Literal["d3llm", "tracerl", "messages", "dparallel", "parquet"],
        typer.Option(help="What the trainer reads."),
    ],
    to: Annotated[Path, typer.Option(help="A directory for d3llm and parquet; a file for the others.")],
    include_failed: Annotated[
        bool, typer.Option("--include-failed", help="Export every attempt, not only the correct ones.")
    ] = False,
    include_unverified: Annotated[
        bool, typer.Option("--include-unverified", help="Also export problems without a ground truth.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
    tokenizer: Annotated[
        str | None, typer.Option(help="The teacher's directory or hub id, if it has moved since the run.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the counts as JSON.")] = False,
    **flags: Any,
) -> None:
    """Write a run's trajectories in a trainer's format."""
    from d3gen.export.exporter import export_run

    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # so that cleanup runs
    result = export_run(
        run_directory,
        format,
        to,
        selection=load_settings(None, flags, SelectionSettings),
        include_failed=include_failed,
        include_unverified=include_unverified,
        overwrite=overwrite,
        tokenizer=tokenizer,
    )
    if json:
        typer.echo(format_json(result))
        return
    typer.echo(
        escape_controls(f"Wrote {result.rows:,} row{'' if result.rows == 1 else 's'} to {result.path}.")
    )
    for cause, count in result.excluded.items():
        typer.echo(f"Excluded {count:,}: {cause}.")
    if result.corrupt_records:
        typer.echo(f"Skipped {result.corrupt_records:,} corrupt records in the run's parts.")
    if not result.complete:
        typer.echo("The run is unfinished, so this is only what it has made so far.")
