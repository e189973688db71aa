"""The process that runs math-verify. It is run as a script, and imports nothing of d3gen.

It loads sympy once, and forks for each request. The kernel ends a fork that passes its limit of CPU time,
even in the middle of a long multiplication, and that costs the other requests nothing.
Standard input is a socket that brings one connection per request. It closes when the parent ends, however
that happens, and then this process and its forks end too.
"""

import json
import logging
import os
import resource
import signal
import socket
import time
from typing import Any

MAX_MEMORY_BYTES = 768 << 20
DIGITS = 300


def convert_to_sympy(tree: list[Any], names: dict[str, Any]) -> Any:
    import sympy

    operation, *operands = tree
    if operation == "integer":
        return sympy.Integer(operands[0])
    if operation == "symbol":  # numbered, since math-verify would take R for r
        constants = {"pi": sympy.pi, "e": sympy.E, "i": sympy.I}
        return constants.get(operands[0]) or names.setdefault(
            operands[0], sympy.Symbol(f"x{len(names)}", real=True)
        )
    if operation == "opaque":
        return names.setdefault(repr(tree), sympy.Symbol(f"x{len(names)}", real=True))
    functions = {
        "add": sympy.Add,
        "multiply": sympy.Mul,
        "divide": lambda a, b: a / b,
        "power": sympy.Pow,
        "root": lambda a, n: -sympy.root(-a, n) if a.is_negative and n.is_odd else sympy.root(a, n),
        "abs": sympy.Abs,
    }
    function = functions.get(operation) or getattr(sympy, operation.replace("arc", "a"))
    return function(*(convert_to_sympy(operand, names) for operand in operands))


def differ_numerically(answer: Any, expected: Any) -> bool:
    """math-verify treats numbers within 1e-15 as equal, so compare DIGITS digits at a test point first."""
    import sympy

    variables = sorted(answer.free_symbols | expected.free_symbols, key=str)
    point = {variable: sympy.Rational(17 + 6 * index, 13) for index, variable in enumerate(variables)}
    first, second = (side.evalf(DIGITS + 50, subs=point) for side in (answer, expected))
    if not (first.is_finite and second.is_finite):
        return True
    return (
        bool(abs(first - second) * 10**DIGITS > abs(first) + abs(second))
        or (answer - expected).is_zero is False
    )


def are_equal(answer_tree: list[Any], expected_tree: list[Any]) -> bool:
    from math_verify import verify

    names: dict[str, Any] = {}
    answer, expected = convert_to_sympy(answer_tree, names), convert_to_sympy(expected_tree, names)
    return not differ_numerically(answer, expected) and verify(
        expected, answer, timeout_seconds=None, raise_on_error=True
    )


def handle_request(connection: socket.socket) -> None:
    connection.sendall(b"started\n")
    with connection.makefile("rb") as requests:
        answer, expected, seconds = json.loads(requests.readline())
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        is_equal = are_equal(answer, expected)
    except (MemoryError, OverflowError, RecursionError):  # a limit, which the parent reports as a timeout
        raise
    except Exception:  # sympy rejects the expression, so its equality is not established
        is_equal = False
    connection.sendall(json.dumps([is_equal, time.process_time()]).encode() + b"\n")


def serve() -> None:
    # A cluster's scheduler signals every process of a job, and the parent still needs its verdicts then.
    # Ignoring SIGCHLD reaps the forks.
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD):
        signal.signal(ignored, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    logging.disable()  # math-verify warns that its own timeout, which cannot stop everything, is off
    x = ["symbol", "x"]
    # Trigger sympy's lazy imports before the first fork.
    are_equal(["sin", ["add", x, x]], ["multiply", ["integer", "2"], ["sin", x], ["cos", x]])
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    handle_request(connection)
                finally:  # a connection closed without a reply tells the parent that a limit was exceeded
                    os._exit(0)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    serve()
