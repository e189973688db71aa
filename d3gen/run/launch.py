"""The local launcher: validates the job, starts the workers, and restarts them after a crash.

The workers rendezvous in a file on this machine, whereas torchrun opens a port on every interface.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from d3gen.config import Settings
from d3gen.errors import D3genError, InputError, Stopped
from d3gen.run.coordinator import MAX_HEARTBEAT_TIMEOUT, ExitStatus, StallDetector, read_exit_status
from d3gen.run.job import Job, prepare_job
from d3gen.run.metrics.summary import Summary
from d3gen.run.operations.correct import find_outdated_records
from d3gen.run.storage.lock import check_run_or_empty, lock_run_directory, stop_on_full_disk
from d3gen.run.storage.resume import resolve_manifest
from d3gen.utils.formatting import print_message

KILL_TIMEOUT = 8  # one second more than the workers' own grace period
POLL_SECONDS = 0.1


def launch_job(settings: Settings) -> Summary:
    """Run the job to completion, from any thread. No worker outlives the call."""
    assert settings.out
    check_run_or_empty(settings.out)
    for restart_count in range(settings.max_restarts + 1):
        job = prepare_job(settings)  # on every restart, since the input files may have changed
        world_size = get_world_size(settings)
        with lock_run_directory(job.run_directory):  # rank 0 repeats this; here an error starts no worker
            resolve_manifest(job.run_directory, job.manifest)
            find_outdated_records(job)
        status = _run_workers(job, world_size)
        if status.summary:
            return status.summary
        for error_type in (InputError, Stopped):
            if status.code == error_type.exit_status:
                raise error_type(status.message)
        if restart_count < settings.max_restarts:
            print_message(f"{status.message}; restart {restart_count + 1} of {settings.max_restarts}")
    raise D3genError(f"{status.message}; gave up after {restart_count} restarts. The same command resumes")


def get_world_size(settings: Settings) -> int:
    from d3gen.utils.devices import get_gpu_count

    if settings.device not in (None, "auto", "cuda") or not (gpu_count := get_gpu_count()):
        return settings.workers or 1
    world_size = settings.workers or max(1, gpu_count // settings.tensor_parallel)
    if settings.engine == "sglang" and world_size * settings.tensor_parallel > gpu_count:
        raise InputError(
            f"{world_size} workers with tensor_parallel {settings.tensor_parallel} need "
            f"{world_size * settings.tensor_parallel} GPUs, and {gpu_count} are visible"
        )
    return world_size


def _run_workers(job: Job, world_size: int) -> ExitStatus:
    from torch.distributed import FileStore

    timeout = min(MAX_HEARTBEAT_TIMEOUT, job.settings.stall_timeout)
    # Workers monitor each other's heartbeats, which append to the store. If it stops growing, all are frozen.
    detector = StallDetector(timeout + 2, POLL_SECONDS)
    with stop_on_full_disk(), tempfile.NamedTemporaryFile(prefix="d3gen-") as store_file:
        with _start_workers(job, world_size, Path(store_file.name)) as processes:
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(POLL_SECONDS)
                if detector.is_stalled(os.fstat(store_file.fileno()).st_size):
                    return ExitStatus(1, 0, f"the workers are unresponsive: no heartbeat for {timeout:.0f} s")
        posted = read_exit_status(FileStore(store_file.name))
    # `codes` precede the launcher's own SIGTERM, so they identify the cause.
    code, rank = min(((code, rank) for rank, code in enumerate(codes) if code), default=(0, 0))
    if posted and posted.code in (0, code):
        return posted
    if -code in (signal.SIGTERM, signal.SIGUSR1):  # before the worker installed its handlers
        return ExitStatus(Stopped.exit_status, rank, "the run stopped before it was complete")
    cause = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"failed with status {code}"
    return ExitStatus(1, rank, f"worker {rank} {cause}")


@contextmanager
def _start_workers(job: Job, world_size: int, store_path: Path) -> Iterator[list[subprocess.Popen[bytes]]]:
    import torch

    # With -P, workers import what this process does, and nothing else from the working directory.
    command = [sys.executable, "-P", "-m", "d3gen.run.worker.process", str(store_path), str(os.getpid())]
    environment = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // world_size)), **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    processes = []
    try:
        with tempfile.TemporaryFile() as job_file:  # unnamed, so that a kill leaves no copy of the problems
            pickle.dump(job, job_file)
            job_file.flush()
            for rank in range(world_size):
                arguments = [*command, str(rank), str(world_size)]
                processes.append(
                    subprocess.Popen(arguments, stdin=job_file, env=environment, start_new_session=True)
                )
        yield processes
    finally:
        deadline = time.monotonic() + KILL_TIMEOUT
        for process in processes:
            process.terminate()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # including an engine's or a verifier's subprocesses
            process.wait()
