"""Lines of a text file, plain or gzipped."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from d3gen.errors import InputError
from d3gen.problems.source import RowError

MAX_LINE_LENGTH = 16 * 2**20  # characters
NOT_UTF8 = 'the text is not UTF-8; save the file as UTF-8 (in a spreadsheet, "CSV UTF-8")'


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 come through as surrogates, so that the line holding them can be named."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def is_larger_than(path: Path, byte_count: int) -> bool:
    """By decompressed size, in constant memory."""
    with open_text(path) as file:
        file.buffer.seek(byte_count)
        return bool(file.buffer.read(1))


def find_undecodable(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def read_numbered_lines(path: Path) -> Iterator[tuple[int, str | RowError]]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
            if len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
                yield number, RowError(f"the line is longer than the limit of {MAX_LINE_LENGTH:,} characters")
                while line and not line.endswith("\n"):
                    line = file.readline(MAX_LINE_LENGTH)
            else:
                yield number, line if find_undecodable(line) is None else RowError(NOT_UTF8)
