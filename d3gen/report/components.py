"""The components of a page. Every string here is plain text: the template escapes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import ArrayLike

type Cell = str | float | FractionBar | None  # the template formats numbers


@dataclass(frozen=True)
class Tile:
    label: str
    value: str | float | None
    note: str = ""


@dataclass(frozen=True)
class FractionBar:
    """A table cell that shows a fraction as a bar."""

    value: float | None
    tone: str = "neutral"  # or good, or bad: a class in page.css


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    is_text: bool = False  # wrapped and left-aligned, unlike numbers


@dataclass(frozen=True)
class Series:
    name: str
    x: ArrayLike  # for the style "bins", the edges: one more than y
    y: ArrayLike  # None or NaN breaks the line
    style: Literal["line", "points", "bins"] = "line"


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    series: Sequence[Series]
    from_zero: bool = True
    is_log2_x: bool = False
    mark_x: float | None = None


@dataclass(frozen=True)
class Section:
    kind: str
    title: str
    subtitle: str = ""
    warnings: Sequence[str] = ()
    tiles: Sequence[Tile] = ()
    findings: Sequence[str] = ()
    tables: Sequence[Table] = ()
    charts: Sequence[Chart] = ()
    player: Any = None  # what player.js reads
    statistics: Sequence[Table] = ()  # below the charts
    details: Sequence[Table] = ()  # collapsed
