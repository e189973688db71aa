"""From settings to a job: everything that can be validated before a worker starts."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from d3gen.config import Settings
from d3gen.errors import InputError
from d3gen.models.checkpoint import Checkpoint
from d3gen.problems.mixture import Mixture, load_mixture
from d3gen.problems.ordering import encode_bitmap
from d3gen.problems.preview import format_preview
from d3gen.problems.source import SourceEntry
from d3gen.problems.tokenizer import PromptTokenizer, resolve_special_ids
from d3gen.records import Problem, VerifierIdentity
from d3gen.run.storage.manifest import HubRevision, Identity, Input, Manifest
from d3gen.run.storage.resume import explain_released_input, read_resumed_manifest, reject_missing_verifier
from d3gen.run.storage.revisions import pin_revisions

MAX_ATTEMPTS = 200_000_000  # rows * samples * temperatures: every worker holds a byte for each


@dataclass(frozen=True)
class Inputs:
    """The problems and the model that settings name. `eval` and `doctor` need no more than this."""

    settings: Settings  # with the model's and the machine's defaults resolved
    mixture: Mixture
    tokenizer: PromptTokenizer
    checkpoint: Checkpoint
    hub: dict[str, HubRevision]
    verifier: VerifierIdentity | None


@dataclass(frozen=True)
class Job:
    """What the launcher passes to its workers."""

    settings: Settings
    manifest: Manifest  # as a new run would have it
    problems: list[Problem]
    model_directory: Path
    run_directory: Path
    warnings: list[str]

    @cached_property
    def tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self.model_directory, self.settings.instruction)


def load_inputs(settings: Settings, weights: bool = True) -> Inputs:
    """Cheap checks come first. Without `weights`, nothing large is downloaded and torch is not imported."""
    if settings.verifier is None:
        reject_missing_verifier(read_resumed_manifest(settings.out))
    with closing(settings.create_verifier()) as verifier:
        pinned, hub = pin_revisions(settings)
    with explain_released_input(settings.out):
        mixture = _load_mixture(pinned)
    checkpoint = Checkpoint.open(pinned.model, weights=False)
    tokenizer = PromptTokenizer(checkpoint.directory, settings.instruction)
    tokenizer.check_roles(mixture.problems)
    settings = _resolve_decoding(settings, checkpoint, tokenizer)
    if weights:
        from d3gen.utils.devices import choose_device, choose_dtype

        device = choose_device(settings.device)
        dtype = choose_dtype(settings.dtype, device)
        if settings.deterministic:  # an unsupported device must fail before the setting is stored
            from d3gen.kernels.backend import select_decoding_backend

            select_decoding_backend(settings.kernels, device, dtype, settings.quantization, True)
        settings = settings.model_copy(update={"dtype": str(dtype).removeprefix("torch.")})
        checkpoint = Checkpoint.open(pinned.model)
        if settings.engine == "sglang":
            from d3gen.engine.sglang.server_args import check_support

            check_support(checkpoint, settings.to_decoding(), settings.tensor_parallel)
    return Inputs(settings, mixture, tokenizer, checkpoint, hub, verifier.identity)


def prepare_job(settings: Settings) -> Job:
    inputs = load_inputs(settings)
    settings = _make_paths_absolute(inputs.settings)
    mixture, tokenizer, checkpoint = inputs.mixture, inputs.tokenizer, inputs.checkpoint
    manifest = Manifest(
        family=checkpoint.family.name,
        settings=settings.model_dump(mode="json"),
        identity=Identity(checkpoint.compute_digest(), tokenizer.compute_digest(), mixture.digest),
        hub=inputs.hub,
        verifier=inputs.verifier,
        input=_describe_input(mixture),
    )
    assert settings.out
    directories = checkpoint.directory.absolute(), settings.out
    return Job(settings, manifest, mixture.problems, *directories, mixture.list_warnings())


def load_run_problems(settings: Settings) -> list[Problem]:
    """The problems of the run in `settings.out`, without its model."""
    return _load_mixture(pin_revisions(settings)[0]).problems


def format_dry_run(inputs: Inputs) -> str:
    settings, checkpoint = inputs.settings, inputs.checkpoint
    editing = "" if settings.editing_threshold is None else f", editing above {settings.editing_threshold}"
    name = "entropy_threshold" if checkpoint.family.threshold_rule == "entropy" else "threshold"
    threshold = str(getattr(settings, name)).lower()
    return (
        f"{'Decoding':<17}{checkpoint.family.name}, blocks of {settings.block_length}, "
        f"{settings.steps} steps, {name} {threshold}{editing}, "
        f"at most {settings.gen_length:,} tokens\n"
        f"{'Special ids':<17}mask {settings.mask_id}, stop {', '.join(map(str, settings.eos_ids or ()))}\n"
        + format_preview(inputs.mixture, inputs.tokenizer, checkpoint.model_config.max_model_len)
    )


def _load_mixture(settings: Settings) -> Mixture:
    """A resume keeps the run's order and source names. The digest ignores `limit`, which may be raised."""
    stored = read_resumed_manifest(settings.out)
    num_sources = len(settings.get_sources())
    if stored and not stored.input.sources and num_sources == 1:  # 0.1.0 started it, and kept duplicates
        mixture = load_mixture(
            settings.model_copy(update={"keep_duplicates": True}), settings.seed, names=[None]
        )
    elif stored and len(stored.input.sources) == num_sources:
        names = [source.name for source in stored.input.sources]
        mixture = load_mixture(settings, settings.seed, stored.input.segments, names)
    else:
        mixture = load_mixture(settings, settings.seed)
    problems = mixture.problems[: settings.limit]
    if stored and settings.limit == stored.settings.get("limit") and problems[-1].idx < stored.input.rows:
        # A repaired row must not push the last problem out of the limit.
        problems = [problem for problem in mixture.problems if problem.idx < stored.input.rows]
    if (count := (problems[-1].idx + 1) * settings.samples * len(settings.temperatures)) > MAX_ATTEMPTS:
        raise InputError(
            f"rows x samples x temperatures is {count:,} attempts, "
            f"and a run holds {MAX_ATTEMPTS:,}; lower one of them, or split the input"
        )
    if num_sources == 1 and not settings.shuffle and len(problems) < len(mixture.problems):
        mixture = replace(mixture, skipped=[row for row in mixture.skipped if row.idx < problems[-1].idx])
    return replace(mixture, problems=problems)


def _describe_input(mixture: Mixture) -> Input:
    num_rows, problem_sets = mixture.problems[-1].idx + 1, mixture.problem_sets
    is_unselected = np.ones(num_rows, bool)
    is_unselected[[problem.idx for problem in mixture.problems]] = False
    return Input(
        rows=num_rows,
        skipped=mixture.skipped,
        columns=problem_sets[0].columns,
        rules={rule: str(usage) for rows in problem_sets for rule, usage in rows.applied_rules.items()},
        sources=mixture.sources if mixture.problems[0].source else [],
        excluded=mixture.excluded,
        conflicts=mixture.conflicts,
        segments=mixture.segments,
        unselected=encode_bitmap(np.flatnonzero(is_unselected)),
    )


def _resolve_decoding(settings: Settings, checkpoint: Checkpoint, tokenizer: PromptTokenizer) -> Settings:
    family, config = checkpoint.family, checkpoint.model_config
    if family.threshold_rule == "entropy" and isinstance(settings.threshold, float):
        raise InputError(f"{family.name} ranks by entropy: set entropy_threshold, not threshold")
    mask_id, eos_ids = resolve_special_ids(
        tokenizer, family, settings.mask_id, settings.eos_ids, config.vocab_size
    )
    block_length = settings.block_length or checkpoint.block_length
    if block_length > config.max_model_len:
        raise InputError(f"block_length {block_length} exceeds the model's context of {config.max_model_len}")
    resolved = {
        "mask_id": mask_id,
        "eos_ids": tuple(eos_ids),
        "block_length": block_length,
        "steps": settings.steps or block_length,
        "threshold": (family.threshold or "none") if settings.threshold is None else settings.threshold,
        "gen_length": settings.gen_length if "gen_length" in settings.model_fields_set else family.gen_length,
    }
    settings = settings.model_copy(update=resolved)
    family.check_decoding(settings.to_decoding())
    if not family.attention.uses_kv_cache and settings.gen_length >= config.max_model_len:
        raise InputError(
            f"gen_length={settings.gen_length} leaves no positions for a prompt in the model's context of "
            f"{config.max_model_len}, and {family.name}'s canvas cannot be shortened"
        )
    return settings


def _make_paths_absolute(settings: Settings) -> Settings:
    """So that the run can be resumed, exported and distilled from any working directory."""
    paths = {name: path.absolute() for name in ("out", "log_dir") if (path := getattr(settings, name))}
    paths["model"] = _make_absolute(settings.model)
    paths["exclude"] = tuple(map(_make_absolute, settings.exclude))
    data = settings.data
    paths["data"] = _make_absolute(data) if isinstance(data, str) else tuple(map(_make_absolute, data))
    return settings.model_copy(update=paths)


def _make_absolute(entry: SourceEntry) -> SourceEntry:
    if isinstance(entry, dict):
        return entry | {"data": _make_absolute(entry["data"])}
    path = Path(entry).expanduser()
    return (
        str(path.absolute()) if path.exists() and entry not in ("demo", "demo:train", "demo:test") else entry
    )
