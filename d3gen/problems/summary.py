"""What run.json stores about a run's sources, and about the rows that were dropped."""

from typing import Any

import msgspec

from d3gen.records import Index


class SourceSummary(msgspec.Struct):
    """Counts of the whole source, whatever the run's own limit."""

    name: str
    columns: dict[str, Any]
    rows: int
    skipped: int
    excluded: int = 0
    duplicates: int = 0
    problems: int = 0  # the other rows, up to the source's limit


class ExcludedRow(msgspec.Struct, frozen=True, gc=False):
    source: str
    id: str
    location: str
    test_set: str
    test_location: str
    match: str  # exact or n-gram

    def __str__(self) -> str:
        return f"{self.location} matches {self.test_location} ({self.match})"


class Conflict(msgspec.Struct, frozen=True, gc=False):
    """A dropped duplicate whose ground truth differs from that of the problem that is decoded."""

    id: str
    ground_truth: str | None
    duplicate_location: str
    duplicate_ground_truth: str | None

    def __str__(self) -> str:
        return (
            f"{self.duplicate_location} repeats the question of id {self.id[:80]!r} with the ground truth "
            f"{str(self.duplicate_ground_truth)[:40]!r} instead of {str(self.ground_truth)[:40]!r}"
        )


class SkippedRow(msgspec.Struct, frozen=True, gc=False):
    idx: Index
    location: str = msgspec.field(name="place")
    cause: str

    def __str__(self) -> str:
        return f"{self.location}: {self.cause}"
