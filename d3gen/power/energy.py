"""The energy that a run's GPUs consumed, summed over workers, nodes and launches."""

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from d3gen.power.samples import Sample, list_sample_files, parse_header, parse_samples

type Floats = NDArray[np.float64]

# Missing readings are interpolated for this long. A longer gap between samples is a suspended job.
MAX_GAP_SECONDS = 30.0
# The counter updates about every 0.1 s. One that is constant for longer than this has stalled.
MAX_COUNTER_STALL_SECONDS = 2.0
MIN_COVERAGE = 0.95
JOULES_PER_KWH = 3.6e6


@dataclass(frozen=True)
class SamplingInterval:
    """One GPU as one worker sampled it, without a gap. A missing reading is NaN."""

    gpu: str
    time: Floats
    watts: Floats
    counter_j: Floats
    start: float  # later than time[0] where another worker's interval already covers the beginning

    def interpolate_watts(self, times: Floats) -> Floats:
        return _interpolate(times, self.time, self.watts)

    def compute_increments(self) -> tuple[Floats, Floats, Floats]:
        """Between each sample and the next: seconds, joules by the counter and joules by the integral."""
        time = np.concatenate([[self.start], self.time[self.time > self.start]])
        seconds = np.diff(time)
        counted = np.diff(_interpolate(time, self.time, self._mask_stalled_counter()))
        counted[counted < 0] = np.nan  # the driver was reloaded
        watts = self.interpolate_watts(time)
        return seconds, counted, seconds * (watts[:-1] + watts[1:]) / 2

    def _mask_stalled_counter(self) -> Floats:
        _, first, value = np.unique(self.counter_j, return_index=True, return_inverse=True)
        last = np.zeros_like(first)
        np.maximum.at(last, value, np.arange(len(value)))
        stall_seconds = (self.time[last] - self.time[first])[value]
        is_stalled = (stall_seconds > MAX_COUNTER_STALL_SECONDS) | (
            np.isfinite(self.counter_j[first]).sum() < 2
        )
        return np.where(is_stalled, np.nan, self.counter_j)


class SampleBuffer:
    """One worker's samples, packed: 24 bytes for a sample of one GPU."""

    def __init__(self, gpus: list[str]) -> None:
        self.gpus = gpus
        self._values = array("d")

    def add(self, sample: Sample) -> None:
        readings = (math.nan if value is None else value for value in sample.watts + sample.counter_j)
        self._values.fromlist([sample.time, *readings])

    def add_lines(self, content: bytes) -> None:
        """Well-formed lines are parsed as one flat array, which is several times faster than one by one."""
        end = content.rfind(b"\n") + 1
        with suppress(msgspec.DecodeError):
            numbers = content[:end].translate(bytes.maketrans(b"\n", b","), b"[]")[:-1]
            values = msgspec.json.decode(b"[%b]" % numbers, type=list[float | None])
            if len(values) == content.count(b"\n") * (1 + 2 * len(self.gpus)):
                self._values.frombytes(np.array(values, float).tobytes())
                content = content[end:]
        for sample in parse_samples(content.splitlines(), len(self.gpus)):
            self.add(sample)

    def split_intervals(self) -> Iterator[SamplingInterval]:
        count = len(self.gpus)
        table = np.frombuffer(self._values.tobytes()).reshape(-1, 1 + 2 * count)
        for rows in np.split(table, np.flatnonzero(np.diff(table[:, 0]) > MAX_GAP_SECONDS) + 1):
            if len(rows) > 1:
                for column, gpu in enumerate(self.gpus, 1):
                    yield SamplingInterval(
                        gpu, rows[:, 0], rows[:, column], rows[:, column + count], rows[0, 0]
                    )


def read_intervals(power_directory: Path) -> list[SamplingInterval]:
    return _remove_overlaps(
        interval
        for path in list_sample_files(power_directory)
        for interval in _read_sample_file(path).split_intervals()
    )


def _read_sample_file(path: Path) -> SampleBuffer:
    with path.open("rb") as file:
        buffer = SampleBuffer(parse_header(file.readline()))
        while content := file.read(1 << 18) + file.readline():
            buffer.add_lines(content)
    return buffer


def _remove_overlaps(intervals: Iterable[SamplingInterval]) -> list[SamplingInterval]:
    """Workers that share a GPU share a machine, and so a clock: their overlap is removed by timestamp."""
    covered_until: dict[str, float] = {}
    disjoint = []
    for interval in sorted(intervals, key=lambda interval: interval.start):
        start = max(interval.start, covered_until.get(interval.gpu, -math.inf))
        if interval.time[-1] > start:
            disjoint.append(
                SamplingInterval(interval.gpu, interval.time, interval.watts, interval.counter_j, start)
            )
            covered_until[interval.gpu] = interval.time[-1]
    return disjoint


def _interpolate(query_times: Floats, time: Floats, values: Floats) -> Floats:
    """Interpolate between the readings that succeeded; NaN outside them and inside long gaps."""
    is_known = np.isfinite(values)
    time, values = time[is_known], values[is_known]
    if not len(time):
        return np.full(len(query_times), np.nan)
    before = time[(np.searchsorted(time, query_times, "right") - 1).clip(min=0)]
    after = time[np.searchsorted(time, query_times).clip(max=len(time) - 1)]
    between = np.interp(query_times, time, values, left=np.nan, right=np.nan)
    return np.where(after - before > MAX_GAP_SECONDS, np.nan, between)


class Energy(msgspec.Struct, frozen=True, kw_only=True):
    energy_j: float | None = None  # None if coverage is too low for measured_j to represent the total
    kwh: float | None = None
    source: Literal["counter", "integral", "mixed"] | None = None
    measured_j: float | None = None  # over the GPU time that had readings: a lower bound
    coverage: float | None = None  # the fraction of GPU time that had readings
    gpus: int = 0
    gpu_seconds: float = 0.0

    def divide_by(self, count: float) -> float | None:
        """Joules for each of `count` things, such as tokens or kept trajectories."""
        return self.energy_j / count if self.energy_j is not None and count else None


def read_energy(power_directory: Path) -> Energy:
    """An empty or missing directory gives an Energy of Nones."""
    return sum_energy(read_intervals(power_directory))


def sum_energy(intervals: Sequence[SamplingInterval]) -> Energy:
    if not intervals:
        return Energy()
    gpu_seconds = counter_seconds = integral_seconds = joules = 0.0
    for interval in intervals:
        seconds, counted, integrated = interval.compute_increments()
        by_counter = np.isfinite(counted)
        by_integral = np.isfinite(integrated) & ~by_counter
        gpu_seconds += float(seconds.sum())
        counter_seconds += float(seconds[by_counter].sum())
        integral_seconds += float(seconds[by_integral].sum())
        joules += float(counted[by_counter].sum() + integrated[by_integral].sum())
    gpus = {interval.gpu for interval in intervals}
    if not joules:
        return Energy(coverage=0.0, gpus=len(gpus), gpu_seconds=gpu_seconds)
    coverage = min(1.0, (counter_seconds + integral_seconds) / gpu_seconds)
    is_complete = coverage >= MIN_COVERAGE and all(_has_readings(gpu, intervals) for gpu in gpus)
    return Energy(
        energy_j=joules if is_complete else None,
        kwh=joules / JOULES_PER_KWH if is_complete else None,
        source="integral" if not counter_seconds else "mixed" if integral_seconds else "counter",
        measured_j=joules,
        coverage=coverage,
        gpus=len(gpus),
        gpu_seconds=gpu_seconds,
    )


def _has_readings(gpu: str, intervals: Sequence[SamplingInterval]) -> bool:
    return any(
        np.isfinite(np.append(interval.watts, interval.counter_j)).any()
        for interval in intervals
        if interval.gpu == gpu
    )
