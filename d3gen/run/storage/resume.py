"""Applies each setting's `ResumePolicy` to two launches of a run, or to two of its shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from d3gen.config import RESUME_POLICIES, ResumePolicy, Settings
from d3gen.errors import InputError
from d3gen.problems.source import InputSettings
from d3gen.run.storage.layout import MANIFEST_FILE, PARTS_DIRECTORY, TRAJECTORIES_FILE, list_worker_files
from d3gen.run.storage.manifest import Manifest, read_manifest

type Conflict = tuple[str, object, object, str]  # the setting, its two values, and the rule that they break

_DEFAULTS = Settings.model_construct().model_dump(mode="json")
_RELEASED_INPUT_ADVICE = (
    "Its results stay readable, and old and new prompts or answers are never mixed: "
    "finish it with d3gen 0.1.0, or start again with another --out"
)


def read_resumed_manifest(run_directory: Path | None) -> Manifest | None:
    """The manifest, if the directory holds a run that has stored an attempt."""
    if run_directory is None or not (run_directory / MANIFEST_FILE).is_file():
        return None
    has_records = (
        list_worker_files(run_directory / PARTS_DIRECTORY) or (run_directory / TRAJECTORIES_FILE).exists()
    )
    return read_manifest(run_directory) if has_records else None


def format_input_changes(stored: Manifest, requested: Manifest) -> str:
    names = InputSettings.model_fields
    changes = (conflict for conflict in _find_differences(stored, requested) if conflict[0] in names)
    return _format_conflicts(changes, "in the run", "now")


def resolve_manifest(run_directory: Path, requested: Manifest) -> Manifest:
    """The stored run, extended to what is requested. Any setting may change until an attempt is stored."""
    if not (run_directory / MANIFEST_FILE).exists():
        return requested
    stored, settings = read_manifest(run_directory), requested.settings
    if read_resumed_manifest(run_directory):
        _check_released_input(stored, requested, run_directory)
        requested = _inherit_sampling(stored, requested)
        if conflicts := _format_conflicts(_find_resume_conflicts(stored, requested), "in the run", "now"):
            raise InputError(
                f"{run_directory} cannot be resumed with these settings: {conflicts}. "
                "Give the run's values, or another --out"
            )
        # A run that covers all shards still does, though this launch may process only one of them.
        settings = requested.settings | {"shard": stored.attempt_config.shard and settings["shard"]}
    return msgspec.structs.replace(requested, settings=settings, launches=stored.launches)


def has_same_verifier(first: Manifest, second: Manifest) -> bool:
    return (first.verifier and first.verifier.digest) == (second.verifier and second.verifier.digest)


def reject_missing_verifier(stored: Manifest | None) -> None:
    """For a command that was given no verifier."""
    if stored and stored.verifier:
        raise InputError(
            f"the run's verifier is {stored.verifier}, and d3gen runs no code that a run directory names: "
            "give it again with --verifier, or return to the built-in one with d3gen verify --verifier math"
        )


def check_same_job(first: Manifest, second: Manifest, names: tuple[object, object]) -> None:
    """Only settings with the policy FREE may differ."""
    if conflicts := _format_conflicts(_find_differences(first, second), f"in {names[0]}", f"in {names[1]}"):
        raise InputError(f"{names[0]} and {names[1]} are not parts of one job: {conflicts}")


@contextmanager
def explain_released_input(run_directory: Path | None) -> Iterator[None]:
    """Add the way forward to an input error, if the input is that of a run which 0.1.0 started."""
    try:
        yield
    except InputError as error:
        has_manifest = run_directory and (run_directory / MANIFEST_FILE).is_file()
        if not (run_directory and has_manifest) or read_manifest(run_directory).input.rules is not None:
            raise
        cause = f"{error}. d3gen 0.1.0 started {run_directory}, and checked less of its input"
        raise InputError(f"{cause}. {_RELEASED_INPUT_ADVICE}") from error


def _check_released_input(stored: Manifest, requested: Manifest, run_directory: Path) -> None:
    """Raise if a rule that 0.1.0 lacked gives the input of its run other prompts or answers."""
    if stored.input.rules is not None or stored.identity.data == requested.identity.data:
        return
    causes = [f"{rule} ({usage})" for rule, usage in (requested.input.rules or {}).items()]
    skipped_indices = {row.idx for row in stored.input.skipped}
    newly_skipped = [row for row in requested.input.skipped if row.idx not in skipped_indices]
    if causes := causes + list(map(str, newly_skipped[:1])):
        raise InputError(
            f"{run_directory} cannot be resumed: d3gen 0.1.0 started it, and its input is now read "
            f"differently: {'; '.join(causes)}. {_RELEASED_INPUT_ADVICE}"
        )


def _inherit_sampling(stored: Manifest, requested: Manifest) -> Manifest:
    """A multi-sample run of 0.1.0 continues without `sample_temperature`, but gains no greedy samples."""
    old, new = stored.attempt_config, requested.attempt_config
    adds_greedy_samples = new.samples > old.samples and 0 in old.temperatures
    is_legacy = old.sample_temperature is None and old.samples > 1
    if not is_legacy or adds_greedy_samples or new.sample_temperature != _DEFAULTS["sample_temperature"]:
        return requested
    settings = {name: value for name, value in requested.settings.items() if name != "sample_temperature"}
    return msgspec.structs.replace(requested, settings=settings)


def _get_effective_value(manifest: Manifest, name: str) -> Any:
    """A setting that is newer than the run has its default."""
    config = manifest.attempt_config
    derived = {
        "limit": manifest.input.rows,
        "retry_on": set(config.retry_on),
        "sample_temperature": config.sample_temperature,
    }
    return (_DEFAULTS | manifest.settings | derived)[name]


def _get_digest(manifest: Manifest, name: str) -> str:
    """The digest through which the setting `name` acts."""
    return manifest.identity.data if name in InputSettings.model_fields else manifest.identity.model


def _find_differences(first: Manifest, second: Manifest) -> Iterator[Conflict]:
    for name, source in (("model", "model"), ("tokenizer", "model"), ("data", "data")):
        if getattr(first.identity, name) != getattr(second.identity, name):
            old, new = (
                f"{manifest.settings[source]} (content {getattr(manifest.identity, name)[:12]})"
                for manifest in (first, second)
            )
            yield name, old, new, ""
    if not has_same_verifier(first, second):
        yield "verifier", first.verifier or "math", second.verifier or "math", ""
    for name, policy in RESUME_POLICIES.items():
        is_irrelevant = (
            policy is ResumePolicy.FREE
            or name in ("model", "data")
            or (policy is ResumePolicy.CONTENT and _get_digest(first, name) == _get_digest(second, name))
            or (name == "sample_temperature" and first.attempt_config.samples == 1)
        )
        if not is_irrelevant and _get_effective_value(first, name) != _get_effective_value(second, name):
            yield name, first.settings.get(name), second.settings.get(name), ""


def _find_resume_conflicts(stored: Manifest, requested: Manifest) -> Iterator[Conflict]:
    for name, *values, _ in _find_differences(stored, requested):
        if name in InputSettings.model_fields and RESUME_POLICIES[name] is ResumePolicy.CONTENT:
            continue  # operations.correct compares the problems with the records
        if name == "verifier":
            continue  # operations.correct decides, from the records
        if name == "limit" and values[0] == values[1]:
            continue  # the input lost rows, and that comparison covers them
        policy = RESUME_POLICIES.get(name)
        if policy in (ResumePolicy.INCREASE, ResumePolicy.APPEND):
            before, after = _get_effective_value(stored, name), _get_effective_value(requested, name)
            if policy is ResumePolicy.INCREASE and after < before:
                yield name, values[0], values[1], "it can only be raised"
            if policy is ResumePolicy.APPEND and after[: len(before)] != before:
                yield name, values[0], values[1], "values can only be appended"
        elif policy is not ResumePolicy.PER_LAUNCH:
            yield name, values[0], values[1], ""
    old, new = stored.attempt_config, requested.attempt_config
    is_editing = stored.settings["editing_threshold"] is not None
    if stored.has_full_attention and old.gen_length < new.gen_length:
        yield "gen_length", old.gen_length, new.gen_length, "with full attention, it changes every token"
    elif old.gen_length < min(new.gen_length, stored.settings["steps"]) and not is_editing:
        yield "gen_length", old.gen_length, new.gen_length, "below steps, it changes how blocks are unmasked"
    if old.shard and new.shard and old.shard != new.shard:
        yield "shard", old.shard, new.shard, "each shard needs its own directory"


def _format_conflicts(conflicts: Iterator[Conflict], first_label: str, second_label: str) -> str:
    def format_value(value: object) -> str:
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        return "not set" if value is None else text or "empty"

    return "; ".join(
        f"{name} is {format_value(first)} {first_label} and {format_value(second)} {second_label}"
        + (rule and f" ({rule})")
        for name, first, second, rule in conflicts
    )
