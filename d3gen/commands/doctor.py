"""d3gen doctor"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from d3gen.commands.flags import add_flags
from d3gen.config import Settings, load_settings
from d3gen.errors import D3genError
from d3gen.utils.atomic_io import format_json

SETTINGS = (
    "instruction", "gen_length", "block_length", "steps", "threshold", "editing_threshold", "mask_id",
    "entropy_threshold", "eos_ids", "device", "dtype", "quantization", "deterministic", "kernels", "revision",
)  # fmt: skip


@add_flags(Settings, only=SETTINGS)
def run_command(
    model: Annotated[
        str | None, Option(help="Also smoke-test this model: a hub id, a directory, or demo.")
    ] = None,
    out: Annotated[Path, Option(help="The run directory to check. Nothing is written there.")] = Path(),
    json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
    **flags: Any,
) -> None:
    """Check GPUs, memory, kernels, NVML and disk before a long job, and say what to do about problems."""
    from d3gen.doctor.results import CheckResult, format_result
    from d3gen.doctor.runner import run_checks
    from d3gen.doctor.smoke_test import SMOKE_SETTINGS

    settings = load_settings(None, flags | SMOKE_SETTINGS | {"model": "demo" if model is None else model})
    checks, smoke_test = [], None
    for result in run_checks(settings, out, smoke_test=model is not None):
        if not json:
            print(format_result(result), flush=True)
        if isinstance(result, CheckResult):
            checks.append(result)
        else:
            smoke_test = result
    problems = [check.topic for check in checks if check.status == "problem"]
    if json:
        print(format_json({"ok": not problems, "findings": checks, "trial": smoke_test}))
    elif model is None and not problems:
        print("\nAdd --model to check that a checkpoint fits in memory, and smoke-test it on eight problems.")
    if problems:
        raise D3genError(f"not ready for a job; see above for: {', '.join(problems)}")
