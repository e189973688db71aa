"""One process of a custom verifier's pool. It is run as a script, and imports nothing of d3gen.

The script supervises a fork that runs the user's function. When standard input closes, which the parent's
death also causes, it kills the fork's process group: a hanging function and its subprocesses included.
"""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import json
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

MAX_ERROR_LENGTH = 400


def load_function(source: str | bytes) -> tuple[Any, str, bytes]:
    """The function, its name, and the content that identifies it."""
    if isinstance(source, bytes):
        function = pickle.loads(source)
        name = getattr(function, "__qualname__", type(function).__qualname__)
        return function, name, describe_value(function, set()).encode(errors="backslashreplace")
    location, _, attribute = source.rpartition(":")
    if location.endswith(".py"):
        path = Path(location).expanduser().absolute()
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, module)  # a file named like a library must not replace it
        # Not through the loader, whose bytecode cache misses an edit of the same size within a second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        location = path.name
    else:
        sys.path.append(str(Path.cwd()))
        module = importlib.import_module(location)
    function = functools.reduce(getattr, attribute.split("."), module)
    return function, f"{location}:{attribute}", Path(module.__file__ or "").read_bytes() + attribute.encode()


def check_signature(function: Callable[..., Any], name: str) -> None:
    if not callable(function):
        raise TypeError(f"{name} is not callable")
    try:
        with suppress(ValueError):  # a compiled function may have no signature
            inspect.signature(function).bind("response", {})
    except TypeError as error:
        raise TypeError(f"{name} must accept (response, row): {error}") from None


def describe_value(value: Any, visited: set[int]) -> str:
    """A callable's code and constants, without what differs between processes: addresses, files and lines."""
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    if isinstance(value, frozenset):
        return repr(sorted(describe_value(item, visited) for item in value))
    parts: list[Any] = []
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, tuple(value.keywords.items())]
    elif isinstance(value, MethodType):
        parts = [value.__func__]
    elif isinstance(value, FunctionType) and id(value) not in visited:
        visited.add(id(value))
        referenced = [value.__globals__.get(name) for name in value.__code__.co_names]
        referenced += [cell.cell_contents for cell in value.__closure__ or ()]
        local = [item for item in referenced if getattr(item, "__module__", None) in (None, value.__module__)]
        parts = [value.__code__, value.__defaults__, *local]
    elif callable(value) and isinstance(type(value).__call__, FunctionType):
        parts = [type(value).__call__]
    return f"{type(value).__name__}({','.join(describe_value(part, visited) for part in parts)})"


def format_exception(error: BaseException) -> str:
    message = f"{type(error).__name__}: {' '.join(str(error).split())}"[:MAX_ERROR_LENGTH]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    if frames and not frames[-1].filename.startswith("<frozen"):
        message += f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"
    return message.encode(errors="backslashreplace").decode()


def serve_requests(connection: Connection) -> None:
    """Each reply is a result, or an error message as a str."""
    os.setpgid(0, 0)
    sys.path[:], source = connection.recv()
    try:
        function, name, content = load_function(source)
        check_signature(function, name)
    except BaseException as error:
        connection.send(format_exception(error))
        return
    connection.send((name, hashlib.sha256(content).hexdigest()))
    with suppress(EOFError, ConnectionError):
        while True:
            response, row = connection.recv()
            try:
                result = function(response, json.loads(row))
                # Truthiness would accept "false", a tuple or a coroutine. NumPy's booleans and 0 or 1 pass.
                reply = bool(result) if result in (True, False) else f"returned {result!r:.80}, not a bool"
            except BaseException as error:
                reply = format_exception(error)
            connection.send(reply)


def main() -> None:
    # A cluster's scheduler signals every process of a job, and the parent still needs its verdicts then.
    # Unlike SIG_IGN, a handler is not inherited by the programs that the function executes.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signal_number, lambda *_: None)
    parent_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with Connection(int(sys.argv.pop())) as connection:
        os.set_inheritable(connection.fileno(), False)
        fork = multiprocessing.get_context("fork").Process(target=serve_requests, args=[connection])
        fork.start()
    wait([parent_pipe, fork.sentinel])
    with suppress(ProcessLookupError):
        os.killpg(fork.pid or 0, signal.SIGKILL)
    fork.kill()
    fork.join()
    exit_code = fork.exitcode or 0
    sys.exit(128 - exit_code if exit_code < 0 else exit_code)


if __name__ == "__main__":
    main()
