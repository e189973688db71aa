"""d3gen distill"""

from pathlib import Path
from typing import Annotated, Any

import typer

from d3gen.commands.flags import add_flags
from d3gen.config import load_settings
from d3gen.errors import InputError
from d3gen.training.settings import DistillSettings


@add_flags(DistillSettings)
def run_command(
    inputs: Annotated[
        list[Path], typer.Argument(help="Run directories, Parquet exports or .jsonl files of trajectories.")
    ],
    out: Annotated[Path, typer.Option(help="The student directory. The same command resumes it.")],
    config: Annotated[
        Path | None,
        typer.Option(help="A YAML file of settings, which a large teacher needs. Flags override it."),
    ] = None,
    **flags: Any,
) -> None:
    """Train a student that unmasks more tokens at a time than its teacher."""
    from d3gen.run import signals

    if signals.is_under_torchrun():
        signals.set_parent_death_signal()
    settings = load_settings(config, flags, DistillSettings)
    paths = [path.expanduser() for path in inputs]
    if missing := [path for path in paths if not path.exists()]:  # before torch loads
        raise InputError(f"{missing[0]} does not exist")

    from d3gen.training.distill import distill

    distill(paths, out.expanduser(), settings)
