"""Reads a run directory, whether the run is live, stopped or merged. The parts are the only source."""

import os
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from d3gen.errors import D3genError, InputError
from d3gen.records import Attempt
from d3gen.run.storage.index import (
    CORRUPT,
    UNKNOWN_ATTEMPT,
    Entries,
    concatenate_entries,
    hash_id,
    read_entries,
)
from d3gen.run.storage.layout import PARTS_DIRECTORY, TRAJECTORIES_FILE, UNVERIFIED_FILE, list_worker_files
from d3gen.run.storage.manifest import Manifest, read_manifest
from d3gen.run.storage.outcomes import ACCEPTED_CODES, REASON_CODES, OutcomeTable
from d3gen.run.storage.parts import decode_record

if TYPE_CHECKING:
    import datasets
    import pandas

READ_BATCH_SIZE = 2048  # records


class CorruptRecord(msgspec.Struct, frozen=True):
    part: str
    line: int
    cause: str

    def __str__(self) -> str:
        return f"{PARTS_DIRECTORY}/{self.part} line {self.line} is corrupt ({self.cause})"


class Run:
    """A snapshot of a run directory. Every array of entries is in input order."""

    def __init__(
        self, directory: str | os.PathLike[str], manifest: Manifest | None = None, rebuild_index: bool = False
    ) -> None:
        self.directory = Path(directory)
        self.manifest = manifest or read_manifest(self.directory)
        self.config = self.manifest.attempt_config
        self.outcomes = OutcomeTable(self.manifest)
        self.parts = list_worker_files(self.directory / PARTS_DIRECTORY)
        for path in (self.directory / TRAJECTORIES_FILE, self.directory / UNVERIFIED_FILE):
            if not self.parts and path.is_file() and path.stat().st_size:
                raise InputError(
                    f"{self.directory / PARTS_DIRECTORY} is missing or empty, so the run cannot be read; "
                    f"{path.name} was left unchanged. Restore the parts, which hold the run's records"
                )
        self.corrupt_records: list[CorruptRecord] = []

        entries = concatenate_entries(list(self._read_valid_entries(rebuild_index)))
        # An attempt that was truncated at a lower gen_length than the current one counts as not made.
        is_stale = entries["reason"] == REASON_CODES["truncated"]
        is_stale &= entries["gen_length"] < self.config.gen_length
        self.latest = self._select_latest(_select(entries, ~is_stale))  # the last record of each attempt
        self.outcomes.codes[_get_keys(self.latest)] = self.latest["reason"]
        is_superseded = self._find_superseded()[_get_keys(self.latest)]
        active = _select(self.latest, ~is_superseded)
        is_duplicate = self._find_duplicates(active)
        is_kept = (active["reason"] == REASON_CODES["correct"]) & ~is_duplicate

        # The run ends with its target's last trajectory, so what workers decoded beyond it changes no result.
        end, self.num_pairs = len(active), self.outcomes.codes[..., 0].size
        if (target := self.config.target_kept) and target <= is_kept.sum():
            pairs = self.config.get_pair_indices(active)
            self.num_pairs = int(pairs[is_kept][target - 1]) + 1
            end = int(np.searchsorted(pairs, self.num_pairs))
        self.entries = active[:end]  # the attempts that make up the run
        self.is_duplicate, self.is_kept = is_duplicate[:end], is_kept[:end]  # per entry
        self.superseded = concatenate_entries([entries[is_stale], self.latest[is_superseded], active[end:]])

    def attempts(self) -> Iterator[Attempt]:
        """Failures and duplicates included."""
        return map(self._attach_renderer, self.read_records(self.entries))

    def kept(self) -> Iterator[Attempt]:
        """The rows of trajectories.jsonl: the first correct attempt of each sample, without duplicates."""
        return map(self._attach_renderer, self.read_records(self.kept_entries))

    def to_dataset(self, **options: Any) -> "datasets.Dataset":
        """The kept trajectories. `options` are those of `d3gen export`, such as `select="shortest"`."""
        return self._views.build_dataset(**options)

    def to_pandas(self, **options: Any) -> "pandas.DataFrame":
        """As `to_dataset`."""
        return self._views.build_data_frame(**options)

    def __repr__(self) -> str:
        return f"<Run {self.directory}: {len(self.kept_entries):,} kept of {len(self.entries):,} attempts>"

    @cached_property
    def _views(self) -> Any:
        from d3gen.api.views import RunViews  # the one upward import: it needs `export` and `report`

        return RunViews(self)

    def _attach_renderer(self, record: Attempt) -> Attempt:
        vars(record)["render_html"] = self._render_html
        return record

    def _render_html(self, record: Attempt) -> str:
        return self._views.render_html(record)

    @cached_property
    def kept_entries(self) -> Entries:
        return _select(self.entries, self.is_kept)

    @cached_property
    def unverified_entries(self) -> Entries:
        return self.entries[(self.entries["reason"] == REASON_CODES["unverified"]) & ~self.is_duplicate]

    def find_attempts(self, problem_id: str) -> list[Attempt]:
        candidates = self.read_records(self.entries[self.entries["id_hash"] == hash_id(problem_id)])
        return [self._attach_renderer(record) for record in candidates if record.id == problem_id]

    def read_records(self, entries: Entries) -> Iterator[Attempt]:
        return map(decode_record, self.read_lines(entries))

    def read_lines(self, entries: Entries) -> Iterator[bytes]:
        """In the order given, with one part open at a time."""
        for start in range(0, len(entries), READ_BATCH_SIZE):
            batch = entries[start : start + READ_BATCH_SIZE]
            lines = [b""] * len(batch)
            spans, checksums = batch[["length", "offset"]].tolist(), batch["crc"].tolist()
            for part in set(batch["part"].tolist()):
                with self.parts[part].open("rb", buffering=0) as file:
                    for index in np.flatnonzero(batch["part"] == part).tolist():
                        lines[index] = os.pread(file.fileno(), *spans[index])
                        if zlib.crc32(lines[index]) != checksums[index]:
                            read_entries(self.parts[part], rebuild=True)
                            raise D3genError(
                                f"{self.parts[part]} changed after it was indexed; run the command again"
                            )
            for line, gen_length in zip(lines, batch["gen_length"].tolist(), strict=True):
                if gen_length != self.config.gen_length:
                    # The attempt ended below an earlier limit, so the current one gives the same result.
                    record = msgspec.structs.replace(decode_record(line), gen_length=self.config.gen_length)
                    line = msgspec.json.encode(record) + b"\n"
                yield line

    def _read_valid_entries(self, rebuild_index: bool) -> Iterator[Entries]:
        """The other entries are added to `corrupt_records`."""
        for part, path in enumerate(self.parts):
            (chunks, errors), first_line = read_entries(path, rebuild_index), 1
            for entries in chunks:
                entries["part"] = part
                is_valid = (entries["reason"] != CORRUPT) & self.outcomes.contains(*_get_keys(entries))
                for index in np.flatnonzero(~is_valid).tolist():
                    cause = errors.get(int(entries["offset"][index]), UNKNOWN_ATTEMPT)
                    self.corrupt_records.append(CorruptRecord(path.name, first_line + index, cause))
                first_line += len(entries)
                yield _select(entries, is_valid)

    def _select_latest(self, entries: Entries) -> Entries:
        keys = np.ravel_multi_index(_get_keys(entries), self.outcomes.codes.shape)
        order = keys.argsort(kind="stable")  # fast, since each part is nearly sorted
        return entries.take(order[np.diff(keys[order], append=-1) != 0])

    def _find_duplicates(self, entries: Entries) -> NDArray[np.bool_]:
        """Per entry: accepted, with the same trajectory as a lower sample of the same problem."""
        is_duplicate = np.zeros(len(entries), bool)
        if self.config.drops_duplicates:
            accepted = np.flatnonzero(np.isin(entries["reason"], ACCEPTED_CODES))
            first = np.unique(entries["trajectory_hash"][accepted], return_index=True)[1]
            is_duplicate[np.delete(accepted, first)] = True
        return is_duplicate

    def _find_superseded(self) -> NDArray[np.bool_]:
        """[idx, sample, attempt]: retries of an attempt that, verified or decoded again, needs none."""
        codes = self.outcomes.codes
        lengths = np.zeros(codes.shape, np.int64)
        lengths[_get_keys(self.latest)] = self.latest["gen_length"]
        is_final = np.isin(codes[..., :-1], ACCEPTED_CODES)
        is_final |= (lengths[..., :-1] > lengths[..., 1:]) & ~self.outcomes.is_retried[codes[..., :-1]]
        is_superseded = np.zeros(codes.shape, bool)
        is_superseded[..., 1:] = np.logical_or.accumulate(is_final, axis=-1)
        return is_superseded


def _get_keys(entries: Entries) -> tuple[Entries, Entries, Entries]:
    return entries["idx"], entries["sample"], entries["attempt"]


def _select(entries: Entries, mask: NDArray[np.bool_]) -> Entries:
    """As `entries[mask]`, which is several times slower on a structured array."""
    return entries if mask.all() else entries.compress(mask)
