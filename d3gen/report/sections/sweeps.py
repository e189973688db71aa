"""The JSON of `d3gen bench`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from d3gen.bench.results import OPERATION_LABELS, Point, Results
from d3gen.report.components import Cell, Chart, FractionBar, Section, Series, Table, Tile
from d3gen.utils.formatting import format_number


@dataclass(frozen=True)
class SweepReport:
    path: Path
    results: Results

    @property
    def fastest(self) -> Point:
        return max(self.results.sweep, key=lambda point: point.tokens_per_second)

    def get_metrics(self) -> dict[str, Any]:
        results = msgspec.to_builtins(self.results)
        return {"kind": "bench", "fastest_batch_size": self.fastest.batch_size, **results}

    def build_section(self) -> Section:
        points, fastest = self.results.sweep, self.fastest
        measured = [(point.joules_per_token, point.batch_size) for point in points if point.joules_per_token]
        joules, batch_size = min(measured, default=(None, 0))
        rows: list[list[Cell]] = []
        for point in points:
            memory = format_number(point.peak_memory_bytes and point.peak_memory_bytes / 2**30, "GiB")
            rates = point.tokens_per_second, point.tokens_per_forward, FractionBar(point.matmul_share)
            rows.append([point.batch_size, *rates, memory, point.joules_per_token])
        columns = ["Batch size", "Tokens/s", "Tokens per forward", "Of GEMM rate", "Peak memory", "J/token"]
        tables = [
            Table("By batch size", columns, rows, "Tokens per forward is output tokens over denoising steps.")
        ]
        if names := list(dict.fromkeys(name for point in points for name in point.operations or {})):
            profiled = [(point.batch_size, point.operations) for point in points if point.operations]
            rows = [
                [OPERATION_LABELS.get(name, name), *(FractionBar(times.get(name)) for _, times in profiled)]
                for name in names
            ]
            tables.append(
                Table("Time by operation", ["Operation", *(f"Batch {n:,}" for n, _ in profiled)], rows)
            )
        throughput = format_number(fastest.tokens_per_second, "tokens/s")
        tiles = [
            Tile("Fastest", throughput, f"at batch size {fastest.batch_size:,}"),
            Tile(
                "Lowest energy",
                format_number(joules, "J/token"),
                f"at batch size {batch_size:,}" if joules else "not measured",
            ),
            Tile(
                "Matmul rate", format_number(self.results.matmul_tflops, "TFLOP/s"), "measured on this device"
            ),
        ]
        return Section(
            "Benchmark",
            str(self.path),
            self.results.label,
            tiles=tiles,
            charts=_build_charts([self]),
            tables=tables,
        )


def read_sweep(path: Path, content: dict[str, Any]) -> SweepReport:
    results = msgspec.convert(content, Results)
    results.sweep.sort(key=lambda point: point.batch_size)
    return SweepReport(path, results)


def compare_sweeps(sweeps: list[SweepReport]) -> Section:
    return Section("Side by side", f"{len(sweeps)} benchmarks", charts=_build_charts(sweeps))


def _build_charts(sweeps: list[SweepReport]) -> list[Chart]:
    def build_chart(title: str, field: str) -> Chart:
        series = [
            Series(
                f"{sweep.path.name}: {sweep.results.label}",
                [point.batch_size for point in sweep.results.sweep],
                [getattr(point, field) for point in sweep.results.sweep],
                "points",
            )
            for sweep in sweeps
        ]
        return Chart(title, "batch size", series, is_log2_x=True)

    return [
        build_chart("Tokens per second", "tokens_per_second"),
        build_chart("Joules per token", "joules_per_token"),
    ]
