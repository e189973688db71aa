"""Delimited text, as spreadsheets save it. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from d3gen.errors import InputError
from d3gen.problems.columns import ColumnMapping, ColumnResolver
from d3gen.problems.readers.text import MAX_LINE_LENGTH, read_numbered_lines
from d3gen.problems.source import RowError, Rows

HEADER_SEARCH_ROWS = 50  # the header is looked for among these
_DATA_CELL = re.compile(r"[-+$]?\d[\d.,/]*|.*\?|(?:\S+\s+){3}.*", re.DOTALL)  # no column has such a name
_COMMA_IN_NUMBER = re.compile(r",(?<=\d,)(?=\d)")  # as in 1,000; a leading literal makes the search fast
_SHORT_ANSWER = re.compile(r"\S{1,40}(?<![.?:])|(?=.*\d)\S{1,40}(?: \S{1,20}){1,2}(?<![.?:])")


def _read_lines(path: Path) -> Iterator[str]:
    for number, line in read_numbered_lines(path):
        if isinstance(line, RowError):  # a cell can span lines, so a line cannot be skipped alone
            raise InputError(f"{path}, line {number}: {line}")
        yield line.removeprefix("\ufeff")


class _QuoteError(InputError):
    pass


def _read_records(path: Path, delimiter: str, first: int, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """(first line, cells) for each record that is not blank, from the line `first` on."""
    lines = islice(_read_lines(path), first - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise _QuoteError(
            f"{path}, line {line}: a quoted cell does not end properly ({error}); "
            'put the whole cell in quotes and write each " inside it as ""'
        ) from error


def _find_header(path: Path, delimiters: str, resolver: ColumnResolver) -> tuple[str, int]:
    """The delimiter and the line of the row that names the most known columns, else of the first wide one."""
    candidates = [((0, 0, -MAX_LINE_LENGTH, 0), delimiters[0], 1)]
    for delimiter in delimiters:
        with suppress(_QuoteError):
            for line, cells in islice(_read_records(path, delimiter, 1, strict=False), HEADER_SEARCH_ROWS):
                score = resolver.score_header(cells)
                candidates.append(((score, len(cells) > 1 and not score, -line, len(cells)), delimiter, line))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _holds_several_rows(record: list[str], delimiter: str, names: list[str], mapping: ColumnMapping) -> bool:
    """Whether the first and last lines of a multi-line record are each a whole row."""
    answer_column = next(iter(mapping.answers), mapping.solution)
    first_line, *_, last_line = delimiter.join(_COMMA_IN_NUMBER.sub("", cell) for cell in record).split("\n")
    for line in (first_line, last_line):
        if not (mapping.questions and answer_column) or len(cells := line.split(delimiter)) != len(names):
            return False
        question, answer = (
            cells[names.index(column.key)] for column in (mapping.questions[0], answer_column)
        )
        ends_sentence = question.endswith(("?", ".", "\uff1f", "。"))
        has_number = " " in question and any(map(str.isdigit, answer))
        if not ((delimiter == "\t" or _SHORT_ANSWER.fullmatch(answer)) and (ends_sentence or has_number)):
            return False
    return True


def read_csv(path: Path, prefer_tabs: bool, resolver: ColumnResolver) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    delimiter, header_line = _find_header(path, "\t,;|" if prefer_tabs else ",;\t|", resolver)
    records = _read_records(path, delimiter, header_line, strict=True)
    if not (header := next(records, (0, []))[1]):
        return
    names = [name.strip() for name in header]
    if not resolver.score_header(names) and any(map(_DATA_CELL.fullmatch, names)):
        raise InputError(
            f"{path}, line {header_line}: the file has no header, or its header names no known column; "
            f"add a first line such as {delimiter.join(('question', 'answer'))!r}"
        )
    mapping = resolver.resolve_header(names, f"{path}, line {header_line}")
    resolver.delimiter = delimiter
    column_count = max(column for column, name in enumerate(names, 1) if name)
    # A stray delimiter shifts the cells after it, and only the row's width shows that. Some programs end
    # every row, but not the header, with a delimiter, so the usual width is as good as the header's.
    first_records = list(islice(records, HEADER_SEARCH_ROWS))
    common_widths = Counter(len(cells) for _, cells in first_records).most_common(1)
    widths = {column_count, len(names), *(width for width, _ in common_widths if width > column_count)}
    for line, cells in chain(first_records, records):
        if cells == header:  # files were joined
            continue
        if "\n" in "".join(cells) and _holds_several_rows(cells, delimiter, names, mapping):
            raise InputError(
                f"{path}, line {line}: a stray quote joins this row and those after it into one; put the "
                'whole cell in quotes and write each " inside it as "", or save the file as .jsonl'
            )
        row: dict[str, str] | RowError = dict(zip(names, cells, strict=False))
        if len(cells) not in widths or any(map(str.strip, cells[column_count:])):
            hint = f"; quote cells that contain {delimiter!r}" if len(cells) > column_count else ""
            row = RowError(f"the header has {column_count} columns and this row has {len(cells)}{hint}")
        yield f"{path}, line {line}", row
