"""In-memory problems, saved in the run directory so that a resume and `verify` can read them."""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from d3gen.errors import InputError
from d3gen.problems.source import Source, expand_entries
from d3gen.run.storage.layout import INPUT_DIRECTORY, MANIFEST_FILE
from d3gen.run.storage.lock import check_run_or_empty
from d3gen.run.storage.manifest import read_manifest
from d3gen.utils.atomic_io import sync_directory


class InputStore:
    """Each input is named by its digest, so a rejected resume overwrites nothing that the run needs."""

    def __init__(self, run_directory: Path | None) -> None:
        """Without `run_directory`, nothing outlives `close`."""
        self._is_new = run_directory is None or not run_directory.exists()
        self._run_directory = (run_directory or Path(tempfile.mkdtemp(prefix="d3gen-"))).absolute()
        self._directory = self._run_directory / INPUT_DIRECTORY
        self._removable: list[Path] = []

    def save_sources(self, value: Any) -> Any:
        """The value of `data` or `exclude`, with a path in place of each in-memory table."""
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        if _is_source_mapping(value):
            return {**value, "data": self.save_sources(value["data"])}
        if isinstance(value, list | tuple) and not any(map(_is_row, value)):
            return [self.save_sources(entry) for entry in value]
        return str(self._save_table(value))

    def adopt_earlier_inputs(self) -> None:
        """Let `close` also remove the inputs that this launch has superseded."""
        self._removable += self._directory.glob("[!.]*")

    def close(self) -> None:
        has_manifest = self._removable and (self._run_directory / MANIFEST_FILE).is_file()
        settings = read_manifest(self._run_directory).settings if has_manifest else {}
        entries = [*expand_entries(settings.get("data", ())), *expand_entries(settings.get("exclude", ()))]
        used_digests = {Path(entry["data"]).parent.name for entry in entries}
        for path in self._removable:
            if path.name not in used_digests:
                shutil.rmtree(path, ignore_errors=True)
        for directory in [self._directory] + [self._run_directory] * self._is_new:
            with suppress(OSError):
                directory.rmdir()  # only if it is empty

    def _save_table(self, table: Any) -> Path:
        check_run_or_empty(self._run_directory)
        self._directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=self._directory) as temporary:
            (staging := Path(temporary, "input")).mkdir()
            name, digest = _write_table(table, staging), hashlib.sha256()
            for path in sorted(staging.rglob("*")):
                sync_directory(path)  # works for a file too
                if path.suffix in (".jsonl", ".arrow"):
                    with path.open("rb") as file:
                        digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
            directory = self._directory / digest.hexdigest()[:16]
            if not directory.exists():
                self._removable.append(staging.rename(directory))
                sync_directory(self._directory)
        return directory / name


def _is_source_mapping(value: Any) -> bool:
    return isinstance(value, dict) and "data" in value and value.keys() <= Source.model_fields.keys()


def _is_row(value: Any) -> bool:
    # A DatasetDict is a mapping too, but a source.
    return isinstance(value, Mapping) and not _is_source_mapping(value) and not _is_dataset(value)


def _is_dataset(value: Any) -> bool:
    datasets = sys.modules.get("datasets")  # slow to import, and imported already if `value` is one
    return datasets is not None and isinstance(value, datasets.Dataset | datasets.DatasetDict)


def _write_table(table: Any, directory: Path) -> str:
    """Returns the name of what it wrote, which becomes the source's name."""
    if _is_dataset(table):
        table.with_format(None).save_to_disk(directory / "data")
        return "data"
    rows = table.to_dict("records") if hasattr(table, "iloc") else table
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InputError(
            f"a source cannot be this {type(table).__name__}: give a path, a hub id, a Dataset, a DataFrame, "
            f"a list of dicts, or a dict with the key data and any of {', '.join(Source.model_fields)}"
        )
    encoder = msgspec.json.Encoder(enc_hook=_convert_value)
    with (directory / "data.jsonl").open("wb") as file:
        for index, row in enumerate(rows):
            try:
                file.write(encoder.encode(row) + b"\n")
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"row {index} of the data cannot be saved as JSON: {error}") from None
    return "data.jsonl"


def _convert_value(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and torch
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it has a value of type {type(value).__name__}")
