"""What the workers of a launch share through torch's store: broadcasts, heartbeats and an exit status.

The first exit status that any worker posts ends the launch for all. After a failure the launcher restarts
all workers, and the new launch derives the remaining work from the parts.
"""

import secrets
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from d3gen.errors import D3genError
from d3gen.run.metrics.summary import Summary

if TYPE_CHECKING:
    from torch.distributed import Store

POLL_SECONDS = 0.05
HEARTBEAT_SECONDS = 1.0
MAX_HEARTBEAT_TIMEOUT = 60.0
STARTUP_TIMEOUT = 900.0  # importing torch from a cold file server is slow
_CHUNK_BYTES = 1 << 20  # a TCPStore value holds at most 8 MB


class ExitStatus(msgspec.Struct, frozen=True):
    code: int
    rank: int  # the worker that posted it
    message: str = ""
    summary: Summary | None = None  # if `code` is 0


class LaunchTerminated(Exception):
    """A worker has posted an exit status."""


class StallDetector:
    """Detects a counter that stops changing. It counts polls, so suspending the whole job is no stall."""

    def __init__(self, timeout: float, poll_seconds: float) -> None:
        self._timeout, self._poll_seconds = timeout, poll_seconds
        self._counter, self._idle_seconds = 0, 0.0

    def is_stalled(self, counter: int) -> bool:
        """A counter of 0 means that its process is still starting."""
        self._idle_seconds = self._idle_seconds + self._poll_seconds if counter == self._counter else 0.0
        self._counter = counter
        return self._idle_seconds > (self._timeout if counter else STARTUP_TIMEOUT)


def read_exit_status(store: "Store") -> ExitStatus | None:
    return msgspec.json.decode(store.get("exit"), type=ExitStatus) if store.check(["exit"]) else None


def _post_exit_status(store: "Store", status: ExitStatus) -> ExitStatus:
    """Returns the status that was posted first."""
    first = store.compare_set("exit", "", msgspec.json.encode(status).decode())
    return msgspec.json.decode(first, type=ExitStatus)


def create_launch_store(store: "Store", rank: int, world_size: int) -> "Store":
    """A view of torchrun's store with a key prefix that no earlier launch has used.

    That store outlives a restart, and restart counts differ between nodes. So rank 0 sets the prefix, and
    sends it in reply to a random token that only the current process of each rank knows.
    """
    from torch.distributed import PrefixStore

    store, token = PrefixStore("d3gen", store), secrets.token_hex(8)
    deadline = time.monotonic() + STARTUP_TIMEOUT
    if store.check(["current"]):  # other nodes may still be in the launch that this rank has left
        previous = PrefixStore(store.get("current").decode(), store)
        _post_exit_status(previous, ExitStatus(1, 0, f"worker {rank} was restarted"))
    if rank:
        store.set(f"handshake/{rank}", token)
    while time.monotonic() < deadline:
        if rank and store.check([f"reply/{token}"]):
            launch_store = PrefixStore(store.get(f"reply/{token}").decode(), store)
            launch_store.set(f"joined/{rank}", "")
            return launch_store
        if not rank:
            launch_store = PrefixStore(token, store)
            absent = [peer for peer in range(1, world_size) if not launch_store.check([f"joined/{peer}"])]
            if not absent:
                store.set("current", token)
                return launch_store
            for peer in absent:
                if store.check([f"handshake/{peer}"]):
                    store.set(f"reply/{store.get(f'handshake/{peer}').decode()}", token)
        time.sleep(POLL_SECONDS)
    raise D3genError(f"worker {rank} timed out after {STARTUP_TIMEOUT:.0f} s waiting for the others to start")


class Coordinator:
    """No call blocks in the store, since all threads share one connection."""

    def __init__(self, store: "Store", rank: int, world_size: int, stall_timeout: float) -> None:
        self.store, self.rank, self.world_size = store, rank, world_size
        self.exit_status: ExitStatus | None = None
        self._shutdown = threading.Event()
        timeout = min(MAX_HEARTBEAT_TIMEOUT, stall_timeout)
        threading.Thread(target=self._run_heartbeat, args=[timeout], name="heartbeat", daemon=True).start()

    def broadcast(self, key: str, content: bytes) -> None:
        compressed = zlib.compress(content, 1)
        offsets = range(0, len(compressed), _CHUNK_BYTES)
        for index, offset in enumerate(offsets):
            self.store.set(f"{key}/{index}", compressed[offset : offset + _CHUNK_BYTES])  # type: ignore[arg-type]
        self.store.set(key, str(len(offsets)))

    def receive(self, key: str) -> bytes:
        self.wait_until(lambda: self.store.check([key]))
        chunks = (self.store.get(f"{key}/{index}") for index in range(int(self.store.get(key))))
        return zlib.decompress(b"".join(chunks))

    def get_value(self, key: str) -> bytes | None:
        return self.store.get(key) if self.store.check([key]) else None

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if posted := read_exit_status(self.store) if self.exit_status is None else self.exit_status:
                self.exit_status = posted
                raise LaunchTerminated
            time.sleep(POLL_SECONDS)

    def terminate(self, code: int, message: str = "", summary: Summary | None = None) -> ExitStatus:
        """Post an exit status, unless one is posted. If the store is unreachable, it stays local."""
        if self.exit_status is None:
            status = ExitStatus(code, self.rank, message, summary)
            with suppress(RuntimeError):
                status = _post_exit_status(self.store, status)
            self.exit_status = status
        return self.exit_status

    def wait_for_shutdown(self, timeout: float) -> None:
        """Rank 0 owns the store and the run lock, so it waits up to `timeout` for all other ranks to exit."""
        deadline = time.monotonic() + timeout
        with suppress(RuntimeError):
            self.store.add("exited", 1)
            while (
                not self.rank
                and self.store.add("exited", 0) < self.world_size
                and time.monotonic() < deadline
            ):
                time.sleep(POLL_SECONDS)
        self._shutdown.set()

    def _run_heartbeat(self, timeout: float) -> None:
        """Rank 0 monitors all other ranks, and they monitor rank 0."""
        peers = [0] if self.rank else range(1, self.world_size)
        detectors = {peer: StallDetector(timeout, HEARTBEAT_SECONDS) for peer in peers}
        try:
            while not self._shutdown.is_set():
                self.store.add(f"heartbeat/{self.rank}", 1)
                for peer, detector in detectors.items():
                    if detector.is_stalled(int(self.get_value(f"heartbeat/{peer}") or 0)):
                        self.terminate(1, f"worker {peer} is unresponsive: no heartbeat for {timeout:.0f} s")
                self._shutdown.wait(HEARTBEAT_SECONDS)
        except (RuntimeError, OSError) as error:
            self.terminate(1, f"worker {self.rank} cannot reach the store: {str(error).splitlines()[0]}")
