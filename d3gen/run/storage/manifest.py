"""run.json: the inputs of a run, the attempts that it requests, and its launches."""

import secrets
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from d3gen.errors import InputError
from d3gen.models.registry import FAMILIES
from d3gen.problems.source import expand_entries
from d3gen.problems.summary import Conflict, ExcludedRow, SkippedRow, SourceSummary
from d3gen.records import Index, Reason, VerifierIdentity
from d3gen.run.storage.layout import MANIFEST_FILE, PARTS_DIRECTORY, get_launch_number, list_worker_files
from d3gen.utils.atomic_io import write_json

FORMAT_VERSION = 1


class Identity(msgspec.Struct, frozen=True):
    """Content digests, which do not change when a file moves."""

    model: str
    tokenizer: str
    data: str  # of the whole input, regardless of `limit`


class HubRevision(msgspec.Struct, frozen=True):
    repo_id: str
    revision: str | None  # as requested
    commit: str


class Input(msgspec.Struct, frozen=True, kw_only=True):
    rows: Index  # the run covers every idx below this, except unselected ones and other shards
    skipped: list[SkippedRow] = []
    columns: dict[str, Any] = {}
    rules: dict[str, str] | None = None  # ProblemSet.applied_rules; None in a run that 0.1.0 read
    sources: list[SourceSummary] = []  # empty in a run that 0.1.0 started
    excluded: list[ExcludedRow] = []
    conflicts: list[Conflict] = []
    segments: list[list[str]] = []  # see problems.ordering
    unselected: str | None = None  # a bitmap of each idx with no problem; where None, those of `skipped`

    def count_dropped(self) -> dict[str, int]:
        """The input rows that are not decoded, by reason."""
        counts = {
            "bad row": sum(source.skipped for source in self.sources) or len(self.skipped),
            "matches a test set": len(self.excluded),
            "duplicate question": sum(source.duplicates for source in self.sources),
        }
        return {reason: count for reason, count in counts.items() if count}


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    """One start of `generate`, or one `verify`."""

    number: int
    token: str  # distinguishes the launches of different shards, whose numbers collide
    command: str
    started: float  # Unix seconds
    workers: int
    versions: dict[str, str]

    def get_file_name(self, rank: int) -> str:
        return f"{self.number:04d}-{self.token}-{rank:03d}.jsonl"


class AttemptConfig(msgspec.Struct, frozen=True):
    """The stored settings that determine which attempts the run consists of."""

    samples: int
    temperatures: list[float]
    retry_on: list[Reason]
    gen_length: int
    shard: str | None = None
    # None in a run of 0.1.0, where all samples use `temperatures` and identical trajectories are all kept.
    sample_temperature: float | None = None
    target_kept: Annotated[int, msgspec.Meta(ge=1)] | None = None

    @property
    def drops_duplicates(self) -> bool:
        return self.samples > 1 and self.sample_temperature is not None

    def get_pair_indices(self, entries: NDArray[Any]) -> NDArray[np.int64]:
        """The position of each entry's (idx, sample) in input order."""
        return entries["idx"].astype(np.int64) * self.samples + entries["sample"]

    def get_temperature(self, sample: int, attempt: int) -> float:
        return max(self.temperatures[attempt], (self.sample_temperature or 0.0) if sample else 0.0)


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    family: str
    # Resolved `config.Settings` as JSON. Not validated, so that a run opens whatever a later release accepts.
    settings: dict[str, Any]
    identity: Identity
    hub: dict[str, HubRevision] = {}  # of hub ids: model, data, data.1, ..., exclude, exclude.1, ...
    verifier: VerifierIdentity | None = None  # None: the built-in one
    input: Input
    launches: list[Launch] = []

    @property
    def has_full_attention(self) -> bool:
        return any(f.name == self.family and not f.attention.uses_kv_cache for f in FAMILIES.values())

    @property
    def attempt_config(self) -> AttemptConfig:
        return msgspec.convert(self.settings, AttemptConfig)

    def list_input_paths(self) -> list[str]:
        """Of every source and test set. Some may be hub ids."""
        entries = [*expand_entries(self.settings["data"]), *expand_entries(self.settings.get("exclude", ()))]
        return [entry["data"] for entry in entries]

    def write(self, run_directory: Path) -> None:
        write_json(run_directory / MANIFEST_FILE, self)


class _Version(msgspec.Struct):
    format_version: int


def read_manifest(run_directory: Path) -> Manifest:
    path = run_directory / MANIFEST_FILE
    if not path.is_file():
        raise InputError(f"{run_directory} is not a run directory: it has no {MANIFEST_FILE}")
    content = path.read_bytes()
    try:
        stored_version = msgspec.json.decode(content, type=_Version).format_version
        if stored_version != FORMAT_VERSION:
            raise InputError(f"{path} has format version {stored_version}; this d3gen reads {FORMAT_VERSION}")
        manifest = msgspec.json.decode(content, type=Manifest)
        msgspec.convert(manifest.settings, AttemptConfig)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is corrupt, or was not written by d3gen: {error}") from None
    manifest.settings.pop(
        "verifier", None
    )  # d3gen never stores it: a run directory must not name code to run
    return manifest


def record_launch(run_directory: Path, manifest: Manifest, command: str, workers: int) -> Manifest:
    """Append a launch to the manifest and write it. The caller holds the run lock."""
    numbers = [launch.number for launch in manifest.launches]
    numbers += map(get_launch_number, list_worker_files(run_directory / PARTS_DIRECTORY))
    versions = {}
    for package in ("d3gen", "torch", "triton", "transformers", "math-verify", "sglang"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    launch = Launch(
        number=max(numbers, default=0) + 1,
        token=secrets.token_hex(4),
        command=command,
        started=round(time.time(), 3),
        workers=workers,
        versions=versions,
    )
    manifest = msgspec.structs.replace(manifest, launches=[*manifest.launches, launch])
    manifest.write(run_directory)
    return manifest
