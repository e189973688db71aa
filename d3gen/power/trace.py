"""power.tsv: the GPUs' total power over time, in the layout that energy benchmarks exchange."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from d3gen.power.energy import Floats, SamplingInterval, read_intervals
from d3gen.power.samples import RATE_HZ
from d3gen.utils.atomic_io import open_atomic

COLUMNS = ("timestamp", "relative_time_s", "power_total_W", "max_num_seqs", "num_gpus", "folder_name")


@dataclass(frozen=True)
class Trace:
    timestamp: Floats
    running_s: Floats  # does not advance between launches, so that an integral never includes downtime
    watts: Floats
    gpus: NDArray[np.int64]


def compute_total_power(intervals: Sequence[SamplingInterval]) -> Trace:
    """The sum on a common 10 Hz grid, excluding the times at which a GPU in use had no reading."""
    ticks, watts = [np.empty(0)], [np.empty(0)]
    for interval in intervals:
        # An interval owns the ticks in (start, end], so two that meet do not count their GPU twice.
        ticks.append(np.arange(*np.floor(np.array([interval.start, interval.time[-1]]) * RATE_HZ)) + 1)
        watts.append(interval.interpolate_watts(ticks[-1] / RATE_HZ))
    grid, indices, gpus = np.unique(np.concatenate(ticks), return_inverse=True, return_counts=True)
    total = np.bincount(indices, np.concatenate(watts)).astype(float)
    known = np.flatnonzero(np.isfinite(total))
    return Trace(grid[known] / RATE_HZ, known / RATE_HZ, total[known], gpus[known])


def write_trace(
    power_directory: Path, path: Path, batch_size: int | None, settings: Mapping[str, object]
) -> bool:
    """Write the trace, unless there is no reading to put in it. `settings` make the folder_name column."""
    trace = compute_total_power(read_intervals(power_directory))
    if not len(trace.watts):
        return False
    name = _format_folder_name({"num_gpus": trace.gpus.max(), "max_num_seqs": batch_size, **settings})
    with open_atomic(path) as file:
        file.write("\t".join(COLUMNS).encode() + b"\n")
        for row in zip(trace.timestamp, trace.running_s, trace.watts, trace.gpus, strict=True):
            timestamp, running_s, watts, gpus = row
            line = f"{int(timestamp)}\t{running_s:.1f}\t{watts:.3f}\t{batch_size or ''}\t{gpus}\t{name}\n"
            file.write(line.encode())
    return True


def _format_folder_name(settings: Mapping[str, object]) -> str:
    """key+value+key+value, with the plus signs, slashes and tabs in a value percent-encoded."""

    def format_value(value: object) -> str:
        items = value if isinstance(value, list | tuple) else [value]
        return ",".join(quote(str(item), safe=":") for item in items)

    return "+".join(f"{key}+{format_value(value)}" for key, value in settings.items() if value is not None)
