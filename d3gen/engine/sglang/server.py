"""The process that owns `sglang.Engine`. It serves requests on a socket, and exits when that closes.

SGLang treats its process as its own: it sets signal handlers and variables, has a failed child send it
SIGQUIT, and kills every child on shutdown. That rules out running it in a worker.
"""

import asyncio
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from d3gen.engine.sglang import protocol
from d3gen.engine.sglang.protocol import DIRECTORY_VARIABLE, FIELD, ErrorResponse


def main() -> None:
    worker = Connection(int(sys.argv[1]))
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    queue: asyncio.Queue[bytes] = asyncio.Queue()
    # Start at once: the worker may die while SGLang is still loading.
    threading.Thread(target=_listen, args=(worker, loop, queue), daemon=True).start()
    try:
        engine = _start(msgspec.json.decode(loop.run_until_complete(queue.get()), type=protocol.StartRequest))
        loop.run_until_complete(_serve(engine, queue, worker))
    except Exception as error:
        traceback.print_exc()
        worker.send_bytes(msgspec.json.encode(ErrorResponse(f"{type(error).__name__}: {error}")))
    _exit_process_group()


def _listen(worker: Connection, loop: asyncio.AbstractEventLoop, queue: asyncio.Queue[bytes]) -> None:
    with suppress(EOFError, OSError):
        while True:
            loop.call_soon_threadsafe(queue.put_nowait, worker.recv_bytes())
    _exit_process_group()


def _exit_process_group() -> None:
    """This process leads a group, which holds all of SGLang's."""
    shutil.rmtree(os.environ[DIRECTORY_VARIABLE], ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


def _start(start_request: protocol.StartRequest) -> Any:
    from sglang.srt.entrypoints.engine import Engine

    tempfile.tempdir = os.environ[DIRECTORY_VARIABLE]  # for SGLang's sockets, which it would leave behind
    return Engine(**start_request.options)


async def _serve(engine: Any, queue: asyncio.Queue[bytes], worker: Connection) -> None:
    info = engine._scheduler_init_result.scheduler_infos[0]
    worker.send_bytes(msgspec.json.encode(protocol.StartResponse(info["max_total_num_tokens"])))
    tasks = set()  # the loop holds tasks only weakly
    while True:
        task = asyncio.create_task(_decode(engine, await queue.get(), worker))
        tasks.add(task)
        task.add_done_callback(tasks.remove)


async def _decode(engine: Any, message: bytes, worker: Connection) -> None:
    request = msgspec.json.decode(message, type=protocol.GenerateRequest)
    prompt = list(request.request.prompt_ids)
    # The plugin ends the request itself, after a complete last block.
    parameters = {
        "max_new_tokens": request.num_slots - len(prompt),
        "ignore_eos": True,
        "custom_params": {FIELD: message.decode()},
    }
    try:
        info = (await engine.async_generate(input_ids=prompt, sampling_params=parameters))["meta_info"]
        if not (response := next(filter(None, info.get(FIELD, ())), None)):
            raise RuntimeError(f"it ended a request early: {info['finish_reason']}")
    except Exception as error:
        traceback.print_exc()
        response = msgspec.json.encode(ErrorResponse(f"{type(error).__name__}: {error}"))
    worker.send_bytes(response)


if __name__ == "__main__":
    main()
