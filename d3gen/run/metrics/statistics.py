"""What a run's training set is made of, for the report and the dataset card."""

from collections import defaultdict
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from d3gen.run.metrics.summary import safe_divide
from d3gen.run.reading import Run
from d3gen.run.selection import count_attempts, count_by_problem
from d3gen.run.storage.outcomes import ACCEPTED_CODES, REASON_CODES
from d3gen.utils.formatting import escape_controls, format_percent

MAX_GROUPS = 30  # per table; the less frequent values share one row
MAX_LABEL_LENGTH = 60
GROUP_HEADER = ("Value", "Problems", "Attempts", "Correct", "Kept", "Acceptance")
PASS_RATE_BINS = ("0", "(0, 0.25]", "(0.25, 0.5]", "(0.5, 0.75]", "(0.75, 1)", "1")


class Group(msgspec.Struct, frozen=True):
    value: str
    problems: int  # that have an attempt
    attempts: int  # that have a verdict
    correct: int
    kept: int
    rate: float | None  # correct / attempts

    def to_row(self) -> tuple[str, ...]:
        counts = self.problems, self.attempts, self.correct, self.kept
        return self.value, *(f"{count:,}" for count in counts), format_percent(self.rate)


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


class Statistics(msgspec.Struct, frozen=True):
    acceptance: dict[str, list[Group]]  # by `source` and by each kept column
    pass_rates: dict[str, int]  # problems, by PASS_RATE_BINS
    dropped: dict[str, int]  # by cause

    def to_tables(self) -> list[Table]:
        tables = [
            Table(f"Acceptance by {_format_label(name)}", GROUP_HEADER, list(map(Group.to_row, groups)))
            for name, groups in self.acceptance.items()
        ]
        for title, header, counts in (
            ("Pass rates", ("Correct attempts / attempts", "Problems"), self.pass_rates),
            ("Dropped", ("Cause", "Count"), self.dropped),
        ):
            if any(counts.values()):
                tables.append(Table(title, header, [(key, f"{count:,}") for key, count in counts.items()]))
        return tables


class _Labels(msgspec.Struct, gc=False):
    """The fields of a record that it is grouped by. The decoder skips the others."""

    source: str | None = None
    extra: dict[str, Any] = {}


def compute_statistics(run: Run) -> Statistics:
    correct, graded = count_attempts(run)
    rates = correct[graded > 0] / graded[graded > 0]
    bins = np.bincount(np.ceil(4 * rates).astype(np.intp) + (rates == 1), minlength=len(PASS_RATE_BINS))
    first_entries = run.entries.compress(np.diff(run.entries["idx"], prepend=-1) != 0)
    counts = np.stack([np.ones_like(graded), graded, correct, count_by_problem(run, run.kept_entries)])
    counts = counts[:, first_entries["idx"]]  # [4, problems], in the order of Group's fields

    # column -> label -> indices among the problems
    members: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    decode = msgspec.json.Decoder(_Labels).decode
    for index, labels in enumerate(map(decode, run.read_lines(first_entries))):
        members["source"][labels.source or "(all)"].append(index)
        for column, value in labels.extra.items():
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            members[f"column {column}"][text[: MAX_LABEL_LENGTH + 1]].append(index)
    acceptance = {name: _build_groups(indices, counts) for name, indices in members.items()}
    return Statistics(acceptance, dict(zip(PASS_RATE_BINS, bins.tolist(), strict=True)), _count_dropped(run))


def _build_groups(members: dict[str, list[int]], counts: NDArray[np.intp]) -> list[Group]:
    labels = sorted(members, key=lambda label: -len(members[label]))
    groups = [(_format_label(label), members[label]) for label in sorted(labels[:MAX_GROUPS])]
    if others := labels[MAX_GROUPS:]:
        groups.append((f"({len(others):,} others)", [index for label in others for index in members[label]]))
    return [_sum_group(label, counts[:, indices]) for label, indices in groups]


def _sum_group(label: str, counts: NDArray[np.intp]) -> Group:
    problems, attempts, correct, kept = counts.sum(axis=1).tolist()
    return Group(label, problems, attempts, correct, kept, safe_divide(correct, attempts))


def _format_label(text: str) -> str:
    text = text if len(text) <= MAX_LABEL_LENGTH else f"{text[: MAX_LABEL_LENGTH - 3]}..."
    return escape_controls(" ".join(text.split())) or "(empty)"


def _count_dropped(run: Run) -> dict[str, int]:
    dropped = {f"input rows: {cause}": count for cause, count in run.manifest.input.count_dropped().items()}
    reason_counts = np.bincount(run.entries["reason"], minlength=len(REASON_CODES))
    for reason, code in REASON_CODES.items():
        if code not in ACCEPTED_CODES:
            dropped[f"attempts: {reason}"] = int(reason_counts[code])
    dropped["attempts: superseded, or beyond the target"] = len(run.superseded)
    dropped["trajectories: identical to an earlier sample"] = int(run.is_duplicate.sum())
    return {cause: count for cause, count in dropped.items() if count}
