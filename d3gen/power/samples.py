"""The files in a run's power/ directory: a header that names the GPUs, then a line per sample."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

RATE_HZ = 10


class Header(msgspec.Struct):
    gpus: list[str]


class Sample(msgspec.Struct, array_like=True, gc=False):
    time: float  # Unix seconds
    watts: list[float | None]  # one for each GPU of the header
    counter_j: list[float | None]


def list_sample_files(power_directory: Path) -> list[Path]:
    return sorted(power_directory.glob("[0-9]*.jsonl"))


def parse_header(line: bytes) -> list[str]:
    """No GPUs if the worker died while it wrote the header."""
    try:
        return msgspec.json.decode(line, type=Header).gpus
    except msgspec.DecodeError:
        return []


def parse_samples(lines: Iterable[bytes], gpu_count: int) -> Iterator[Sample]:
    """A partial line counts as a missing sample."""
    decode = msgspec.json.Decoder(Sample).decode
    for line in lines:
        with suppress(msgspec.DecodeError):
            sample = decode(line)
            if len(sample.watts) == len(sample.counter_j) == gpu_count:
                yield sample


def read_latest_watts(power_directory: Path, since: float) -> float | None:
    """The power of the GPUs sampled after Unix time `since`, each once. Reads only the files' ends."""
    watts: dict[str, float | None] = {}
    for path in list_sample_files(power_directory):
        with path.open("rb") as file:
            gpus = parse_header(file.readline())
            file.seek(max(file.tell(), path.stat().st_size - 4096))
            for sample in parse_samples(file, len(gpus)):
                if sample.time >= since:
                    for gpu, reading in zip(gpus, sample.watts, strict=True):
                        watts[gpu] = reading or watts.get(gpu)
    return sum_watts(list(watts.values()))


def sum_watts(readings: list[float | None]) -> float | None:
    """None if any GPU has no reading, since a sum would count it as zero."""
    known = [watts for watts in readings if watts is not None]
    return sum(known) if known and len(known) == len(readings) else None
