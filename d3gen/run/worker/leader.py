"""Rank 0 locks the run directory, starts the launch and reports its progress. The other ranks join it."""

import logging
import socket
import time
from contextlib import ExitStack, suppress

import msgspec
import numpy as np

from d3gen.errors import InputError, Stopped
from d3gen.power.samples import read_latest_watts
from d3gen.run.coordinator import Coordinator
from d3gen.run.job import Job
from d3gen.run.metrics.display import ProgressDisplay, format_corrupt_records, format_progress
from d3gen.run.metrics.progress import Progress
from d3gen.run.operations.correct import correct_records
from d3gen.run.reading import Run
from d3gen.run.storage.index import ENTRY_DTYPE
from d3gen.run.storage.layout import POWER_DIRECTORY, SUMMARY_FILE
from d3gen.run.storage.lock import lock_run_directory
from d3gen.run.storage.manifest import AttemptConfig, Manifest, read_manifest, record_launch
from d3gen.run.storage.outcomes import OutcomeTable
from d3gen.run.storage.resume import check_same_job, resolve_manifest
from d3gen.run.work_queue import TargetQueue, WorkQueue
from d3gen.utils.formatting import print_message

logger = logging.getLogger(__name__)

VISIBILITY_TIMEOUT = 70.0  # NFS may take a minute to show another node's new file


class Leader:
    def __init__(self, job: Job, coordinator: Coordinator, lock_stack: ExitStack) -> None:
        """Locks the run directory until `lock_stack` closes, and broadcasts the state of the run."""
        self._job, self._coordinator, directory = job, coordinator, job.run_directory
        message = f"another job took over {directory}, or its lock was removed; the same command resumes"
        lock = lock_run_directory(directory, lambda: coordinator.terminate(Stopped.exit_status, message))
        lock_stack.enter_context(lock)
        manifest, self._num_corrected = correct_records(job, resolve_manifest(directory, job.manifest))
        self.run = Run(directory, manifest)
        self.run.manifest = record_launch(directory, self.run.manifest, "generate", coordinator.world_size)
        self.initial_progress = Progress.from_run(self.run, job.settings.shard)
        if self.initial_progress.pending:
            (directory / SUMMARY_FILE).unlink(missing_ok=True)  # it may call a run complete that has grown
        coordinator.broadcast("outcomes", self.run.outcomes.codes.tobytes())
        if job.settings.target_kept:
            coordinator.broadcast("kept_entries", self.run.kept_entries.tobytes())
        coordinator.broadcast("manifests", msgspec.json.encode([job.manifest, self.run.manifest]))

    def print_warnings(self) -> None:
        messages, progress = self._job.warnings + format_corrupt_records(self.run), self.initial_progress
        if self.run.config.samples > 1 and self.run.config.sample_temperature is None:
            messages.append(
                "this run was started by d3gen 0.1.0 and continues as it was: all samples use --temperatures "
                "and identical trajectories are kept. For distinct samples, start a run with another --out"
            )
        if self._num_corrected:
            messages.append(
                f"the input or verifier changed: updated {self._num_corrected:,} records without decoding"
            )
        if progress.tried:
            messages.append(f"resuming: {progress.done:,} of {progress.done + progress.pending:,} done")
        for message in messages:
            logger.info("%s", message)
            print_message(message)

    def report_progress(self, display: ProgressDisplay) -> None:
        """Sum the workers' progress, display it, and post it for their logs."""
        coordinator, total = self._coordinator, self.initial_progress
        for rank in range(coordinator.world_size):
            if posted := coordinator.get_value(f"progress/{rank}"):
                total += msgspec.json.decode(posted, type=Progress)
        watts = read_latest_watts(self.run.directory / POWER_DIRECTORY, since=time.time() - 5)
        display.update(total, watts)
        coordinator.store.set("progress", format_progress(total, watts))


def join_launch(job: Job, coordinator: Coordinator) -> tuple[Manifest, OutcomeTable]:
    """Receive the state of the run, and check that this rank has the leader's job and directory."""
    requested, manifest = msgspec.json.decode(
        coordinator.receive("manifests"), type=tuple[Manifest, Manifest]
    )
    check_same_job(requested, job.manifest, ("worker 0", f"worker {coordinator.rank}"))
    if requested.attempt_config.shard != job.settings.shard:
        raise InputError(f"workers 0 and {coordinator.rank} differ in shard; each shard is a separate job")

    def is_launch_visible() -> bool:
        with suppress(InputError, OSError):
            return manifest.launches[-1] in read_manifest(job.run_directory).launches
        return False

    deadline = time.monotonic() + min(VISIBILITY_TIMEOUT, job.settings.stall_timeout)
    coordinator.wait_until(lambda: is_launch_visible() or time.monotonic() > deadline)
    if not is_launch_visible():
        raise InputError(
            f"{job.run_directory} on {socket.gethostname()} is not the directory that worker 0 writes to; "
            "without a shared disk, give each node its own job with --shard I/N"
        )
    outcomes = OutcomeTable(manifest)
    outcomes.codes[:] = np.frombuffer(coordinator.receive("outcomes"), np.uint8).reshape(outcomes.codes.shape)
    return manifest, outcomes


def create_queue(
    job: Job, coordinator: Coordinator, config: AttemptConfig, outcomes: OutcomeTable
) -> WorkQueue:
    tasks = outcomes.get_pending(job.settings.shard)
    if not config.target_kept:
        return WorkQueue(coordinator.store, tasks, coordinator.world_size)
    kept = np.frombuffer(coordinator.receive("kept_entries"), ENTRY_DTYPE)
    return TargetQueue(coordinator.store, tasks, coordinator.world_size, config, kept)
