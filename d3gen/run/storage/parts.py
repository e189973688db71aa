"""parts/*.jsonl: one record per finished attempt, and the only record of progress."""

import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from d3gen.records import Attempt
from d3gen.utils.atomic_io import sync_directory

decode_record = msgspec.json.Decoder(Attempt).decode


def read_part(path: Path, offset: int = 0) -> Iterator[tuple[int, bytes, Attempt | str]]:
    """From byte `offset` on: each line's offset, content, and record or error message.

    A partial last line is skipped: it was left by a kill, or a live worker is still writing it.
    """
    with path.open("rb", buffering=1 << 20) as file:
        file.seek(offset)
        for line in file:
            is_terminated = line.endswith(b"\n")
            try:
                yield offset, line, decode_record(line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                if is_terminated:
                    yield offset, line, str(error)
            if not is_terminated:
                return  # the next read could start in the middle of this line
            offset += len(line)


class JsonlWriter:
    """Appends JSON lines, from any thread, to a file that it creates and that is never reopened.

    A line survives a kill once `append` returns, and a power failure once `sync` returns.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: BinaryIO | None = None
        self._lock = threading.Lock()
        self._error: OSError | None = None
        self._is_dirty = False

    def append(self, value: object) -> None:
        line = memoryview(msgspec.json.encode(value) + b"\n")
        with self._lock:
            if self._error:
                raise self._error  # another line would be concatenated to the partial one
            try:
                self._file = self._file or self._create_file()
                self._is_dirty = True
                while line:
                    line = line[self._file.write(line) :]
            except OSError as error:
                self._error = OSError(error.errno, error.strerror, str(self.path))
                raise self._error from None

    def sync(self) -> None:
        with self._lock:
            file, self._is_dirty = self._file if self._is_dirty else None, False
        if file:
            os.fsync(file.fileno())

    def close(self) -> None:
        try:
            self.sync()
        finally:
            with self._lock:
                self._error = self._error or OSError(f"{self.path} is closed")
                if self._file:
                    self._file.close()

    def _create_file(self) -> BinaryIO:
        self.path.parent.mkdir(exist_ok=True)
        file = self.path.open("xb", buffering=0)
        sync_directory(self.path.parent)
        sync_directory(self.path.parent.parent)
        return file
