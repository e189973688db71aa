"""d3gen generate"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from d3gen.commands.flags import add_flags
from d3gen.config import Settings, validate_settings
from d3gen.errors import InputError, Stopped
from d3gen.utils.formatting import print_message


@add_flags(Settings)
def run_command(
    config: Annotated[
        Path | None,
        typer.Argument(help="A YAML file of settings, or a run directory to resume. Flags override it."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the columns, the first prompt and the lengths, and stop.")
    ] = False,
    print_workers: Annotated[bool, typer.Option("--print-workers", hidden=True)] = False,  # for node.sh
    json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    **flags: Any,
) -> None:
    """Decode problems, verify the answers and keep the trajectories. The same command again resumes."""
    from d3gen.run import signals

    if signals.is_under_torchrun():
        signals.set_parent_death_signal()
    from d3gen.api.generation import merge_settings

    settings = validate_settings(merge_settings(config, flags))
    if dry_run and json:
        raise InputError("--dry-run has no JSON form; remove --json")

    from d3gen.run.job import format_dry_run, load_inputs
    from d3gen.run.launch import KILL_TIMEOUT, get_world_size, launch_job
    from d3gen.run.metrics.display import format_result

    if print_workers or dry_run:
        print(format_dry_run(load_inputs(settings, weights=False)) if dry_run else get_world_size(settings))
        return
    if settings.out is None:
        raise InputError("out is not set: give --out, the run directory")
    try:
        signals.SignalHandler(KILL_TIMEOUT + 1)
        if not signals.is_under_torchrun():
            print(format_result(launch_job(settings), settings.out, json))
            return
        from d3gen.run.worker.process import run_under_torchrun

        status = run_under_torchrun(settings)
    except signals.Interrupted as interrupt:
        raise Stopped(str(interrupt)) from None
    if status.summary:
        with suppress(BrokenPipeError):
            print(format_result(status.summary, settings.out, json), flush=True)
    elif status.message:
        print_message(status.message)
    os._exit(status.code)  # a stalled thread must not keep the process alive
