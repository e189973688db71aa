"""d3gen verify"""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from d3gen.commands.flags import add_flags
from d3gen.config import VerifierSettings, load_settings


@add_flags(VerifierSettings)
def run_command(
    directory: Annotated[Path, typer.Argument(help="A run directory that no job is using.")],
    json: Annotated[bool, typer.Option("--json", help="Print what changed and the summary as JSON.")] = False,
    **flags: Any,
) -> None:
    """Verify every stored response again, with no GPU, record the changes and merge."""
    from d3gen.run.metrics.display import format_result
    from d3gen.run.operations.verify import verify_run
    from d3gen.run.storage.manifest import read_manifest
    from d3gen.run.storage.resume import reject_missing_verifier
    from d3gen.utils.atomic_io import format_json

    if flags["verifier"] is None:
        reject_missing_verifier(read_manifest(directory))
    with closing(load_settings(None, flags, VerifierSettings).create_verifier()) as verifier:
        result = verify_run(directory, verifier)
    print(format_json(result) if json else f"{result}\n{format_result(result.summary, directory)}")
