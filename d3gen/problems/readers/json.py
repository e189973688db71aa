"""JSON and JSON Lines, with every number kept as it was typed."""

import json
import re
from pathlib import Path
from typing import Any, TextIO

from d3gen.errors import InputError
from d3gen.problems.columns import QUESTION_NAMES, normalize_name
from d3gen.problems.readers.text import (
    MAX_LINE_LENGTH,
    NOT_UTF8,
    find_undecodable,
    is_larger_than,
    open_text,
    read_numbered_lines,
)
from d3gen.problems.source import RowError, Rows

MAX_ARRAY_BYTES = 2**30  # an array is parsed item by item
MAX_OBJECT_BYTES = 2**28  # any other document is parsed whole

_SPACE = re.compile(r"\s*")
_OPENS_DOCUMENT = re.compile(r"\s*(\[\s*[{\]]|\{[ \t]*\n)")
_TWO_OBJECT_LINES = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")


class JsonNumber(str):
    """A JSON number's text. msgspec would parse it, and lose the 0 of 1.50."""

    __slots__ = ()


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | RowError:
    fields = dict(pairs)
    if len(fields) == len(pairs):
        return fields
    repeated = next(key for key, value in pairs if fields.pop(key, pairs) is pairs)
    return RowError(f"the key {repeated!r} appears twice")


DECODER = json.JSONDecoder(
    parse_int=JsonNumber,
    parse_float=JsonNumber,
    parse_constant=lambda name: None if name == "NaN" else name,  # Python writes a missing value as NaN
    object_pairs_hook=_build_object,
)


def read_json(path: Path, has_lines_suffix: bool) -> Rows:
    """The content overrides the suffix: `datasets` writes JSON Lines to .json, and people do the reverse."""
    with open_text(path) as file:
        head = file.read(MAX_LINE_LENGTH)
    is_json_lines = not _OPENS_DOCUMENT.match(head) if has_lines_suffix else _TWO_OBJECT_LINES.match(head)
    if is_json_lines:
        return _read_lines(path)
    is_array = head.lstrip().startswith("[")
    if is_larger_than(path, max_bytes := MAX_ARRAY_BYTES if is_array else MAX_OBJECT_BYTES):
        raise InputError(
            f"{path} is larger than the limit of {max_bytes // 2**20:,} MiB for one JSON "
            f"{'array' if is_array else 'object'}; save it as JSON Lines"
        )
    return _read_document(path, MAX_LINE_LENGTH if is_array else MAX_OBJECT_BYTES)


def _validate_row(value: Any) -> dict[str, Any] | RowError:
    return value if isinstance(value, dict | RowError) else RowError("the row is not a JSON object")


def _format_syntax_error(error: json.JSONDecodeError) -> str:
    hint = "; JSON needs each backslash doubled" if "escape" in error.msg else ""
    return f"invalid JSON at column {error.colno}: {error.msg.removesuffix(' at')}{hint}"


def _read_lines(path: Path) -> Rows:
    name = str(path)
    for number, line in read_numbered_lines(path):
        value: Any = line
        if isinstance(line, str):
            # Joining files leaves each one's byte-order mark at the start of a line.
            if not (line := line.rstrip().removeprefix("\ufeff")):
                continue
            try:
                value = DECODER.decode(line)
            except json.JSONDecodeError as error:
                value = RowError(_format_syntax_error(error))
            except RecursionError:
                value = RowError("the JSON is nested too deeply")
        yield f"{name}, line {number}", _validate_row(value)


def _read_document(path: Path, max_value_length: int) -> Rows:
    with open_text(path) as file:
        scanner = _Scanner(file, path, max_value_length)
        in_array = scanner.consume("[")
        item_number = 0
        while not scanner.consume("]") if in_array else scanner.peek():
            line_number, value = scanner.decode_value()
            item_number += 1
            if not in_array and item_number == 1 and isinstance(value, dict) and not scanner.peek():
                for item_number, record in enumerate(_extract_rows(value, path), 1):
                    yield f"{path}, item {item_number}", _validate_row(record)
                return
            yield f"{path}, line {line_number}, item {item_number}", _validate_row(value)
            if in_array and not scanner.consume(",") and scanner.peek() != "]":
                raise scanner.create_error("invalid JSON: expecting ',' or ']'")
        if scanner.peek():
            raise scanner.create_error("invalid JSON: extra data after the array")


class _Scanner:
    """Decodes the values of a document from a buffer that holds `max_value_length` characters ahead."""

    def __init__(self, file: TextIO, path: Path, max_value_length: int) -> None:
        self._file, self._path, self._max_value_length = file, path, max_value_length
        self._buffer, self._position, self._line_number, self._at_end = "", 0, 1, False

    def peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._at_end or len(self._buffer) - self._position > self._max_value_length:
                return self._buffer[self._position : self._position + 1]
            chunk = self._file.read(self._max_value_length + 1)
            self._at_end = len(chunk) <= self._max_value_length
            self._buffer, self._position = self._buffer[self._position :] + chunk, 0
            if not chunk.isascii() and (offset := find_undecodable(self._buffer)) is not None:
                self._advance(offset)
                raise self.create_error(NOT_UTF8)

    def consume(self, character: str) -> bool:
        matches = self.peek() == character
        self._position += matches
        return matches

    def decode_value(self) -> tuple[int, Any]:
        """The next value, and the number of its first line."""
        self.peek()
        start, line_number = self._position, self._line_number
        too_long = f"the item is longer than the limit of {self._max_value_length:,} characters"
        try:
            value, end = DECODER.raw_decode(self._buffer, start)
        except json.JSONDecodeError as error:
            is_cut_off = error.pos - start >= self._max_value_length or "Unterminated" in error.msg
            if is_cut_off and not self._at_end:
                raise self.create_error(too_long) from error
            self._advance(error.pos)
            raise self.create_error(_format_syntax_error(error)) from error
        except RecursionError as error:
            raise self.create_error("the JSON is nested too deeply") from error
        if end - start > self._max_value_length:
            raise self.create_error(too_long)
        self._advance(end)
        return line_number, value

    def create_error(self, message: str) -> InputError:
        return InputError(f"{self._path}, line {self._line_number}: {message}")

    def _advance(self, position: int) -> None:
        self._line_number += self._buffer.count("\n", self._position, position)
        self._position = position


def _extract_rows(document: dict[str, Any], path: Path) -> list[Any]:
    """The rows of one object: a list under some key, rows by id, a table by columns, or a single row."""
    lists = [
        key
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and "role" not in value[0]
    ]
    if len(lists) > 1:
        raise InputError(f"{path} holds several lists of rows ({', '.join(lists)}); save one of them alone")
    if lists:
        return document[lists[0]]
    columns = [dict(enumerate(value)) if isinstance(value, list) else value for value in document.values()]
    if not columns or not all(isinstance(column, dict) for column in columns):
        return [document]
    if not set(sum(QUESTION_NAMES, ())).isdisjoint(normalize_name(str(label)) for label in columns[0]):
        return columns
    if not all(str(label).isdigit() for label in columns[0]):
        raise InputError(f"{path} is an object of objects; save the rows as an array or as JSON Lines")
    if any(column.keys() != columns[0].keys() for column in columns):
        raise InputError(f"{path} holds columns of different lengths")
    return [dict(zip(document, (column[label] for column in columns), strict=True)) for label in columns[0]]
