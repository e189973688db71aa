"""Shutdown on a signal, in bounded time, and when the parent process dies."""

import ctypes
import os
import signal
import sys
from types import FrameType

_PR_SET_PDEATHSIG = 1


def is_under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def set_parent_death_signal(parent_pid: int | None = None) -> None:
    """Linux sends SIGKILL when the thread that started this process ends."""
    parent_pid = parent_pid or os.getppid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:  # the parent died before the call
        os._exit(1)


class Interrupted(BaseException):
    """Raised in the main thread. Like KeyboardInterrupt, it is not caught by `except Exception`."""


class SignalHandler:
    """The first signal raises `Interrupted`. SIGALRM ends the process `grace_seconds` later."""

    def __init__(self, grace_seconds: int) -> None:
        self._grace_seconds = grace_seconds
        self._is_shutting_down = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._handle_signal)

    def begin_shutdown(self) -> None:
        """Ignore further signals, so that cleanup is not interrupted."""
        if not self._is_shutting_down:
            self._is_shutting_down = True
            signal.alarm(self._grace_seconds)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._is_shutting_down:
            self.begin_shutdown()
            raise Interrupted(f"stopped by {signal.Signals(number).name}; the same command resumes the run")
