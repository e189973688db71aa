"""speed/*.jsonl: each worker's counters over time. Losing them loses no work."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from d3gen.run.storage.layout import THROUGHPUT_DIRECTORY, get_launch_number, list_worker_files

RATE_WINDOW_SECONDS = 60.0  # of the current throughput
STALE_SECONDS = 30.0  # a worker whose last sample is older has ended


class ThroughputSample(msgspec.Struct, frozen=True, gc=False):
    """Counted from the worker's start, including the sequences still in flight."""

    time: float  # Unix seconds
    tokens: int  # unmasked
    steps: int  # denoising steps, summed over sequences
    attempts: int  # finished
    in_flight: int
    steps_in_flight: int
    batch_size: int
    last: bool = False
    # (attempt, reason, steps) that finished retries shared with an earlier attempt; not in `steps`
    saved_steps: list[tuple[int, str, int]] = []


class Rates(msgspec.Struct, frozen=True):
    tokens_per_s: float = 0.0
    steps_per_s: float = 0.0
    attempts_per_s: float = 0.0


def compute_rates(first: ThroughputSample, last: ThroughputSample) -> Rates:
    if (seconds := last.time - first.time) <= 0:
        return Rates()
    # Records count shared steps too, and the ETA divides their steps by this rate.
    first_steps, last_steps = (s.steps + sum(steps for *_, steps in s.saved_steps) for s in (first, last))
    counts = last.tokens - first.tokens, last_steps - first_steps, last.attempts - first.attempts
    return Rates(*(count / seconds for count in counts))


@dataclass(frozen=True)
class WorkerThroughput:
    """One worker of one launch."""

    launch: int
    rank: int
    samples: list[ThroughputSample]  # never empty

    @property
    def is_live(self) -> bool:
        return not self.samples[-1].last and time.time() - self.samples[-1].time < STALE_SECONDS

    def get_rates(self, window_seconds: float) -> Rates:
        last = self.samples[-1]
        return compute_rates(next(s for s in self.samples if s.time >= last.time - window_seconds), last)


def read_throughput(run_directory: Path) -> list[WorkerThroughput]:
    decode_sample = msgspec.json.Decoder(ThroughputSample).decode
    workers = []
    for path in list_worker_files(run_directory / THROUGHPUT_DIRECTORY):
        samples = []
        with path.open("rb") as file:
            for line in file:
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    samples.append(decode_sample(line))
        if samples and (rank := path.stem.rpartition("-")[2]).isdecimal():
            workers.append(WorkerThroughput(get_launch_number(path), int(rank), samples))
    return workers


def get_busy_intervals(workers: list[WorkerThroughput]) -> list[tuple[float, float]]:
    """The intervals of Unix time in which any worker was decoding."""
    intervals: list[tuple[float, float]] = []
    for start, end in sorted((worker.samples[0].time, worker.samples[-1].time) for worker in workers):
        if intervals and start <= intervals[-1][1]:
            intervals[-1] = intervals[-1][0], max(intervals[-1][1], end)
        else:
            intervals.append((start, end))
    return intervals


def compute_throughput_series(workers: list[WorkerThroughput]) -> tuple[NDArray[np.float64], ...]:
    """Up to 200 points of running time in seconds, without downtime, and of all workers' tokens/s."""
    intervals = np.array(get_busy_intervals(workers)).reshape(-1, 2)
    ends = np.cumsum(intervals[:, 1] - intervals[:, 0])
    if not len(ends) or ends[-1] <= 0:
        return np.zeros(0), np.zeros(0)
    grid = np.linspace(0, ends[-1], min(200, max(1, int(ends[-1] / 2))) + 1)
    tokens = np.zeros(len(grid))
    for worker in workers:
        times = np.array([sample.time for sample in worker.samples])
        index = np.searchsorted(intervals[:, 0], times[0], "right") - 1
        running_times = times - intervals[index, 1] + ends[index]
        tokens += np.interp(grid, running_times, [sample.tokens for sample in worker.samples])
    return grid[1:], np.diff(tokens) / np.diff(grid)
