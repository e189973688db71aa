"""The worker's handle on the server process and on SGLang's processes below it."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

import msgspec

from d3gen.engine.sglang.protocol import (
    DIRECTORY_VARIABLE,
    PLUGIN,
    ErrorResponse,
    GenerateRequest,
    Response,
    StartRequest,
)
from d3gen.errors import D3genError
from d3gen.utils.formatting import escape_controls

log = logging.getLogger(__name__)

_MAX_ERROR_LINES = 12
# These describe the workers' group. SGLang makes a group of its own.
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


class SglangClient:
    def __init__(self, directory: Path) -> None:
        self._connection, server_connection = Pipe()
        self._decoder = msgspec.json.Decoder(Response)
        with server_connection:
            # -P imports nothing from the current directory. In a session of its own, Ctrl-C cannot reach it.
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-u",
                    "-m",
                    "d3gen.engine.sglang.server",
                    str(server_connection.fileno()),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                pass_fds=[server_connection.fileno()],
                env=_build_environment(directory),
                start_new_session=True,
            )
        self._last_lines: deque[str] = deque(maxlen=_MAX_ERROR_LINES)
        self._logger = threading.Thread(target=self._log_output, name="sglang-log", daemon=True)
        self._logger.start()

    def send(self, message: StartRequest | GenerateRequest) -> None:
        try:
            self._connection.send_bytes(msgspec.json.encode(message))
        except OSError:
            raise self._close_with_error("its process ended") from None

    def receive(self, timeout: float | None) -> Response | None:
        try:
            if not self._connection.poll(timeout):
                return None
            response = self._decoder.decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise self._close_with_error("its process ended") from None
        if isinstance(response, ErrorResponse):
            raise self._close_with_error(response.cause)
        return response

    def close(self) -> None:
        if self._process.returncode is None:  # until it is reaped, its process group id cannot be reused
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            # The output closes as the last of the group exits, and so releases its GPU.
            self._logger.join(timeout=30)
        self._connection.close()

    def _close_with_error(self, cause: str) -> D3genError:
        self.close()
        output = "".join(f"\n  | {line}" for line in self._last_lines)
        return D3genError(f"SGLang failed: {escape_controls(cause)}{output}")

    def _log_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                if text := escape_controls(line.rstrip()):
                    self._last_lines.append(text[:400])
                    log.info("sglang: %s", text)


def _build_environment(directory: Path) -> dict[str, str]:
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)
    }
    if allowed := inherited.get("SGLANG_PLUGINS"):
        inherited["SGLANG_PLUGINS"] = f"{allowed},{PLUGIN}"
    return inherited | {
        DIRECTORY_VARIABLE: str(directory),
        # All ranks are on this machine. They rendezvous through a file, and listen on loopback only.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{directory}/rendezvous",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # The stream reserves KV cache for every answer. SGLang would count part of it again.
        "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "0",
    }
