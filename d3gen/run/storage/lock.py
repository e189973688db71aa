"""Exclusive write access to a run directory."""

import errno
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import psutil

from d3gen.errors import InputError, Stopped
from d3gen.run.storage.layout import INPUT_DIRECTORY, LOCK_FILE, MANIFEST_FILE, RUN_ENTRIES
from d3gen.run.storage.manifest import read_manifest
from d3gen.run.storage.output_paths import check_output_path
from d3gen.utils.formatting import print_message

LEASE_SECONDS = 20.0  # a lock that is not renewed for this long is taken over
RENEWAL_SECONDS = 1.0
# What a killed lock holder may leave. Reports and exports take no lock, so their temporary files stay.
_TEMPORARY_FILES = [*(f".{name}.*.draft" for name in RUN_ENTRIES), "*/.[0-9]*.draft"]
_IGNORED_PREFIXES = (LOCK_FILE, INPUT_DIRECTORY, f".{MANIFEST_FILE}.", "lost+found", ".gitkeep", ".DS_Store")


def check_run_or_empty(directory: Path) -> None:
    check_output_path(directory)
    if (directory / MANIFEST_FILE).exists():
        read_manifest(directory)
    elif directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file; give a new or empty directory for the run")
    elif directory.exists():
        names = sorted(path.name for path in directory.iterdir())
        names = [name for name in names if not name.startswith(_IGNORED_PREFIXES)]
        if names and MANIFEST_FILE not in names:  # if a job has just started here, the lock rejects this one
            raise InputError(f"{directory} is not a run and not empty (it has {names[0]}); give another")


@contextmanager
def stop_on_full_disk() -> Iterator[None]:
    """A full disk raises `Stopped`, since a restart would fail in the same way."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise Stopped(
            f"cannot write {error.filename or 'to the run directory'}: {error.strerror}. "
            "Finished attempts are stored; free disk space, and the same command resumes the run"
        ) from None


@contextmanager
def lock_run_directory(directory: Path, on_loss: Callable[[], object] = lambda: None) -> Iterator[None]:
    """The lock is a lease on an exclusively created file, since flock can be local to a node."""
    check_run_or_empty(directory)

    def handle_compromise(_: filelock.LeaseCompromise) -> None:
        on_loss()

    lease = filelock.SoftFileLease(
        directory / LOCK_FILE,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=RENEWAL_SECONDS,
        on_compromise=handle_compromise,
    )
    try:
        with stop_on_full_disk():
            directory.mkdir(parents=True, exist_ok=True)
            _acquire_lease(lease, directory)
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror or error}") from None
    try:
        with stop_on_full_disk():
            for pattern in _TEMPORARY_FILES:
                for path in directory.glob(pattern):
                    path.unlink(missing_ok=True)
            yield
    finally:
        lease.release()


def is_locked(directory: Path) -> bool:
    """A job that was killed on another node counts as running until its lease expires."""
    try:
        if time.time() - (directory / LOCK_FILE).stat().st_mtime > 1.5 * LEASE_SECONDS:
            return False
    except (FileNotFoundError, NotADirectoryError):
        return False
    owner = filelock.SoftFileLease(directory / LOCK_FILE).owner
    return owner is None or owner.hostname != socket.gethostname() or psutil.pid_exists(owner.pid)


def _acquire_lease(lease: filelock.SoftFileLease, directory: Path) -> None:
    """A holder is alive if the lock's mtime changes. Clocks are not compared: they differ between nodes."""
    mtimes: set[int] = set()
    start_time, is_reported = time.monotonic(), False
    while len(mtimes) < 3 and (elapsed := time.monotonic() - start_time) < LEASE_SECONDS + 8:
        with suppress(filelock.Timeout):
            lease.acquire(timeout=RENEWAL_SECONDS / 4)
            return
        with suppress(FileNotFoundError):
            mtimes.add((directory / LOCK_FILE).stat().st_mtime_ns)
        if elapsed > 3 * RENEWAL_SECONDS and len(mtimes) == 1 and not is_reported:
            is_reported = True
            print_message(f"waiting up to {LEASE_SECONDS:.0f} s for an earlier job's lock to expire")
    raise InputError(f"another job is running in {directory}; d3gen status shows its progress")
