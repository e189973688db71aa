"""index/: for each large part, a table of its records' locations and counts, so that readers skip parsing.

An index is a cache. It is used only if its checksum holds and its part is unchanged or has only grown, and
whoever reads the part extends it where the directory is writable.
"""

import hashlib
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from d3gen.records import Attempt
from d3gen.run.storage.layout import INDEX_DIRECTORY
from d3gen.run.storage.outcomes import ACCEPTED_CODES, REASON_CODES, REASONS
from d3gen.run.storage.parts import read_part
from d3gen.utils.atomic_io import open_atomic

# One line of a part. `reason` is one of REASON_CODES, or CORRUPT. The reader of the index sets `part`.
ENTRY_DTYPE = np.dtype(
    [
        ("offset", "<i8"), ("length", "<i4"), ("crc", "<u4"), ("part", "<i4"),
        ("reason", "u1"), ("graded", "?"), ("idx", "<i4"), ("sample", "<i2"), ("attempt", "<i2"),
        ("tokens", "<i4"), ("steps", "<i4"), ("gen_length", "<i8"),
        ("id_hash", "<u4"), ("trajectory_hash", "<i8"),
    ]
)  # fmt: skip
type Entries = NDArray[Any]  # of ENTRY_DTYPE

CORRUPT = 255
UNKNOWN_ATTEMPT = "the run has no such attempt"
MIN_INDEXED_BYTES = 1 << 20  # parsing less than this takes no longer than writing an index
_SCHEMA = f"1 {ENTRY_DTYPE} {REASONS}"  # an index with another schema is rebuilt
_FINGERPRINT_BYTES = 4096


class _Header(msgspec.Struct):
    """An index file is this line, the entries, and the CRC-32 of both."""

    schema: str
    part_size: int
    part_mtime_ns: int
    indexed_bytes: int  # up to the end of the last terminated line
    fingerprint: int  # of the first and last of those bytes
    errors: dict[int, str]  # by byte offset, for the CORRUPT entries


def read_entries(part: Path, rebuild: bool = False) -> tuple[list[Entries], dict[int, str]]:
    """One entry per line, in chunks to save a copy, and by byte offset the error of each corrupt line."""
    index_path = part.parent.parent / INDEX_DIRECTORY / f"{part.stem}.index"
    status = part.stat()  # before parsing: a live worker may append meanwhile
    stored = None if rebuild else _read_index(index_path, part, status)
    start, errors = (stored[0].indexed_bytes, stored[0].errors) if stored else (0, {})
    entries = np.fromiter((_create_entry(*line, errors) for line in read_part(part, start)), ENTRY_DTYPE)
    chunks = [stored[1], entries] if stored else [entries]
    # The last line is excluded, since it may lack its newline. Parsing it again costs nothing.
    end = int(entries["offset"][-1]) if len(entries) else 0
    if end - start >= MIN_INDEXED_BYTES:
        with suppress(OSError):
            fingerprint = _compute_fingerprint(part, end)
            header = _Header(_SCHEMA, status.st_size, status.st_mtime_ns, end, fingerprint, errors)
            content = msgspec.json.encode(header) + b"\n" + concatenate_entries(chunks)[:-1].tobytes()
            index_path.parent.mkdir(exist_ok=True)
            with open_atomic(index_path) as file:
                file.writelines([content, zlib.crc32(content).to_bytes(4)])
    return chunks, errors


def concatenate_entries(arrays: list[Entries]) -> Entries:
    """As bytes: NumPy copies a structured array field by field, several times slower."""
    return np.concatenate([np.zeros(0, np.uint8), *(array.view(np.uint8) for array in arrays)]).view(
        ENTRY_DTYPE
    )


def hash_id(problem_id: str) -> int:
    return zlib.crc32(problem_id.encode(errors="replace"))


def hash_trajectory(record: Attempt) -> int:
    """Of the problem, the tokens and their order. Confidences vary with the batch, by rounding."""
    content = msgspec.json.encode([record.idx, record.output_ids, record.step_map, record.edits])
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def _read_index(path: Path, part: Path, status: os.stat_result) -> tuple[_Header, Entries] | None:
    with suppress(OSError, ValueError), path.open("rb") as file:
        line, content = file.readline(), np.fromfile(file, np.uint8)
        if zlib.crc32(content[:-4].data, zlib.crc32(line)).to_bytes(4) != content[-4:].tobytes():
            return None
        header = msgspec.json.decode(line, type=_Header)
        is_unchanged = (status.st_size, status.st_mtime_ns) == (header.part_size, header.part_mtime_ns)
        is_current = header.schema == _SCHEMA and (is_unchanged or status.st_size > header.part_size)
        if is_current and header.fingerprint == _compute_fingerprint(part, header.indexed_bytes):
            return header, content[:-4].view(ENTRY_DTYPE)
    return None


def _compute_fingerprint(part: Path, end: int) -> int:
    size = min(end, _FINGERPRINT_BYTES)
    with part.open("rb", buffering=0) as file:
        return zlib.crc32(os.pread(file.fileno(), size, 0) + os.pread(file.fileno(), size, end - size))


def _create_entry(offset: int, line: bytes, record: Attempt | str, errors: dict[int, str]) -> tuple[int, ...]:
    location = offset, len(line), zlib.crc32(line), 0
    if isinstance(record, str):
        errors[offset] = record
    elif record.idx >= 2**31 or max(record.sample, record.attempt) >= 2**15:
        errors[offset] = UNKNOWN_ATTEMPT
    elif record.is_correct != (record.reason == "correct"):
        errors[offset] = "is_correct and reason disagree"
    elif not (0 <= record.steps < 2**31 and 0 < record.gen_length < 2**63):
        errors[offset] = "steps or gen_length is out of range"
    else:
        code = REASON_CODES[record.reason]
        return (
            *(*location, code, record.is_graded),
            *(record.idx, record.sample, record.attempt, len(record.output_ids), record.steps),
            *(
                record.gen_length,
                hash_id(record.id),
                hash_trajectory(record) if code in ACCEPTED_CODES else 0,
            ),
        )
    return (*location, CORRUPT) + (0,) * (len(ENTRY_DTYPE.descr) - 5)
