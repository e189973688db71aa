"""Detection of what a path holds, by its content. Each input gives metrics and a section of the page."""

import csv
import json
import re
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import msgspec

from d3gen.errors import InputError
from d3gen.problems.readers.text import NOT_UTF8, find_undecodable, open_text
from d3gen.report.components import Section
from d3gen.report.sections.evaluations import read_evaluation
from d3gen.report.sections.runs import RunReport, compare_runs
from d3gen.report.sections.sweeps import SweepReport, compare_sweeps, read_sweep
from d3gen.report.sections.traces import POWER_COLUMN, read_trace
from d3gen.report.sections.training import read_training
from d3gen.run.storage.layout import MANIFEST_FILE

TRAINER_STATE = "trainer_state.json"
MAX_JSON_CHARACTERS = 256 * 2**20
KINDS = f"a run directory, a power trace, a {TRAINER_STATE}, or the JSON of d3gen bench or d3gen eval"

_CONFLICT = re.compile("^<{7}(?: .*)?$", re.MULTILINE)


class ReportInput(Protocol):
    @property
    def path(self) -> Path: ...

    def get_metrics(self) -> dict[str, Any]: ...

    def build_section(self) -> Section: ...


_JSON_READERS: dict[str, Callable[[Path, dict[str, Any]], ReportInput]] = {
    "log_history": read_training,
    "sweep": read_sweep,
    "models": read_evaluation,
}


def read_input(path: Path, tokenizer: str | None = None) -> ReportInput:
    if path.is_dir():
        if not (path / TRAINER_STATE).exists():
            return RunReport(path, tokenizer)
        path /= TRAINER_STATE
    with open_text(path) as file:
        head = file.readline(4096)
        if POWER_COLUMN in head and "{" not in head:
            try:
                return read_trace(path, chain([head], file))
            except csv.Error as error:
                raise InputError(f"{path} is not a readable table: {error}") from None
        if not head.lstrip().startswith(("{", "<<<<<<<")) and not head.isspace():
            cause = NOT_UTF8 if find_undecodable(head) is not None else f"give {KINDS}"
            raise InputError(f"cannot report on {path}: {cause}")
        return _read_json(path, head + file.read(MAX_JSON_CHARACTERS))


def build_sections(inputs: Sequence[ReportInput]) -> list[Section]:
    runs = [item for item in inputs if isinstance(item, RunReport)]
    sweeps = [item for item in inputs if isinstance(item, SweepReport)]
    return [
        *([compare_runs(runs)] if len(runs) > 1 else []),
        *([compare_sweeps(sweeps)] if len(sweeps) > 1 else []),
        *(item.build_section() for item in inputs),
    ]


def _read_json(path: Path, text: str) -> ReportInput:
    unknown = f"cannot report on {path}: give {KINDS}"
    if (path.parent / MANIFEST_FILE).exists():
        unknown = f"cannot report on {path}: give its run directory, {path.parent}"
    if len(text) > MAX_JSON_CHARACTERS:
        raise InputError(f"{unknown}; JSON is read up to {MAX_JSON_CHARACTERS >> 20} MB")
    if find_undecodable(text) is not None:
        raise InputError(f"cannot report on {path}: {NOT_UTF8}")
    if conflict := _CONFLICT.search(text):
        line = text.count("\n", 0, conflict.start()) + 1
        raise InputError(f"{path} has an unresolved merge conflict, first at line {line}: {conflict[0][:80]}")
    try:
        content = json.loads(text)  # not msgspec: Trainer writes a diverged loss as NaN
    except (ValueError, RecursionError) as error:
        raise InputError(
            unknown if path.suffix == ".jsonl" else f"{path} is not valid JSON: {error}"
        ) from None
    for key, read in _JSON_READERS.items():
        if isinstance(content, dict) and key in content:
            try:
                return read(path, content)
            except msgspec.ValidationError as error:
                raise InputError(f"{path}: {error}") from None
    raise InputError(unknown)
