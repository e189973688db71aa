"""The messages between the worker, the server and the plugin."""

from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from d3gen.records import Decoding, Request, Trajectory

PLUGIN = "d3gen"  # the entry point's name
ALGORITHM = "D3gen"  # the plugin's name among SGLang's algorithms
MODEL_TYPE = "d3gen"  # of the config that SGLang loads
FIELD = "d3gen"  # of a request's custom_params on the way in, and of its meta_info on the way out
DIRECTORY_VARIABLE = "D3GEN_SGLANG_DIRECTORY"  # set for d3gen's own SGLang processes, and for no others


class StartRequest(msgspec.Struct):
    """The first message to the server."""

    options: dict[str, Any]  # for sglang.Engine


class AlgorithmConfig(msgspec.Struct):
    block_size: int  # SGLang reads this one too
    model_type: str
    kernels: Literal["auto", "plain", "triton"]


class GenerateRequest(msgspec.Struct):
    """It carries its `decoding`, so that one server serves several settings."""

    request_id: int
    request: Request
    decoding: Decoding
    max_new_tokens: int
    num_slots: int  # of the prompt and the longest answer, in whole blocks


class StartResponse(msgspec.Struct, tag=True):
    cache_tokens: int


class GenerateResponse(msgspec.Struct, tag=True):
    request_id: int
    trajectory: Trajectory


class ErrorResponse(msgspec.Struct, tag=True):
    cause: str


Response = StartResponse | GenerateResponse | ErrorResponse


def open_shared_counters(directory: Path, mode: Literal["w+", "r+"]) -> np.ndarray:
    """Tokens unmasked and steps taken, in shared memory: the plugin counts and the worker reads."""
    return np.memmap(directory / "counters", np.int64, mode, shape=2)
