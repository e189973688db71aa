"""d3gen eval"""

import math
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import Option

from d3gen.commands.flags import add_flags
from d3gen.config import Settings, load_settings
from d3gen.errors import InputError
from d3gen.run.storage.layout import MANIFEST_FILE
from d3gen.run.storage.output_paths import check_json_output, check_output_path
from d3gen.utils.atomic_io import format_json, write_json
from d3gen.utils.formatting import escape_controls, print_message

RESULT_FILE = "eval.json"
SETTINGS = (
    "data", "subset", "split", "question_column", "answer_column", "id_column", "skip_bad_rows", "limit",
    "answer_option", "answer_list", "answer_comma", "prompt_template", "system_prompt",
    "instruction", "gen_length", "block_length", "steps", "editing_threshold", "max_post_steps",
    "num_to_transfer", "mask_id", "eos_ids", "batch_size", "device", "dtype", "quantization",
    "deterministic", "kernels", "revision", "data_revision", "samples", "sample_temperature", "seed",
    "engine", "tensor_parallel", "workers", "verifier", "verifier_timeout", "verifier_processes",
)  # fmt: skip


@add_flags(Settings, only=SETTINGS)
def run_command(
    model: Annotated[list[str], Option(help="A hub id, a directory, or demo. Repeat it to compare models.")],
    thresholds: Annotated[
        str | None,
        Option(help="Comma-separated confidences. Default: 0.99,0.95,0.9,0.8,0.7,0.5. For Dream, entropies."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="Keep each model and threshold as a run here. It uses every GPU, and resumes."),
    ] = None,
    allow_training_problems: Annotated[
        bool, Option("--allow-training-problems", help="Evaluate a student on problems it was trained on.")
    ] = False,
    to: Annotated[Path | None, Option(help="Also write the JSON here, for d3gen report.")] = None,
    json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
    **flags: Any,
) -> None:
    """Measure accuracy, tokens per forward and tokens/s at each threshold, and AUP."""
    values = None if thresholds is None else _parse_thresholds(thresholds)
    if flags["data"] is None:
        raise InputError("give --data, the problems to evaluate on, such as demo:test")
    models = [load_settings(None, flags | {"model": name, "keep_duplicates": True}) for name in model]
    if to:
        to = check_json_output(to, "eval", "ymax", inputs=flags["data"])
    if out:
        out = check_output_path(out)
        if out.is_file() or (out / MANIFEST_FILE).exists():
            raise InputError(
                f"--out {out} is a file or a run directory; name a directory for the evaluation's runs"
            )
        if out.exists():
            check_json_output(out / RESULT_FILE, "eval", "ymax")

    from d3gen.evaluation.results import format_evaluation
    from d3gen.evaluation.sweep import evaluate_models

    needs_workers = models[0].samples > 1 or models[0].engine != "native" or models[0].workers
    with ExitStack() as stack:
        directory = out or (Path(stack.enter_context(TemporaryDirectory())) if needs_workers else None)
        result = evaluate_models(models, values, print_message, directory, allow_training_problems)
    for path in filter(None, (to, out and out / RESULT_FILE)):
        write_json(path, result)
    print(format_json(result) if json else escape_controls(format_evaluation(result)))


def _parse_thresholds(text: str) -> list[float]:
    try:
        values = [float(item) for item in text.split(",")]
    except ValueError:
        values = [math.nan]
    if not all(0 <= value < math.inf for value in values):
        raise InputError(
            f"--thresholds takes numbers from 0 to 1 (any entropy for Dream), like 0.95,0.9, not {text!r}"
        )
    return list(dict.fromkeys(values))
