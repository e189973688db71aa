"""d3gen merge"""

from pathlib import Path
from typing import Annotated

import typer


def run_command(
    directories: Annotated[list[Path], typer.Argument(help="A run directory, or those of one job's shards.")],
    out: Annotated[
        Path | None, typer.Option("--out", "--to", help="The output directory. Default: the first.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Write trajectories.jsonl and summary.json from a run as it stands, or from several shards."""
    from d3gen.run.metrics.display import format_result
    from d3gen.run.operations.merge import merge_runs

    out = out or directories[0]
    print(format_result(merge_runs(directories, out), out, json))
