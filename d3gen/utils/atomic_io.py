"""Writing files so that a crash leaves the old content or the new, never a mixture."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory`, so that a rename survives a power failure."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete and flushed to disk."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")
    try:
        with temporary_path.open("xb", buffering=1 << 20) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
        sync_directory(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def format_json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def write_json(path: Path, value: Any) -> None:
    with open_atomic(path) as file:
        file.write(format_json(value).encode() + b"\n")
