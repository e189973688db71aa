"""`d3gen status`: the state of a run, from any machine that sees its directory. It takes no lock."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from d3gen.power.samples import read_latest_watts
from d3gen.run.metrics.display import format_corrupt_records, format_eta, format_summary, format_throughput
from d3gen.run.metrics.progress import Progress
from d3gen.run.metrics.summary import Summary, summarize_run
from d3gen.run.metrics.throughput import RATE_WINDOW_SECONDS, STALE_SECONDS, read_throughput
from d3gen.run.reading import Run
from d3gen.run.storage.layout import POWER_DIRECTORY
from d3gen.run.storage.lock import is_locked
from d3gen.utils.formatting import format_table


class WorkerStatus(msgspec.Struct, frozen=True):
    rank: int
    live: bool
    attempts: int
    in_flight: int
    tokens_per_s: float  # recent if the worker is live, else over its whole launch
    attempts_per_s: float


@dataclass(frozen=True)
class Status:
    state: str  # running, stopped or complete
    summary: Summary
    progress: Progress
    workers: list[WorkerStatus]  # of the latest launch
    watts: float | None
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        eta_s = 0.0 if self.summary.complete else self.progress.estimate_remaining_seconds()
        current = {"workers": self.workers, "watts": self.watts, "eta_s": eta_s, "damage": self.warnings}
        return {"state": self.state} | msgspec.to_builtins(self.summary) | current

    def __str__(self) -> str:
        lines, eta = [format_summary(self.summary), *self.warnings], format_eta(self.progress)
        if self.workers:
            rows = [
                (w.rank, "live" if w.live else "ended", w.attempts, w.in_flight, round(w.tokens_per_s))
                for w in self.workers
            ]
            lines += ["", format_table(("Worker", "State", "Attempts", "In flight", "Tokens/s"), rows), ""]
        if self.state == "running":
            lines.append(f"Running: {format_throughput(self.progress, self.watts)} | {eta}")
        elif self.state == "stopped":
            lines.append(f"Stopped; d3gen generate resumes it. {eta} at its last throughput.")
        return "\n".join(lines).rstrip()


def read_status(run_directory: Path) -> Status:
    # Time-dependent state is read first, since scanning a large run takes a while.
    is_running, workers = is_locked(run_directory), read_throughput(run_directory)
    watts = (
        read_latest_watts(run_directory / POWER_DIRECTORY, time.time() - STALE_SECONDS)
        if is_running
        else None
    )
    last_launch = max((worker.launch for worker in workers), default=0)
    latest = [(worker, is_running and worker.is_live) for worker in workers if worker.launch == last_launch]

    run = Run(run_directory)
    progress, statuses = Progress.from_run(run), []
    summary = summarize_run(run, workers, progress)
    for worker, is_live in latest:
        rates, sample = worker.get_rates(RATE_WINDOW_SECONDS if is_live else math.inf), worker.samples[-1]
        if is_live or not any(live for _, live in latest):
            steps = is_live * sample.steps_in_flight
            progress += Progress.create_empty(len(progress.passes), rates=rates, steps_in_flight=steps)
        counts = sample.attempts, is_live * sample.in_flight
        statuses.append(WorkerStatus(worker.rank, is_live, *counts, rates.tokens_per_s, rates.attempts_per_s))
    state = "complete" if summary.complete else "running" if is_running else "stopped"
    return Status(state, summary, progress, statuses, watts, format_corrupt_records(run))
