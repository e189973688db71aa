"""Sampling a worker's GPUs in the background."""

import logging
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import msgspec

from d3gen.power.energy import SampleBuffer, sum_energy
from d3gen.power.nvml import Sensor, to_nvml_uuid
from d3gen.power.samples import RATE_HZ, Header, Sample, sum_watts

log = logging.getLogger(__name__)

SENSOR_TIMEOUT_SECONDS = 5.0  # how long the caller waits for a sensor that hangs


class PowerSampler:
    """Samples from entering the block to leaving it, into `path` if there is one. It never raises.

    NVML and the file are touched by the sampling thread alone, which holds the GIL during neither.
    With no GPUs there is no thread and no file. Give each sampler a path of its own.
    """

    def __init__(self, gpu_uuids: Iterable[object], path: Path | None) -> None:
        self.watts: float | None = None  # the latest sample, summed over the GPUs
        self._gpus = list(dict.fromkeys(to_nvml_uuid(str(uuid)) for uuid in gpu_uuids))
        self._path = path
        self._buffer = SampleBuffer(self._gpus)
        self._unwritten: list[bytes] = []
        self._warned = False
        self._sampling = threading.Event()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="power", daemon=True)

    def __enter__(self) -> Self:
        if self._gpus:
            self._thread.start()
            self._sampling.wait(SENSOR_TIMEOUT_SECONDS)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        if self._gpus:
            self._thread.join(SENSOR_TIMEOUT_SECONDS)

    @property
    def energy_j(self) -> float | None:
        """Up to the latest sample. The last one is taken on leaving the block."""
        return sum_energy(list(self._buffer.split_intervals())).energy_j

    def _run(self) -> None:
        sensors = [Sensor(uuid) for uuid in self._gpus]
        epoch = time.time() - time.monotonic()  # a step of the wall clock must not stretch the integral
        self._sample(sensors, epoch)
        self._write()
        self._sampling.set()
        stopping = False
        while not stopping:
            stopping = self._stop.wait(-time.monotonic() % (1 / RATE_HZ))
            self._sample(sensors, epoch)
            if stopping or len(self._unwritten) >= RATE_HZ:
                self._write()
        for sensor in sensors:
            sensor.close()

    def _sample(self, sensors: list[Sensor], epoch: float) -> None:
        watts = [sensor.read_watts() for sensor in sensors]
        counters = [sensor.read_counter_joules() for sensor in sensors]
        sample = Sample(round(epoch + time.monotonic(), 4), watts, counters)
        self.watts = sum_watts(watts)
        self._buffer.add(sample)
        self._unwritten.append(_encode_line(sample))

    def _write(self) -> None:
        """Lines that cannot be written are missed samples; the next ones are tried again."""
        lines, self._unwritten = self._unwritten, []
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.writelines(lines if file.tell() else [_encode_line(Header(self._gpus)), *lines])
        except OSError as error:
            if not self._warned:
                self._warned = True
                log.warning("cannot write power samples: %s", error)


def _encode_line(value: Header | Sample) -> bytes:
    return msgspec.json.encode(value) + b"\n"
