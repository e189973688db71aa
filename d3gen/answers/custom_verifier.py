"""A user's `verify(response, row) -> bool`, run in a pool of processes with a timeout."""

import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib.machinery import PathFinder
from multiprocessing import Pipe
from pathlib import Path
from queue import LifoQueue
from typing import Any

from d3gen.answers.extraction import detect_answer_format, extract_answer
from d3gen.answers.verifier import VerificationInput
from d3gen.errors import InputError
from d3gen.records import Reason, Verdict, VerifierIdentity

LOAD_TIMEOUT_SECONDS = 300  # for the function's imports, which may be large or on a slow file server
MAX_INITIAL_FAILURES = 32  # calls without a verdict, before the first verdict
MAX_CONSECUTIVE_FAILURES = 256  # after it, as when a sandbox goes down during a run


class _PoolProcess:
    def __init__(self, source: str | bytes) -> None:
        self._connection, child_end = Pipe()
        with child_end:
            script = Path(__file__).with_name("verifier_process.py")
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", script, str(child_end.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,  # what the function prints must not mix with --json
                pass_fds=[child_end.fileno()],
                start_new_session=True,
            )
        self._source = source

    def load_function(self) -> VerifierIdentity:
        try:
            reply = self.send_request((sys.path, self._source), LOAD_TIMEOUT_SECONDS)
        except (TimeoutError, ChildProcessError) as error:
            reply = str(error)
        if isinstance(reply, str):
            name = self._source if isinstance(self._source, str) else "function"
            raise InputError(f"cannot load the verifier {name}: {reply}")
        return VerifierIdentity(*reply)

    def send_request(self, request: object, timeout: float) -> Any:
        try:
            self._connection.send(request)
            if self._connection.poll(timeout):
                return self._connection.recv()
        except (EOFError, OSError):
            code = self.close()
            is_signal = code - 128 in signal.valid_signals()
            cause = (
                f"was killed ({signal.strsignal(code - 128)})" if is_signal else f"exited with status {code}"
            )
            raise ChildProcessError(f"its process {cause}") from None
        self.close()
        raise TimeoutError(f"no result within {timeout:g} s")

    def terminate(self) -> int:
        """Safe while another thread waits in `send_request`. Returns the exit status."""
        assert self._process.stdin
        self._process.stdin.close()
        return self._process.wait()

    def close(self) -> int:
        self._connection.close()
        return self.terminate()


class CustomVerifier:
    """`source` is FILE.py:FUNCTION, package.module:function, or the result of `serialize_function`.

    The function is never imported into this process. Processes start on demand, up to `num_threads`, and
    must load the function that `identity` describes. Without one, the first starts at once and provides it.
    """

    def __init__(
        self, source: str | bytes, timeout: float, num_threads: int, identity: VerifierIdentity | None = None
    ) -> None:
        self._source, self._timeout, self.num_threads = source, timeout, num_threads
        self._lock = threading.Lock()
        self._processes: set[_PoolProcess] = set()
        self._num_failures, self._max_failures = 0, MAX_INITIAL_FAILURES
        self._stop_message: str | None = None
        self._idle: LifoQueue[_PoolProcess | None] = LifoQueue()  # None: a process that is not started
        for _ in range(num_threads - 1):
            self._idle.put(None)
        self.identity = identity
        self._idle.put(None if identity else self._start_process())

    def verify(self, response: str, task: VerificationInput) -> Verdict:
        """Raises InputError once the function has failed on too many consecutive responses."""
        process = self._idle.get()
        reason: Reason = "error"
        try:
            self._check_running()
            process = process or self._start_process()
            reply = process.send_request((response, task.row), self._timeout)
        except (TimeoutError, ChildProcessError) as error:
            reason, reply = "timeout" if isinstance(error, TimeoutError) else "error", str(error)
            with self._lock:
                self._processes.discard(process)
            process = None
        finally:
            self._idle.put(process)
        answer = extract_answer(response, detect_answer_format(task.question))
        if isinstance(reply, bool):
            with self._lock:
                self._num_failures, self._max_failures = 0, MAX_CONSECUTIVE_FAILURES
            return Verdict("correct" if reply else "wrong", answer)
        self._count_failure(reply)
        return Verdict(reason, answer, reply)

    def close(self) -> None:
        with self._lock:
            self._stop_message = self._stop_message or "the verifier is closed"
            processes, self._processes = self._processes, set()
        for process in processes:
            process.terminate()

    def _start_process(self) -> _PoolProcess:
        with self._lock:
            self._check_running()
            self._processes.add(process := _PoolProcess(self._source))
        try:
            identity = process.load_function()
            if self.identity not in (None, identity):
                raise InputError(f"the verifier {identity.name} was modified while it was in use")
        except BaseException:
            process.close()
            raise
        self.identity = identity
        return process

    def _count_failure(self, message: str) -> None:
        with self._lock:
            self._num_failures += 1
            if self._num_failures >= self._max_failures and not self._stop_message:
                self._stop_message = (
                    f"the verifier {self.identity} failed on {self._num_failures} consecutive responses, "
                    f"most recently with: {message}. Fix it, and run the command again"
                )
        self._check_running()

    def _check_running(self) -> None:
        if self._stop_message:
            raise InputError(self._stop_message)


def serialize_function(function: Callable[..., Any]) -> bytes:
    """For another process, which cannot import a lambda, a closure or a notebook's function by name."""
    import cloudpickle

    definition = function.func if isinstance(function, partial) else function
    module = sys.modules.get(getattr(definition, "__module__", None) or "")
    is_importable = module is None or PathFinder.find_spec(module.__name__.partition(".")[0])
    if not is_importable:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(function)
    except Exception as error:  # an object's __reduce__ can raise anything
        raise InputError(f"the verifier cannot be sent to its process pool: {error}") from error
    finally:
        if not is_importable:
            cloudpickle.unregister_pickle_by_value(module)
