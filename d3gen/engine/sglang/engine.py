"""SGLang as one of d3gen's engines, and its stream of requests as the worker sees it."""

import shutil
import tempfile
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from d3gen.engine import interface
from d3gen.engine.sequence_state import count_cache_slots, create_failed_trajectory, get_max_new_tokens
from d3gen.engine.sglang import protocol
from d3gen.engine.sglang.client import SglangClient
from d3gen.engine.sglang.model_config import get_max_request_length, write_model_directory
from d3gen.engine.sglang.protocol import GenerateRequest, StartRequest
from d3gen.engine.sglang.server_args import ServerArgs, build_server_args, check_support
from d3gen.engine.unmasking import UnmaskingPolicy
from d3gen.errors import D3genError, InputError, Stopped
from d3gen.kernels.backend import BackendName
from d3gen.models.checkpoint import Checkpoint
from d3gen.records import Decoding, Request

_POLL_TIMEOUT_S = 0.2  # how long a step waits for a response
_QUEUE_DIVISOR = 4  # a quarter of a batch waits inside SGLang, so that the batch refills at once
_PADDING_BLOCKS = 3  # per request: SGLang's scheduler counts the active block again, and a page


class SglangStream:
    def __init__(self, engine: "SglangEngine", decoding: Decoding) -> None:
        self._client, self._config, self._decoding = engine.client, engine.model_config, decoding
        self._counters, self._initial_counters = engine.counters, engine.counters.copy()
        self._max_in_flight = engine.batch_size + -(-engine.batch_size // _QUEUE_DIVISOR)
        self._cache_tokens = self._free_slots = engine.cache_tokens
        self._last_id = 0
        self._rejected: interface.FinishedRequests = []
        self._waiting: deque[tuple[Request, GenerateRequest]] = deque()
        self._in_flight: dict[int, tuple[Request, GenerateRequest]] = {}

    @property
    def tokens_unmasked(self) -> int:
        return int(self._counters[0] - self._initial_counters[0])

    @property
    def denoising_steps(self) -> int:
        return int(self._counters[1] - self._initial_counters[1])

    def __len__(self) -> int:
        return len(self._rejected) + len(self._waiting) + len(self._in_flight)

    @property
    def capacity(self) -> int:
        return max(0, self._max_in_flight - len(self))

    def submit(self, request: Request, high_priority: bool = False) -> None:
        max_new_tokens = get_max_new_tokens(request, self._decoding, self._config.max_model_len)
        if max_new_tokens < 1:
            self._rejected.append((request, create_failed_trajectory("too_long")))
            return
        interface.check_prompt(request, self._config.vocab_size)
        if not len(request.prompt_ids):
            raise InputError(f"prompt {request.key[0]} is empty, and SGLang takes no empty prompt")
        self._last_id += 1
        serializable = replace(request, prompt_ids=np.asarray(request.prompt_ids).tolist())
        num_slots = count_cache_slots(request, max_new_tokens, self._decoding)
        message = GenerateRequest(self._last_id, serializable, self._decoding, max_new_tokens, num_slots)
        interface.check_cache_capacity(request, self._count_slots(message), self._cache_tokens)
        (self._waiting.appendleft if high_priority else self._waiting.append)((request, message))

    def step(self) -> interface.FinishedRequests:
        """Send waiting requests and collect the finished ones. SGLang runs asynchronously."""
        self._send()
        finished, self._rejected = self._rejected, []
        while self._in_flight and (response := self._client.receive(0 if finished else _POLL_TIMEOUT_S)):
            assert isinstance(response, protocol.GenerateResponse)
            request, message = self._in_flight.pop(response.request_id)
            self._free_slots += self._count_slots(message)
            finished.append((request, response.trajectory))
        self._send()
        return finished

    def abort(self) -> None:
        """Drop every request, and wait until SGLang is idle."""
        self._waiting.clear()
        while len(self):
            self.step()

    def _send(self) -> None:
        """SGLang cannot preempt a sequence in denoising, so send only requests that are certain to fit."""
        while (
            self._waiting
            and len(self._in_flight) < self._max_in_flight
            and self._count_slots(self._waiting[0][1]) <= self._free_slots
        ):
            request, message = self._waiting.popleft()
            self._in_flight[message.request_id] = request, message
            self._free_slots -= self._count_slots(message)
            self._client.send(message)

    def _count_slots(self, message: GenerateRequest) -> int:
        return message.num_slots + _PADDING_BLOCKS * self._decoding.block_length


class SglangEngine:
    def __init__(
        self, checkpoint: Checkpoint, block_length: int, server_args: ServerArgs, kernels: BackendName
    ) -> None:
        self.model_config, self.family = checkpoint.model_config, checkpoint.family
        self.block_length = block_length
        self.batch_size, self.gpu_uuids = server_args.batch_size, server_args.gpu_uuids
        self._stream: SglangStream | None = None
        with ExitStack() as stack:
            directory = Path(tempfile.mkdtemp(prefix="d3gen-sglang-"))
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            self.counters = protocol.open_shared_counters(directory, "w+")
            start_request = _build_start_request(checkpoint, block_length, server_args, kernels, directory)
            self.client = stack.enter_context(closing(SglangClient(directory)))
            try:
                self.client.send(start_request)
                started = self.client.receive(timeout=None)
            except D3genError as error:
                raise Stopped(str(error)) from None  # another start would fail alike
            assert isinstance(started, protocol.StartResponse)
            self.cache_tokens = started.cache_tokens
            self._resources = stack.pop_all()

    @classmethod
    def load(
        cls,
        model: str | Path,
        decoding: Decoding,
        device: str | None = None,
        dtype: str | None = None,
        batch_size: int | None = None,
        tensor_parallel: int = 1,
        local_rank: int = 0,
        kernels: BackendName = "auto",
    ) -> Self:
        """Start SGLang on this worker's GPUs. Of `decoding`, only the block length is fixed from here on."""
        interface.check_batch_size(batch_size)
        checkpoint, length = Checkpoint.open(model), decoding.block_length
        check_support(checkpoint, decoding, tensor_parallel)
        args = build_server_args(checkpoint, length, device, dtype, batch_size, tensor_parallel, local_rank)
        return cls(checkpoint, length, args, kernels)

    def open(self, decoding: Decoding) -> SglangStream:
        """Open a stream, and abort the requests of any earlier one."""
        if decoding.block_length != self.block_length:
            raise InputError(
                f"SGLang was started with block_length {self.block_length}, not {decoding.block_length}"
            )
        interface.check_tokens(decoding, self.model_config.vocab_size)
        UnmaskingPolicy(decoding, self.family)  # rejects here what would otherwise fail inside SGLang
        if self._stream is not None:
            self._stream.abort()
        self._stream = SglangStream(self, decoding)
        return self._stream

    def close(self) -> None:
        self._resources.close()


def _build_start_request(
    checkpoint: Checkpoint, block_length: int, server_args: ServerArgs, kernels: BackendName, directory: Path
) -> StartRequest:
    write_model_directory(checkpoint, block_length, directory / "model")
    config = protocol.AlgorithmConfig(block_length, checkpoint.family.model_type, kernels)
    (directory / "algorithm.yaml").write_bytes(msgspec.yaml.encode(config))
    num_tokens = server_args.batch_size * block_length
    options = {
        "model_path": str(directory / "model"),
        "load_format": "safetensors",
        "trust_remote_code": False,
        "skip_tokenizer_init": True,
        "dllm_algorithm": protocol.ALGORITHM,
        "dllm_algorithm_config": str(directory / "algorithm.yaml"),
        "dllm_fdfo": True,  # one forward per iteration, each sequence at its own block
        "max_running_requests": server_args.batch_size,
        # Beside a full batch, SGLang must have capacity for a new request's whole prompt.
        "max_prefill_tokens": num_tokens + get_max_request_length(checkpoint, block_length),
        # Nothing is shared between requests, so the last block needs no commit pass.
        "disable_radix_cache": True,
        "page_size": 1,
        "log_level": "warning",
    }
    return StartRequest(options | server_args.options)
