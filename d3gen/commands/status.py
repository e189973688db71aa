"""d3gen status"""

from pathlib import Path
from typing import Annotated

import typer


def run_command(
    directory: Annotated[Path, typer.Argument(help="A run directory, live or stopped.")],
    json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Show a run's progress, yield, throughput, power and ETA."""
    from d3gen.run.operations.status import read_status
    from d3gen.utils.atomic_io import format_json

    status = read_status(directory)
    print(format_json(status.to_dict()) if json else status)
