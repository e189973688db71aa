"""The text form of a run's summary and progress, and the live display."""

import sys
import time
from contextlib import suppress
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from d3gen.run.metrics.progress import Progress
from d3gen.run.metrics.summary import Cost, Summary
from d3gen.run.reading import Run
from d3gen.run.storage.layout import TRAJECTORIES_FILE, UNVERIFIED_FILE
from d3gen.utils.atomic_io import format_json
from d3gen.utils.formatting import escape_controls, format_duration, format_table

LOG_INTERVAL_SECONDS = 10.0
MAX_CORRUPT_RECORDS_SHOWN = 5
_COST_COLUMNS = ("Tokens", "Tokens/forward", "Time")


def format_result(summary: Summary, run_directory: Path, as_json: bool = False) -> str:
    """The output of a command that ends with a merge."""
    text = escape_controls(f"{summary.kept:,} kept in {run_directory / TRAJECTORIES_FILE}")
    if summary.unverified:
        text += f", and {summary.unverified:,} without a ground truth in {UNVERIFIED_FILE}"
    return format_json(summary) if as_json else f"{format_summary(summary)}\n{text}"


def format_summary(summary: Summary) -> str:
    state = "Complete" if summary.complete else "Incomplete"
    if summary.shard:
        state = f"Shard {summary.shard} only, {state.lower()}"
    problems = "1 problem" if summary.problems == 1 else f"{summary.problems:,} problems"
    samples = f" x {summary.samples} samples" if summary.samples > 1 else ""
    lines = [f"{state}: {problems}{samples}, {summary.done:,} done, {summary.pending:,} pending."]
    if summary.graded:
        lines[0] += f"{'' if summary.kept < summary.correct else ' Kept'} {summary.correct:,} correct of "
        lines[0] += f"{summary.graded:,} tried ({summary.correct / summary.graded:.1%})."
    if summary.duplicates:
        lines[0] += f" Kept {summary.kept:,}; {summary.duplicates:,} duplicate trajectories were dropped."
    if summary.tried > summary.graded:
        lines[0] += f" {summary.tried - summary.graded:,} have no ground truth and are unverified."
    if target := summary.target_kept:
        is_short = summary.complete and summary.kept < target
        lines.append(f"Target: {summary.kept:,} of {target:,} kept{'; the input is exhausted' * is_short}.")
    if summary.attempts:
        lines += ["", *_format_cost_tables(summary)]
    if summary.steps_saved:
        lines.append(
            f"Retries reused {summary.steps_saved:,} of the {summary.steps:,} steps, with no forward."
        )
    if summary.tokens_per_s is not None:
        duration = format_duration(summary.seconds)
        lines.append(f"Decoding took {duration}, at {summary.tokens_per_s:,.0f} tokens/s.")
    lines.append(_format_energy(summary))
    if summary.skipped_rows:
        lines.append(f"{summary.skipped_rows:,} unusable input rows were skipped; run.json lists them.")
    if summary.corrupt_records:
        lines.append(f"{summary.corrupt_records:,} corrupt records in the parts were skipped.")
    return "\n".join(lines)


def _format_cost_tables(summary: Summary) -> list[str]:
    def format_cost(cost: Cost) -> tuple[object, ...]:
        per_forward = "-" if cost.tokens_per_forward is None else f"{cost.tokens_per_forward:.2f}"
        return cost.tokens, per_forward, f"{cost.share:.1%}"

    passes = []
    for item in summary.passes:
        accuracy = ("-", "-") if item.yield_ is None else (item.correct, f"{item.yield_:.1%}")
        passes.append(
            (item.attempt + 1, f"{item.temperature:g}", item.attempts, *accuracy, *format_cost(item))
        )
    costs = [*summary.reasons.items(), ("(superseded)", summary.superseded)]
    reasons = [(reason, cost.attempts, *format_cost(cost)) for reason, cost in costs if cost.attempts]
    return [
        format_table(("Pass", "Temperature", "Attempts", "Correct", "Yield", *_COST_COLUMNS), passes) + "\n",
        format_table(("Reason", "Attempts", *_COST_COLUMNS), reasons) + "\n",
        "Tokens per forward is output tokens over denoising steps. Time is the fraction of computed steps.",
    ]


def _format_energy(summary: Summary) -> str:
    energy = summary.energy
    if summary.kwh is None:
        if energy.measured_j is None:
            return "Energy: not measured (no GPU power readings)."
        coverage = f"{energy.coverage or 0:.1%}"
        return f"Energy: at least {energy.measured_j:,.0f} J; readings cover {coverage} of GPU time."
    figures = [f"{summary.kwh:.4g} kWh"]
    if summary.joules_per_token is not None:
        figures.append(f"{summary.joules_per_token:.3g} J per token")
    if summary.joules_per_kept is not None:
        figures.append(f"{summary.joules_per_kept:,.1f} J per kept trajectory")
    sources = {"counter": "the energy counter", "integral": "the integral of power"}
    source = sources.get(str(energy.source), " and ".join(sources.values()))
    return f"Energy: {', '.join(figures)}, from {source}."


def format_corrupt_records(run: Run) -> list[str]:
    shown = run.corrupt_records[:MAX_CORRUPT_RECORDS_SHOWN]
    lines = [escape_controls(f"{record}, and counts as not done") for record in shown]
    if hidden_count := len(run.corrupt_records) - len(shown):
        lines.append(f"{hidden_count:,} more records are corrupt")
    return lines


def format_throughput(progress: Progress, watts: float | None) -> str:
    rates, steps = progress.rates, sum(counts.steps for counts in progress.passes)
    per_forward = f"{sum(counts.tokens for counts in progress.passes) / steps:.2f}" if steps else "-"
    return (
        f"{rates.attempts_per_s:,.1f} samples/s | {rates.tokens_per_s:,.0f} tokens/s | "
        f"{per_forward} tokens per forward | {'no power reading' if watts is None else f'{watts:,.0f} W'}"
    )


def format_eta(progress: Progress) -> str:
    seconds = progress.estimate_remaining_seconds()
    return f"ETA {'unknown' if seconds is None else format_duration(seconds)}"


def format_progress(progress: Progress, watts: float | None, separator: str = " | ") -> str:
    totals = f"done {progress.done:,}/{progress.done + progress.pending:,}"
    if graded := progress.graded:
        totals += f" | correct {progress.correct:,}/{graded:,} tried ({progress.correct / graded:.1%})"
    if progress.target:
        totals += f" | kept {min(progress.kept, progress.target):,}/{progress.target:,}"
    if progress.tried > graded:
        totals += f" | unverified {progress.tried - graded:,}"
    passes = " | ".join(
        f"pass {number} " + (f"{c.correct:,}/{c.graded:,} correct" if c.graded else f"{c.attempts:,} done")
        for number, c in enumerate(progress.passes, 1)
        if c.attempts or number == 1
    )
    return separator.join([totals, passes, f"{format_throughput(progress, watts)} | {format_eta(progress)}"])


class ProgressDisplay:
    """On stderr: redrawn on a terminal, else a periodic line. A closed stream does not stop the run."""

    def __init__(self) -> None:
        self._live: Live | None = None
        self._print_time = time.monotonic()
        if sys.stderr.isatty():
            console = Console(stderr=True)
            self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()
            console.show_cursor()  # a kill must not leave it hidden

    def update(self, progress: Progress, watts: float | None) -> None:
        with suppress(OSError):
            if self._live:
                total = progress.target or progress.done + progress.pending
                bar = ProgressBar(total, progress.kept if progress.target else progress.done, width=72)
                text = Text("\n" + format_progress(progress, watts, "\n"))
                self._live.update(Group(bar, text), refresh=True)
            elif time.monotonic() - self._print_time >= LOG_INTERVAL_SECONDS:
                self._print_time = time.monotonic()
                print(format_progress(progress, watts), file=sys.stderr, flush=True)

    def close(self) -> None:
        with suppress(OSError):
            if self._live:
                self._live.stop()
