"""The section on a run directory, and the comparison of several."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from d3gen.power.energy import read_intervals
from d3gen.power.trace import compute_total_power
from d3gen.report.components import Cell, Chart, FractionBar, Section, Series, Table, Tile
from d3gen.report.player import build_player
from d3gen.report.tokens import TokenDecoder
from d3gen.run.metrics.statistics import compute_statistics
from d3gen.run.metrics.summary import Cost, Summary, safe_divide, summarize_run
from d3gen.run.metrics.throughput import compute_throughput_series, read_throughput
from d3gen.run.reading import Entries, Run
from d3gen.run.storage.layout import POWER_DIRECTORY
from d3gen.run.storage.outcomes import REASON_CODES
from d3gen.utils.formatting import MISSING, format_duration, format_number, format_percent

NUM_BINS = 40
_ENERGY_SOURCES = {
    "counter": "energy counter",
    "integral": "integral of power",
    "mixed": "counter and integral",
}
_REASON_LABELS = {
    "wrong": "wrong · rejected by the verifier",
    "no_answer": "no_answer · no final answer",
    "truncated": "truncated · reached the length limit",
    "timeout": "timeout · the verifier timed out",
    "too_long": "too_long · the prompt does not fit",
    "non_finite": "non_finite · NaN or infinite logits",
    "unverified": "unverified · no ground truth",
    "error": "error · the verifier raised or crashed",
}
_COMPARED_METRICS: dict[str, Callable[[Summary], Cell]] = {
    "Complete": lambda summary: "yes" if summary.complete else "no",
    "Kept": lambda summary: summary.kept,
    "Of those requested": lambda summary: FractionBar(_get_kept_fraction(summary), "good"),
    "Attempts": lambda summary: summary.attempts,
    "Decoding time": lambda summary: _format_time(summary.seconds),
    "Tokens per second": lambda summary: summary.tokens_per_s,
    "Tokens per forward": lambda summary: summary.tokens_per_forward,
    "Energy, kWh": lambda summary: summary.kwh,
    "Joules per token": lambda summary: summary.joules_per_token,
    "Joules per kept trajectory": lambda summary: summary.joules_per_kept,
}


class RunReport:
    def __init__(self, path: Path, tokenizer: str | None = None) -> None:
        self.path, self._tokenizer = path, tokenizer
        self.run, self.workers = Run(path), read_throughput(path)
        self.settings, self.summary = self.run.manifest.settings, summarize_run(self.run, self.workers)

    def get_metrics(self) -> dict[str, Any]:
        extras = {"statistics": compute_statistics(self.run), "settings": self.settings}
        return {"kind": "run", **msgspec.to_builtins(self.summary), **extras}

    def build_section(self) -> Section:
        decoder, entries = TokenDecoder(self.run.manifest, self._tokenizer), self.run.entries
        is_correct = entries["reason"] == REASON_CODES["correct"]
        groups = {"correct": entries[is_correct], "other": entries[~is_correct]}
        settings = [
            [name, _format_setting(value)] for name, value in self.settings.items() if value not in (None, [])
        ]
        sources = [source.name for source in self.run.manifest.input.sources] or [self.settings["data"]]
        return Section(
            "Run",
            str(self.path),
            subtitle=f"teacher {self.settings['model']} · problems {', '.join(sources)}",
            warnings=[*self._iterate_warnings(), *filter(None, [decoder.warning])],
            tiles=list(self._iterate_tiles()),
            findings=list(self._iterate_findings()),
            tables=self._build_cost_tables(),
            charts=[*_build_distribution_charts(groups, "Attempts"), *_build_timeline_charts([self])],
            player=build_player(self.run, decoder),
            statistics=self._build_statistics_tables(),
            details=[Table("Settings", ["Name", "Value"], settings, is_text=True), self._build_provenance()],
        )

    @cached_property
    def timelines(self) -> tuple[Series, Series]:
        """Tokens per second, and watts."""
        seconds, rates = compute_throughput_series(self.workers)
        name, trace = str(self.path), compute_total_power(read_intervals(self.path / POWER_DIRECTORY))
        return Series(name, seconds, rates), Series(name, trace.running_s, trace.watts)

    def _iterate_warnings(self) -> Iterator[str]:
        summary, energy = self.summary, self.summary.energy
        if not summary.complete:
            total = summary.done + summary.pending
            yield f"This run is not complete: {summary.pending:,} of {total:,} pending."
        if corrupt := self.run.corrupt_records:
            yield f"Corrupt records excluded: {len(corrupt):,}. The first: {corrupt[0]}."
        if summary.skipped_rows:
            yield f"Input rows skipped: {summary.skipped_rows:,}. run.json gives each one's cause."
        if energy.gpus and energy.energy_j is None:
            bound = (
                f", in which the GPUs used {format_number(energy.measured_j, 'J')}"
                if energy.measured_j
                else ""
            )
            yield f"Energy is unknown: readings cover {format_percent(energy.coverage)} of GPU time{bound}."

    def _iterate_findings(self) -> Iterator[str]:
        summary = self.summary
        yield from (
            f"Pass {item.attempt + 1} took {format_percent(item.share)} of the time and solved "
            f"{format_percent(item.yield_)} of its attempts ({item.correct:,} of {item.graded:,})."
            for item in summary.passes
            if item.graded
        )
        if summary.unverified:
            yield f"{summary.unverified:,} trajectories have no ground truth and are not verified."
        if summary.duplicates:
            yield f"{summary.duplicates:,} samples repeat another's trajectory and are kept once."
        if truncated := summary.reasons.get("truncated"):
            yield (
                f"{format_percent(truncated.attempts / summary.attempts)} of attempts reached the length "
                f"limit of {self.run.config.gen_length:,} tokens, and took {format_percent(truncated.share)} "
                "of the time. A larger --gen-length repeats only those."
            )

    def _iterate_tiles(self) -> Iterator[Tile]:
        summary = self.summary
        if summary.tried and not summary.graded:
            yield Tile("Unverified", summary.unverified, "no ground truth")
        elif summary.target_kept:
            yield Tile("Kept", summary.kept, f"of a target of {summary.target_kept:,}")
        else:
            yield Tile(
                "Kept", summary.kept, f"{format_percent(_get_kept_fraction(summary))} of those requested"
            )
        yield Tile("Decoding time", _format_time(summary.seconds), f"{summary.attempts:,} attempts")
        yield Tile("Tokens per second", summary.tokens_per_s, f"{summary.tokens:,} tokens")
        yield Tile("Tokens per forward", summary.tokens_per_forward, "output tokens over denoising steps")
        if summary.energy_j is None or summary.energy.source is None:
            yield Tile("Energy", None, "not measured")
        elif summary.target_kept:
            yield Tile("Kept", summary.kept, f"of a target of {summary.target_kept:,}")
        else:
            yield Tile("Energy, kWh", summary.kwh, f"by the {_ENERGY_SOURCES[summary.energy.source]}")
            per_kept = format_number(summary.joules_per_kept, "J")
            yield Tile("Joules per token", summary.joules_per_token, f"{per_kept} per kept trajectory")

    def _build_cost_tables(self) -> list[Table]:
        summary = self.summary
        columns = ["Of the time", "Time", *["Energy"] * (summary.energy_j is not None), "Mean length"]
        columns.append("Tokens per forward")
        passes: list[list[Cell]] = []
        for item in summary.passes:
            samples = range(min(2, summary.samples))  # all but the first have one temperature
            temperatures = dict.fromkeys(
                f"{self.run.config.get_temperature(n, item.attempt):g}" for n in samples
            )
            label = f"{item.attempt + 1} · temperature {' or '.join(temperatures)}"
            cells = [
                item.correct if item.graded else None,
                FractionBar(item.yield_, "good"),
                *_build_cost_cells(item),
            ]
            passes.append([label, item.attempts, *cells])
        reasons: list[list[Cell]] = []
        for reason, cost in summary.reasons.items():
            tone = {"correct": "good", "unverified": "neutral"}.get(reason, "bad")
            bar = FractionBar(cost.attempts / summary.attempts, tone)
            reasons.append([_REASON_LABELS.get(reason, reason), cost.attempts, bar, *_build_cost_cells(cost)])
        if (cost := summary.superseded).attempts:
            label = "superseded · replaced, or beyond the target"
            reasons.append([label, cost.attempts, None, *_build_cost_cells(cost)])
        note = "Passes overlap, so the run's time and energy are apportioned by computed steps."
        return [
            Table("By pass", ["Pass", "Attempts", "Correct", "Yield", *columns], passes),
            Table("By outcome", ["Outcome", "Attempts", "Of all attempts", *columns], reasons, note),
        ]

    def _build_statistics_tables(self) -> list[Table]:
        """The tables of the dataset card, with a bar for each rate."""
        statistics = compute_statistics(self.run)
        tables = [Table(*table) for table in statistics.to_tables()]
        for index, groups in enumerate(statistics.acceptance.values()):
            pairs = zip(tables[index].rows, groups, strict=True)
            rows = [[*row[:-1], FractionBar(group.rate, "good")] for row, group in pairs]
            tables[index] = replace(tables[index], rows=rows)
        return tables

    def _build_provenance(self) -> Table:
        manifest = self.run.manifest
        rows = [["family", manifest.family], ["verifier", str(manifest.verifier or "math")]]
        rows += [
            [f"{name} digest", value] for name, value in msgspec.structs.asdict(manifest.identity).items()
        ]
        rows += [
            [f"{key} column", _format_setting(name)] for key, name in manifest.input.columns.items() if name
        ]
        for launch in manifest.launches:
            started = datetime.fromtimestamp(launch.started, UTC)
            versions = ", ".join(f"{name} {version}" for name, version in launch.versions.items())
            lines = f"{launch.command}, {started:%Y-%m-%d %H:%M} UTC", f"workers: {launch.workers}", versions
            rows.append([f"launch {launch.number}", "\n".join(lines)])
        return Table("Provenance", ["Name", "Value"], rows, is_text=True)


def compare_runs(reports: Sequence[RunReport]) -> Section:
    names = [str(report.path) for report in reports]
    rows = [[label, *(get(report.summary) for report in reports)] for label, get in _COMPARED_METRICS.items()]
    tables = [
        Table("Metrics", ["", *names], rows, "Tokens per forward is output tokens over denoising steps.")
    ]
    keys = [key for key in reports[0].settings if key not in ("out", "log_dir")]
    settings = [[key, *(_format_setting(report.settings.get(key)) for report in reports)] for key in keys]
    if differing := [row for row in settings if len(set(row[1:])) > 1]:
        tables.append(Table("Settings that differ", ["", *names], differing, is_text=True))
    kept = {str(report.path): report.run.kept_entries for report in reports}
    charts = [*_build_distribution_charts(kept, "Kept trajectories"), *_build_timeline_charts(reports)]
    return Section("Side by side", f"{len(reports)} runs", tables=tables, charts=charts)


def _build_cost_cells(cost: Cost) -> list[Cell]:
    energy = [] if cost.energy_j is None else [format_number(cost.energy_j / 1000, "kJ")]
    mean_length = safe_divide(cost.tokens, cost.attempts)
    return [
        FractionBar(cost.share),
        _format_time(cost.seconds),
        *energy,
        mean_length,
        cost.tokens_per_forward,
    ]


def _build_distribution_charts(groups: dict[str, Entries], subject: str) -> Iterator[Chart]:
    groups = {name: entries[entries["steps"] > 0] for name, entries in groups.items()}
    lengths = _build_histograms({name: group["tokens"] for name, group in groups.items()}, is_integer=True)
    rates = _build_histograms({name: group["tokens"] / group["steps"] for name, group in groups.items()})
    yield Chart(f"{subject} by length, % of each group", "output tokens", lengths)
    yield Chart(f"{subject} by tokens per step, % of each group", "output tokens over denoising steps", rates)


def _build_histograms(groups: dict[str, NDArray[Any]], *, is_integer: bool = False) -> list[Series]:
    """Each group as percentages of itself, so that a few failures are visible beside many successes."""
    maximum = max(float(values.max(initial=1)) for values in groups.values())
    # Bins of integers need an integer width, or their counts alternate.
    width = np.ceil((maximum + 1) / NUM_BINS) if is_integer else maximum / NUM_BINS
    edges = width * np.arange(maximum // width + 2)
    return [
        Series(name, edges, np.histogram(values, edges)[0] * 100 / (len(values) or np.nan), "bins")
        for name, values in groups.items()
    ]


def _build_timeline_charts(reports: Sequence[RunReport]) -> Iterator[Chart]:
    throughput, power = zip(*(report.timelines for report in reports), strict=True)
    yield Chart("Tokens unmasked per second", "seconds of running", throughput)
    yield Chart("Power, W", "seconds of running", power)


def _get_kept_fraction(summary: Summary) -> float | None:
    """Of the requested trajectories, excluding those that were decoded and have no ground truth."""
    requested = summary.problems * summary.samples - (summary.tried - summary.graded)
    return safe_divide(summary.kept, requested) if summary.graded else None


def _format_time(seconds: float) -> str:
    return format_duration(seconds) if seconds else MISSING


def _format_setting(value: Any) -> str:
    return MISSING if value is None else ", ".join(map(str, value)) if isinstance(value, list) else str(value)
