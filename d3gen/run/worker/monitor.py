"""Runs the worker loop in a thread, while the main thread syncs the part and records throughput."""

import logging
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec

from d3gen.config import Settings
from d3gen.engine.interface import EngineProtocol, RequestStream
from d3gen.errors import D3genError
from d3gen.power.sampler import PowerSampler
from d3gen.run.coordinator import StallDetector
from d3gen.run.metrics.progress import Progress
from d3gen.run.metrics.throughput import RATE_WINDOW_SECONDS, ThroughputSample, compute_rates
from d3gen.run.storage.index import read_entries
from d3gen.run.storage.layout import POWER_DIRECTORY, THROUGHPUT_DIRECTORY
from d3gen.run.storage.parts import JsonlWriter
from d3gen.run.worker.loop import WorkerLoop

logger = logging.getLogger(__name__)

TICK_SECONDS = 1.0  # also the most work that a power failure loses
INDEX_INTERVAL_TICKS = 10
STEP_TIMEOUT = 3.0  # how long a shutdown waits for the step in progress


class WorkerMonitor:
    def __init__(
        self, loop: WorkerLoop, load_engine: Callable[[], EngineProtocol], settings: Settings
    ) -> None:
        self._loop, self._load_engine, self._settings = loop, load_engine, settings
        run_directory, file_name = loop.part.path.parents[1], loop.part.path.name
        self._throughput_file = JsonlWriter(run_directory / THROUGHPUT_DIRECTORY / file_name)
        self._power_path: Path = run_directory / POWER_DIRECTORY / file_name
        self._power_sampler: PowerSampler | None = None
        self._stream: RequestStream | None = None
        self._samples: deque[ThroughputSample] = deque(maxlen=round(RATE_WINDOW_SECONDS / TICK_SECONDS))
        self._stall_detector = StallDetector(settings.stall_timeout, TICK_SECONDS)
        self._batch_size = self._num_ticks = 0
        self._is_abandoned = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run_loop, name="decode", daemon=True)
        self._thread.start()

    def is_finished(self) -> bool:
        """Raises the loop's exception, if any."""
        is_alive = self._thread.is_alive()
        if self._error:
            raise self._error
        return self._is_abandoned or not is_alive

    @property
    def watts(self) -> float | None:
        return self._power_sampler.watts if self._power_sampler else None

    def get_progress(self) -> Progress:
        if not self._samples:
            return self._loop.progress
        rates, steps = compute_rates(self._samples[0], self._samples[-1]), self._samples[-1].steps_in_flight
        return msgspec.structs.replace(self._loop.progress, rates=rates, steps_in_flight=steps)

    def tick(self) -> None:
        self._loop.part.sync()
        self._num_ticks += 1
        if self._num_ticks % INDEX_INTERVAL_TICKS == 0 and self._loop.part.path.exists():
            read_entries(self._loop.part.path)  # extends the index, so that readers parse little
        timeout = self._settings.stall_timeout
        if (stream := self._stream) is None:
            # Loading from a busy file server can take very long, so it may while unclaimed work remains.
            if self._num_ticks * TICK_SECONDS > timeout and self._loop.queue.is_fully_claimed():
                self._is_abandoned = not self._samples  # read after the queue: it has then claimed nothing
            return
        sample = self._write_sample(stream)
        if self._stall_detector.is_stalled(1 + sample.steps + sample.attempts):
            for frame in sys._current_frames().values():
                logger.error("thread stack:\n%s", "".join(traceback.format_stack(frame, limit=12)))
            raise D3genError(f"a worker is stalled: no step for {timeout:g} s (--stall-timeout)")

    def close(self) -> None:
        """Sequences in flight are dropped. Every finished attempt is verified and written."""
        self._loop.stop_event.set()
        self._thread.join(STEP_TIMEOUT)
        with closing(self._throughput_file):
            self._loop.close()

    def _run_loop(self) -> None:
        try:
            start_time = time.monotonic()
            with closing(self._load_engine()) as engine:
                stream, self._batch_size = engine.open(self._settings.to_decoding()), engine.batch_size
                seconds = time.monotonic() - start_time
                logger.info("loaded the model in %.1f s; batch size %d", seconds, engine.batch_size)
                with PowerSampler(engine.gpu_uuids, self._power_path) as self._power_sampler:
                    self._write_sample(stream)
                    self._stream = stream
                    try:
                        self._loop.run(stream)
                    finally:
                        self._stream = None
                    self._write_sample(stream, is_last=True)
        except BaseException as error:
            self._error = error

    def _write_sample(self, stream: RequestStream, is_last: bool = False) -> ThroughputSample:
        sample = ThroughputSample(
            time=round(time.time(), 3),
            tokens=stream.tokens_unmasked,
            steps=stream.denoising_steps,
            attempts=sum(counts.attempts for counts in self._loop.progress.passes),
            in_flight=0 if is_last else len(stream),
            steps_in_flight=0 if is_last else max(0, stream.denoising_steps - self._loop.finished_steps),
            batch_size=self._batch_size,
            last=is_last,
            saved_steps=[(*key, steps) for key, steps in self._loop.saved_steps.copy().items()],
        )
        self._samples.append(sample)
        self._throughput_file.append(sample)
        return sample
