"""The client of the process that runs math-verify (symbolic_server.py), which starts on first use."""

import atexit
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from d3gen.answers.expression_parser import Expression
from d3gen.errors import D3genError


class _Server:
    def __init__(self) -> None:
        self.control, server_end = socket.socketpair()
        with server_end:
            # A new session isolates it from Ctrl-C and from signals to this process group.
            self.process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("symbolic_server.py"))],
                stdin=server_end.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        atexit.register(self.control.close)

    def send_request(self, request: bytes) -> bytes | None:
        """The reply: empty if the check exceeded a limit, None if the server had already exited."""
        connection, server_end = socket.socketpair()  # one per request, so that none blocks another
        with connection, connection.makefile("rb") as replies, suppress(ConnectionError):
            with server_end:
                socket.send_fds(self.control, [b"?"], [server_end.fileno()])
            if replies.readline():
                connection.sendall(request + b"\n")
                return replies.readline()
        return None


_lock = threading.Lock()
_server: _Server | None = None


def _get_server(exited_server: _Server | None) -> _Server:
    global _server
    with _lock:
        if _server is None or _server is exited_server:
            _server = _Server()
        return _server


def check_equality(answer: Expression, expected: Expression, seconds: float) -> tuple[bool, float]:
    """Whether two expressions are equal, and the CPU seconds used. TimeoutError if a limit is exceeded."""
    if seconds <= 0:
        raise TimeoutError
    server = None
    for _ in range(3):
        server = _get_server(server)
        reply = server.send_request(msgspec.json.encode([answer, expected, seconds]))
        if reply == b"":
            raise TimeoutError
        if reply is not None:
            return msgspec.json.decode(reply, type=tuple[bool, float])
    raise D3genError("the verifier's math-verify process cannot start; see its error message above")
