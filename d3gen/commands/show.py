from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from d3gen.errors import InputError
from d3gen.utils.formatting import escape_controls


def run_command(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The run directory.")],
    id: Annotated[str, typer.Argument(help="The problem's id: the input's own, else its row number.")],
    sample: Annotated[int | None, typer.Option(min=0, help="Which sample, from 0.")] = None,
    attempt: Annotated[
        int | None, typer.Option(min=0, help="Which attempt, from 0. Default: the kept one, else the last.")
    ] = None,
    step: Annotated[int | None, typer.Option(min=0, help="Show the state after this many steps.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="The teacher's directory or hub id, if it has moved since the run.")
    ] = None,
) -> None:
    """Print one trajectory, coloured by the step that unmasked each token."""
    from rich.console import Console

    from d3gen.report.terminal import render_trajectory, select_attempt
    from d3gen.report.tokens import TokenDecoder
    from d3gen.run.reading import Run
    from d3gen.run.storage.manifest import read_manifest

    manifest = read_manifest(directory)
    with ThreadPoolExecutor(1) as pool:  # NumPy reads the index while the tokenizer's library is imported
        future = pool.submit(Run, directory, manifest)
        decoder, run = TokenDecoder(manifest, tokenizer), future.result()
    if not (attempts := run.find_attempts(id)):
        examples = ", ".join(dict.fromkeys(record.id for record in run.read_records(run.entries[:3])))
        hint = f"its ids begin {examples}" if examples else "it has no attempts yet"
        raise InputError(f"{directory} has no attempt with id {id}; {hint}")
    selected = select_attempt(attempts, sample, attempt)
    if decoder.warning:
        typer.echo(escape_controls(decoder.warning), err=True)
    others, steps = (
        [record for record in attempts if record is not selected],
        selected.steps if step is None else step,
    )
    text = render_trajectory(selected, decoder.decode_tokens(selected), steps, others)
    Console(soft_wrap=True).print(text)
