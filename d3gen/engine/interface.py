"""The interface that the native engine and SGLang both implement, and the input validation they share."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from d3gen.errors import InputError, RequestTooLong
from d3gen.records import Decoding, Request, Trajectory

MAX_BATCH_SIZE = 16384

type FinishedRequests = list[tuple[Request, Trajectory]]


class RequestStream(Protocol):
    """Accepts requests at any time and returns each when it finishes. One thread drives it."""

    @property
    def tokens_unmasked(self) -> int:
        """Cumulative, including tokens that will be truncated."""

    @property
    def denoising_steps(self) -> int:
        """Summed over sequences. Prefill and commit passes are not steps."""

    def __len__(self) -> int:
        """Requests submitted and not yet returned."""

    @property
    def capacity(self) -> int:
        """How many more requests would fill the batch. Further ones are queued."""

    def submit(self, request: Request, high_priority: bool = False) -> None: ...

    def step(self) -> FinishedRequests: ...


class EngineProtocol(Protocol):
    batch_size: int

    @property
    def gpu_uuids(self) -> list[str]: ...

    def open(self, decoding: Decoding) -> RequestStream: ...

    def close(self) -> None: ...


def decode_all(stream: RequestStream, requests: Iterable[Request]) -> list[Trajectory]:
    """One trajectory per request, in the order of their keys."""
    for request in requests:
        stream.submit(request)
    finished = {}
    while len(stream):
        finished.update({request.key: trajectory for request, trajectory in stream.step()})
    return [finished[key] for key in sorted(finished)]


def check_batch_size(batch_size: int | None) -> None:
    if batch_size is not None and not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise InputError(f"batch_size must be between 1 and {MAX_BATCH_SIZE}, not {batch_size}")


def check_tokens(decoding: Decoding, vocab_size: int) -> None:
    for token in (decoding.mask_id, *decoding.eos_ids):
        if not 0 <= token < vocab_size:
            raise InputError(f"mask or stop token {token} is out of range for vocab_size={vocab_size}")


def check_prompt(request: Request, vocab_size: int) -> None:
    ids = np.asarray(request.prompt_ids)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise InputError(f"prompt {request.key[0]} is not a list of token ids")
    if len(invalid := ids[(ids < 0) | (ids >= vocab_size)]):
        raise InputError(f"prompt {request.key[0]} has token {invalid[0]}, but vocab_size={vocab_size}")


def check_cache_capacity(request: Request, num_slots: int, cache_tokens: int) -> None:
    if num_slots > cache_tokens:
        raise RequestTooLong(
            f"request {request.key[0]} needs {num_slots} KV cache slots (prompt_length="
            f"{len(request.prompt_ids)}), but cache_tokens={cache_tokens}: reduce batch_size or gen_length"
        )
