"""Reads trajectories from a run directory, a Parquet export or a JSON Lines file of records."""

import gzip
from collections.abc import Iterator
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from d3gen.errors import InputError
from d3gen.run.reading import Run
from d3gen.run.selection import compute_pass_rates
from d3gen.run.storage.layout import MANIFEST_FILE
from d3gen.run.storage.manifest import Manifest, read_manifest


class TrainingRecord(msgspec.Struct, kw_only=True, gc=False):
    """The fields of an `Attempt` that training reads. A filtered file may have dropped the others."""

    question: str
    prompt_ids: list[int]
    output_ids: list[int]
    step_map: list[int]
    confidence: list[float]
    tail_ids: list[int]
    tail_step_map: list[int]
    tail_confidence: list[float]
    gen_length: int
    edits: list[list[int]] = []
    reason: str = "correct"
    pass_rate: float | None = None  # of its problem; a run or a Parquet export has it


_decode_record = msgspec.json.Decoder(TrainingRecord).decode


class TrajectorySource:
    """`manifest` describes the run that the trajectories come from, where that is known."""

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, None
        self.run = Run(path) if (path / MANIFEST_FILE).is_file() else None
        self._parquet_files = [path] if path.suffix == ".parquet" and path.is_file() else []
        self._parquet_files += sorted([*path.glob("*.parquet"), *path.glob("data/*.parquet")])
        if self.run:
            self.manifest = self.run.manifest
        elif self._parquet_files:
            self.manifest = self._read_parquet_manifest()
        elif not (path.is_file() and path.name.endswith((".jsonl", ".jsonl.gz"))):
            raise InputError(
                f"{path} is not a run directory (no {MANIFEST_FILE}), a Parquet export or a .jsonl file"
            )
        elif path.with_name(MANIFEST_FILE).is_file():
            self.manifest = read_manifest(path.parent)

    def read_records(self) -> Iterator[TrainingRecord]:
        if self.run:
            entries = self.run.kept_entries
            pass_rates = compute_pass_rates(self.run)[entries["idx"]].tolist()
            for line, pass_rate in zip(self.run.read_lines(entries), pass_rates, strict=True):
                yield msgspec.structs.replace(_decode_record(line), pass_rate=pass_rate)
            return
        row_number = 1
        try:
            for row_number, row in enumerate(self._read_rows(), 1):  # noqa: B007
                yield _decode_record(row) if isinstance(row, bytes) else msgspec.convert(row, TrainingRecord)
        except msgspec.DecodeError as error:
            raise InputError(f"row {row_number} of {self.path} is not a d3gen trajectory: {error}") from None
        except (OSError, EOFError, UnicodeDecodeError, pa.ArrowException) as error:
            raise InputError(f"cannot read {self.path}: {error}") from None

    def _read_rows(self) -> Iterator[bytes | dict]:
        for path in self._parquet_files:
            file = pq.ParquetFile(path)
            columns = [name for name in file.schema_arrow.names if name in TrainingRecord.__struct_fields__]
            for batch in file.iter_batches(1024, columns=columns):
                yield from batch.to_pylist()
        if not self._parquet_files:
            with (gzip.open if self.path.suffix == ".gz" else open)(self.path, "rb") as lines:
                yield from (line.removeprefix(b"\xef\xbb\xbf") for line in lines if line.strip())

    def _read_parquet_manifest(self) -> Manifest | None:
        """An export's schema metadata. Tools that filter a file often drop it."""
        try:
            metadata = (pq.read_schema(self._parquet_files[0]).metadata or {}).get(b"d3gen")
            if not metadata:
                return None
            return msgspec.convert({"input": {"rows": 0}} | msgspec.json.decode(metadata), Manifest)
        except (OSError, pa.ArrowException, msgspec.DecodeError) as error:
            raise InputError(f"cannot read {self._parquet_files[0]}: {error}") from None
