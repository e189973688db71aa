"""Power traces: d3gen's power.tsv, and others' with the same columns."""

import csv
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from d3gen.errors import InputError
from d3gen.power.energy import JOULES_PER_KWH, Floats
from d3gen.report.components import Chart, Section, Series, Table, Tile
from d3gen.run.metrics.summary import safe_divide
from d3gen.utils.formatting import format_duration, format_number

TIME_COLUMN, POWER_COLUMN = "relative_time_s", "power_total_W"


@dataclass(frozen=True)
class Curve:
    """The rows of one folder_name."""

    name: str
    seconds: Floats
    watts: Floats


@dataclass(frozen=True)
class PowerTrace:
    path: Path
    curves: list[Curve]
    missing_count: int  # rows without a reading

    def get_metrics(self) -> dict[str, Any]:
        traces = [{"folder_name": curve.name, **_compute_totals([curve])} for curve in self.curves]
        return {
            "kind": "power_trace",
            **_compute_totals(self.curves),
            "missing": self.missing_count,
            "traces": traces,
        }

    def build_section(self) -> Section:
        totals = _compute_totals(self.curves)
        rows = [
            [
                curve.name,
                format_number(curve_totals["energy_j"], "J"),
                format_duration(curve_totals["duration_s"]),
                format_number(curve_totals["mean_w"], "W"),
                format_number(curve_totals["peak_w"], "W"),
            ]
            for curve in self.curves
            for curve_totals in [_compute_totals([curve])]
        ]
        has_several, kwh = len(rows) > 1, format_number(totals["kwh"], "kWh")
        series = [Series(curve.name, curve.seconds, curve.watts) for curve in self.curves]
        return Section(
            "Power trace",
            str(self.path),
            subtitle="" if has_several else self.curves[0].name,
            warnings=[f"{self.missing_count:,} rows have no reading and are excluded."]
            if self.missing_count
            else [],
            tiles=[
                Tile("Energy", format_number(totals["energy_j"], "J"), f"{kwh}, by the integral"),
                Tile("Duration", format_duration(totals["duration_s"]), f"{totals['samples']:,} samples"),
                Tile("Mean power", format_number(totals["mean_w"], "W")),
                Tile("Peak power", format_number(totals["peak_w"], "W")),
            ],
            tables=[Table("Traces", ["folder_name", "Energy", "Duration", "Mean", "Peak"], rows)]
            * has_several,
            charts=[Chart("Power, W", "seconds", series)],
        )


def read_trace(path: Path, lines: Iterable[str]) -> PowerTrace:
    rows = csv.DictReader(lines, delimiter="\t", skipinitialspace=True)
    if not {TIME_COLUMN, POWER_COLUMN} <= set(rows.fieldnames or ()):
        raise InputError(
            f"{path}: a power trace has the tab-separated columns {TIME_COLUMN} and {POWER_COLUMN}"
        )
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))  # seconds, watts, seconds, ...
    missing_count = 0
    for row in rows:
        location = f"{path}, line {rows.line_num}"
        if None in row.values():
            raise InputError(f"{location}: the row is truncated")
        try:
            seconds, watts = float(row[TIME_COLUMN]), float(row[POWER_COLUMN] or "nan")
        except ValueError:
            raise InputError(
                f"{location}: {row[TIME_COLUMN]!r} and {row[POWER_COLUMN]!r} must be numbers"
            ) from None
        if not (math.isfinite(seconds) and 0 <= watts < math.inf):
            missing_count += 1
            continue
        curve = points[row.get("folder_name", "")]
        if curve and seconds < curve[-2]:
            raise InputError(
                f"{location}: {TIME_COLUMN} decreases; give each trace its own folder_name or file"
            )
        curve.extend((seconds, watts))
    curves = [Curve(name, np.array(pairs[::2]), np.array(pairs[1::2])) for name, pairs in points.items()]
    if not any(np.ptp(curve.seconds) for curve in curves):
        raise InputError(f"{path}: a power trace needs readings at two or more times")
    return PowerTrace(path, curves, missing_count)


def _compute_totals(curves: list[Curve]) -> dict[str, Any]:
    joules = sum(float(np.trapezoid(curve.watts, curve.seconds)) for curve in curves)
    seconds = sum(float(np.ptp(curve.seconds)) for curve in curves)
    return {
        "energy_j": joules,
        "kwh": joules / JOULES_PER_KWH,
        "duration_s": seconds,
        "mean_w": safe_divide(joules, seconds),
        "peak_w": max(float(curve.watts.max()) for curve in curves),
        "samples": sum(len(curve.watts) for curve in curves),
    }
