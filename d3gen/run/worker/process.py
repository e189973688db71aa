"""The life cycle of a worker process, under torchrun or under `run.launch`."""

import logging
import mmap
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import msgspec
import torch.distributed

from d3gen.config import Settings
from d3gen.engine import create_engine
from d3gen.errors import D3genError, InputError, Stopped
from d3gen.run.coordinator import Coordinator, ExitStatus, LaunchTerminated, create_launch_store
from d3gen.run.job import Job, prepare_job
from d3gen.run.metrics.display import LOG_INTERVAL_SECONDS, ProgressDisplay, format_throughput
from d3gen.run.metrics.progress import Progress
from d3gen.run.metrics.summary import Summary
from d3gen.run.operations.merge import write_results
from d3gen.run.reading import Run
from d3gen.run.signals import Interrupted, SignalHandler, set_parent_death_signal
from d3gen.run.storage.layout import LOG_DIRECTORY, PARTS_DIRECTORY
from d3gen.run.storage.lock import stop_on_full_disk
from d3gen.run.storage.manifest import Manifest
from d3gen.run.storage.outcomes import OutcomeTable
from d3gen.run.storage.parts import JsonlWriter
from d3gen.run.worker.leader import Leader, create_queue, join_launch
from d3gen.run.worker.loop import WorkerLoop
from d3gen.run.worker.monitor import TICK_SECONDS, WorkerMonitor
from d3gen.utils.formatting import escape_controls

logger = logging.getLogger("d3gen")

GRACE_SECONDS = 7  # from an exit status to the end of the process


class WorkerContext(NamedTuple):
    coordinator: Coordinator
    local_rank: int
    local_world_size: int
    cleanup_stack: ExitStack  # closed when the launch ends
    lock_stack: ExitStack  # closed after that, once every worker has exited


def run_worker(job: Job, context: WorkerContext) -> Summary:
    """Rank 0 returns the summary. The other ranks raise `LaunchTerminated` when it has been posted."""
    coordinator = context.coordinator
    if coordinator.rank:
        _decode_pending(job, context, *join_launch(job, coordinator))
        coordinator.wait_until(lambda: False)
    leader = Leader(job, coordinator, context.lock_stack)
    _decode_pending(job, context, leader.run.manifest, leader.run.outcomes, leader)
    # The merge reads the parts again, and does not rely on what the workers reported.
    run = Run(job.run_directory) if leader.initial_progress.pending else leader.run
    summary = write_results(run)
    if missing_count := Progress.from_run(run, job.settings.shard).pending:
        raise D3genError(
            f"{missing_count:,} problems were decoded but are not in the parts of {run.directory}"
        )
    _check_verifier_gave_verdicts(run, summary)
    logger.info("merged %d trajectories", summary.kept)
    return summary


def _check_verifier_gave_verdicts(run: Run, summary: Summary) -> None:
    """For a run too small for the verifier's own limit on consecutive failures."""
    verifier, has_verdicts = run.manifest.verifier, {"correct", "wrong"} & summary.reasons.keys()
    errors = (record.error for record in run.attempts() if record.error)
    if verifier and not has_verdicts and (error := next(errors, None)):
        raise InputError(f"the verifier {verifier} failed on every response, first with: {error}")


def _decode_pending(
    job: Job, context: WorkerContext, manifest: Manifest, outcomes: OutcomeTable, leader: Leader | None = None
) -> None:
    coordinator, settings = context.coordinator, job.settings
    _open_log(job, coordinator, manifest.launches[-1].number)
    if leader:
        leader.print_warnings()
    queue = create_queue(job, coordinator, manifest.attempt_config, outcomes)
    if queue.is_exhausted:
        return
    part = JsonlWriter(
        job.run_directory / PARTS_DIRECTORY / manifest.launches[-1].get_file_name(coordinator.rank)
    )
    verifier = context.cleanup_stack.enter_context(closing(settings.create_verifier(job.manifest.verifier)))
    loop = WorkerLoop(job, manifest.attempt_config, outcomes, queue, verifier, part)
    load_engine = partial(
        create_engine,
        *(settings.engine, job.model_directory, settings.to_decoding()),
        **settings.model_dump(
            include={
                "device",
                "dtype",
                "batch_size",
                "kernels",
                "tensor_parallel",
                "quantization",
                "deterministic",
            },
            exclude_defaults=True,
        ),
        local_rank=context.local_rank,
        local_world_size=context.local_world_size,
    )
    monitor = context.cleanup_stack.enter_context(closing(WorkerMonitor(loop, load_engine, settings)))
    display = context.cleanup_stack.enter_context(closing(ProgressDisplay())) if leader else None
    tick_time = log_time = time.monotonic()

    def report_progress(is_final: bool = False) -> None:
        nonlocal log_time
        progress = monitor.get_progress()
        coordinator.store.set(f"progress/{coordinator.rank}", msgspec.json.encode(progress).decode())
        if leader and display:
            leader.report_progress(display)
        if is_final or time.monotonic() - log_time >= LOG_INTERVAL_SECONDS:
            log_time = time.monotonic()
            logger.info(
                "this worker: done %d | %s", progress.done, format_throughput(progress, monitor.watts)
            )
            if line := coordinator.get_value("progress"):
                logger.info("whole run: %s", line.decode())

    def tick_and_check(condition: Callable[[], bool]) -> bool:
        nonlocal tick_time
        if time.monotonic() - tick_time >= TICK_SECONDS:
            tick_time = time.monotonic()
            monitor.tick()
            report_progress()
        return condition()

    coordinator.wait_until(partial(tick_and_check, monitor.is_finished))
    monitor.close()
    report_progress(is_final=True)
    coordinator.store.set(f"finished/{coordinator.rank}", "")
    if display:
        keys = [f"finished/{rank}" for rank in range(coordinator.world_size)]
        coordinator.wait_until(partial(tick_and_check, lambda: coordinator.store.check(keys)))
        report_progress(is_final=True)
        display.close()


def _open_log(job: Job, coordinator: Coordinator, launch_number: int) -> None:
    """Call only once the run directory is locked. Libraries' warnings go here too, not to the terminal."""
    directory, rank = job.settings.log_dir or job.run_directory / LOG_DIRECTORY, coordinator.rank
    try:
        with stop_on_full_disk():
            directory.mkdir(parents=True, exist_ok=True)
            handler = logging.FileHandler(directory / f"worker_{rank}.log", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write logs to {directory}: {error.strerror}") from None
    logging.raiseExceptions = False  # a full disk is reported once, by the part's writer
    log_format = f"%(asctime)s rank {rank} %(levelname)s %(message)s"
    logging.basicConfig(handlers=[handler], format=log_format, datefmt="%Y-%m-%d %H:%M:%S", force=True)
    logger.setLevel(logging.INFO)
    logging.captureWarnings(True)
    process = f"worker {rank} of {coordinator.world_size}, pid {os.getpid()} on {socket.gethostname()}"
    logger.info("launch %d of %s: %s", launch_number, job.run_directory, process)


def _run_until_exit(
    coordinator: Coordinator, local_rank: int, local_world_size: int, get_job: Callable[[], Job]
) -> ExitStatus:
    """Post the exit status before cleanup, so that the other workers stop while this one flushes its part."""
    signals = SignalHandler(GRACE_SECONDS)
    with ExitStack() as lock_stack, ExitStack() as cleanup_stack:
        cleanup_stack.callback(coordinator.wait_for_shutdown, timeout=2)
        context = WorkerContext(coordinator, local_rank, local_world_size, cleanup_stack, lock_stack)
        try:
            try:
                with stop_on_full_disk():
                    summary = run_worker(get_job(), context)
            finally:
                signals.begin_shutdown()
            status = coordinator.terminate(0, summary=summary)
        except LaunchTerminated:
            status = coordinator.terminate(1)
        except Interrupted as interrupt:
            status = coordinator.terminate(Stopped.exit_status, str(interrupt))
        except D3genError as error:
            status = coordinator.terminate(error.exit_status, str(error))
        except Exception as error:
            logger.exception("worker %d failed", coordinator.rank)
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
            status = coordinator.terminate(1, f"worker {coordinator.rank} failed (see its log): {cause}")
        try:
            cleanup_stack.close()
        except OSError as error:
            logger.error("could not close the part: %s", error)
        logger.info("exit status %d %s", status.code, escape_controls(status.message))
    # Only the worker that posted the status reports it.
    return status if status.rank == coordinator.rank else ExitStatus(status.code, status.rank)


def run_under_torchrun(settings: Settings) -> ExitStatus:
    """Each rank prepares the job itself, so that nothing large passes through the store."""
    store, rank, world_size = next(torch.distributed.rendezvous("env://", timeout=timedelta(minutes=5)))
    coordinator = Coordinator(
        create_launch_store(store, rank, world_size), rank, world_size, settings.stall_timeout
    )
    local_rank, local_world_size = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return _run_until_exit(coordinator, local_rank, local_world_size, partial(prepare_job, settings))


def main() -> None:
    """The entry point of `run.launch`, which passes the pickled job as standard input."""
    store_path, (launcher_pid, rank, world_size) = sys.argv[1], map(int, sys.argv[2:])
    set_parent_death_signal(launcher_pid)
    with mmap.mmap(0, 0, access=mmap.ACCESS_READ) as content:  # all workers share one file offset
        job: Job = pickle.loads(content)
    coordinator = Coordinator(
        torch.distributed.FileStore(store_path), rank, world_size, job.settings.stall_timeout
    )
    os._exit(_run_until_exit(coordinator, rank, world_size, lambda: job).code)  # a thread may be stalled


if __name__ == "__main__":
    main()
