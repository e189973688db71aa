"""The hub commits of a run's teacher and dataset: resolved once, stored in run.json, and reused."""

from contextlib import suppress
from pathlib import Path
from typing import cast

from d3gen.config import Settings, format_flag
from d3gen.errors import InputError
from d3gen.models.checkpoint import Checkpoint
from d3gen.problems.loader import load_problems
from d3gen.problems.readers.dispatch import SUFFIXES, get_format_suffix
from d3gen.problems.source import Source, expand_entries
from d3gen.run.storage.layout import MANIFEST_FILE
from d3gen.run.storage.manifest import HubRevision, Manifest, read_manifest
from d3gen.utils.hub import RepoType, list_cached_snapshots, parse_hub_reference, resolve_commit


def pin_revisions(settings: Settings) -> tuple[Settings, dict[str, HubRevision]]:
    """Return settings that load by commit, and those commits for the manifest."""
    is_resume = settings.out and (settings.out / MANIFEST_FILE).is_file()
    stored = read_manifest(settings.out) if settings.out and is_resume else None
    pins = {}
    update: dict[str, object] = {}
    for name, sources in (("data", settings.get_sources()), ("exclude", settings.get_test_sets())):
        entries = expand_entries(getattr(settings, name))
        for index, source in enumerate(sources):
            key = f"{name}.{index}" if index else name
            if pin := _pin_revision(source, stored, key):
                pins[key] = pin
                entries[index] = entries[index] | {"data": pin.repo_id, "data_revision": pin.commit}
        update[name] = tuple(entries)
    if model := _pin_revision(settings, stored, "model"):
        pins["model"] = model
        update["model"] = f"{model.repo_id}@{model.commit}"
    return settings.model_copy(update=update), pins


def get_teacher_reference(manifest: Manifest, override: str | None = None) -> str:
    """The run's teacher, as `Checkpoint.open` takes it. `override` is its new location, if it moved."""
    model, pin = override or manifest.settings["model"], manifest.hub.get("model")
    reference = parse_hub_reference(model)
    if reference and pin and reference[0] == pin.repo_id and reference[1] in (None, pin.revision):
        return f"{pin.repo_id}@{pin.commit}"
    if reference and not reference[1] and (commit := _find_cached_model(reference[0], manifest)):
        return f"{reference[0]}@{commit}"
    return model


def _pin_revision(settings: Settings | Source, stored: Manifest | None, name: str) -> HubRevision | None:
    """Pin the model of `Settings`, or the dataset of a `Source`. `name` is its key in the manifest."""
    if isinstance(settings, Source):
        source, revision_name, repo_type = settings.data, "data_revision", cast(RepoType, "dataset")
    else:
        source, revision_name, repo_type = settings.model, "revision", "model"
    revision, reference = getattr(settings, revision_name), parse_hub_reference(source)
    if not reference or (name != "model" and get_format_suffix(Path(reference[0])) in SUFFIXES):
        # A resume from a local copy inherits the stored revision, and the digests check the copy.
        if revision and not (stored and revision == stored.settings.get(revision_name)):
            raise InputError(f"{format_flag(revision_name)} needs a hub id, and {name} {source} is not one")
        return None
    repo_id, suffix = reference
    if suffix and revision and suffix != revision:
        raise InputError(f"{name} {source} conflicts with {format_flag(revision_name)} {revision}")
    revision, commit = revision or suffix, None
    pin = stored.hub.get(name) if stored else None
    if pin and pin.repo_id == repo_id and revision in (None, pin.revision):
        return pin
    if stored and not revision:
        commit = (
            _find_cached_data(settings, stored)
            if isinstance(settings, Source)
            else _find_cached_model(repo_id, stored)
        )
    return HubRevision(repo_id, revision, commit or resolve_commit(repo_id, repo_type, revision))


def _find_cached_model(repo_id: str, manifest: Manifest) -> str | None:
    """For a run that recorded no commit: the cached one with its weights, wherever the branch is now."""
    for snapshot in list_cached_snapshots(repo_id, "model"):
        with suppress(InputError):
            if Checkpoint.open(snapshot).compute_digest() == manifest.identity.model:
                return snapshot.name
    return None


def _find_cached_data(settings: Source, manifest: Manifest) -> str | None:
    for snapshot in list_cached_snapshots(settings.data, "dataset"):
        with suppress(InputError):
            candidate = settings.model_copy(update={"data_revision": snapshot.name})
            if load_problems(candidate).digest == manifest.identity.data:
                return snapshot.name
    return None
