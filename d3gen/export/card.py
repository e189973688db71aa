"""The dataset card: which teacher made the trajectories, how, and at what cost."""

from pathlib import Path
from typing import Any

import yaml

from d3gen.config import AttemptSettings, DecodingSettings
from d3gen.export.formats import ExportSource
from d3gen.problems.source import expand_entries
from d3gen.run.metrics.statistics import compute_statistics
from d3gen.run.metrics.summary import Summary, summarize_run
from d3gen.run.storage.manifest import Manifest
from d3gen.run.storage.outcomes import REASON_CODES
from d3gen.utils.formatting import format_duration, format_table

# A card is published, so it takes settings by name and never this machine's directories.
SETTINGS = (
    "model", "data", "subset", "split", "exclude", "shuffle", "keep_duplicates", "instruction",
    "prompt_template", "system_prompt", *AttemptSettings.model_fields, *DecodingSettings.model_fields,
    "engine", "dtype", "quantization",
)  # fmt: skip

TEMPLATE = """\
---
task_categories: [text-generation]
tags: [d3gen, diffusion-language-model, distillation, synthetic]
configs:
- config_name: default
  data_files:
  - split: train
    path: data/train-*.parquet
---

# Unmasking trajectories

{rows:,} answers by a diffusion language model, each with the order in which its tokens were unmasked.
{correct:,} of them were accepted automatically, by {verifier}.
The licences of the teacher and of the problems still apply.

## Teacher and settings

{settings}

## Yield

{kept:,} trajectories were kept, for {solved:,} of {problems:,} problems. {state}

| Pass | Temperature | Attempts | Correct | Yield | Tokens per forward |
|---|---|---|---|---|---|
{passes}

Tokens per forward is output tokens over denoising steps.

{statistics}## Time and energy

Decoding took {time}. {energy}

## Columns

| Column | Meaning |
|---|---|
| `id`, `idx`, `sample`, `attempt` | The input's id, its position in the run, and the sample and attempt |
| `question`, `gt_answer`, `history` | The problem, its ground truth, and earlier chat turns, if any |
| `generated_text`, `llm_answer` | The answer without special tokens, and its final answer |
| `is_correct`, `reason`, `finish` | The verdict, and why decoding ended |
| `prompt_ids`, `output_ids` | Token ids; the output includes its stop token |
| `step_map`, `confidence` | The step (from 0) that unmasked each output token, and its probability then |
| `edits` | `[step, position, new token, old token]` for each token replaced after unmasking |
| `steps`, `temperature`, `gen_length` | This attempt's denoising steps, temperature and length limit |
| `tail_*` | The same for the last block's positions beyond the end of the output |
| `source` | The name of the problem's source |
| `pass_rate` | The problem's correct attempts over all its attempts, retries and duplicates included |
| `extra` | The kept input columns, if any |

After step s, the positions with `step_map <= s` are unmasked. Each holds the old token of its first edit
later than s, or else its entry of `output_ids`.
"""


def format_dataset_card(source: ExportSource) -> str:
    manifest, summary = source.run.manifest, summarize_run(source.run)
    settings = {name: value for name, value in get_public_settings(manifest).items() if value is not None}
    settings |= source.settings.model_dump(exclude_defaults=True)
    settings |= {"family": manifest.family, "model_digest": manifest.identity.model}
    settings |= {f"{name}_commit": pin.commit for name, pin in manifest.hub.items()}
    passes = [
        f"| {item.attempt + 1} | {item.temperature:g} | {item.attempts:,} | {item.correct:,} "
        f"| {item.yield_ or 0:.1%} | {item.tokens_per_forward or 0:.2f} |"
        for item in summary.passes
        if item.attempts
    ]
    return TEMPLATE.format(
        rows=source.row_count,
        correct=int((source.entries["reason"] == REASON_CODES["correct"]).sum()),
        settings=_format_code_block(
            yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, allow_unicode=True, width=100)
        ),
        statistics=_format_statistics(source),
        # A custom verifier's name may be a path of this machine.
        verifier=f"a custom verifier (digest {manifest.verifier.digest[:12]})"
        if manifest.verifier
        else "d3gen's comparison with the ground truth",
        kept=summary.kept,
        solved=summary.solved,
        problems=summary.problems,
        state="The run was complete." if summary.complete else "The run was unfinished when it was exported.",
        passes="\n".join(passes),
        time=format_duration(summary.seconds),
        energy=_format_energy(summary),
    )


def get_public_settings(manifest: Manifest) -> dict[str, Any]:
    settings = {name: manifest.settings[name] for name in SETTINGS if name in manifest.settings}
    settings["model"] = _strip_directories(settings["model"])
    for name in settings.keys() & {"data", "exclude"}:
        names = [_strip_directories(entry["data"]) for entry in expand_entries(settings[name])]
        settings[name] = ", ".join(names) or None
    return settings


def _format_statistics(source: ExportSource) -> str:
    statistics = compute_statistics(source.run)
    statistics.dropped.update({f"not selected: {cause}": count for cause, count in source.unselected.items()})
    tables = statistics.to_tables()
    # The titles are inside the code blocks too, since they name the user's columns.
    blocks = [
        _format_code_block(f"{title}\n\n{format_table(header, rows)}") for title, header, rows in tables
    ]
    return "## Acceptance and drops\n\n" + "\n\n".join(blocks) + "\n\n"


def _strip_directories(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name


def _format_code_block(text: str) -> str:
    """Indented and not fenced, so that no text of the user's can close it."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _format_energy(summary: Summary) -> str:
    if summary.kwh is None:
        return "The GPUs' energy was not measured, or for too little of the run to give a total."
    detail = f", or {summary.joules_per_kept:,.1f} J per kept trajectory" if summary.joules_per_kept else ""
    return f"The GPUs used {summary.kwh:.4g} kWh, as NVML reported it{detail}, failed attempts included."
