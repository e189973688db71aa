"""Whether SGLang supports a job, which GPUs a worker's server gets, and how their memory is divided."""

import math
import os
import sys
from importlib import metadata
from typing import Any, NamedTuple

import torch

from d3gen.engine import memory
from d3gen.engine.sglang.model_config import MODEL_CLASSES, get_max_request_length
from d3gen.engine.sglang.protocol import PLUGIN
from d3gen.errors import InputError
from d3gen.models.registry import Architecture
from d3gen.records import Decoding
from d3gen.utils.devices import choose_device, choose_dtype, get_gpu_count

# The plugin uses SGLang's internals. The extra in pyproject.toml names the same version.
VERSION = "1.0.1"
PLUGIN_GROUP = "sglang.srt.plugins"
MAX_BLOCK_LENGTH = 1024
DEFAULT_MAX_NUM_SEQS = {"cuda": 256, "cpu": 32}
_SLOTS_PER_SEQUENCE = 1280  # a prompt and the default gen_length: a request's slots are all reserved
# SGLang makes logits for every position: in fp32, and in 16 bits before and after gathering them.
_LOGIT_BYTES = 4 + 3 * 2
_GPU_RESERVE = 4 << 30  # for the CUDA context, NCCL, attention's workspace and a chunk of logits

_INSTALL_HINT = 'in d3gen\'s directory, run pip install ".[sglang]" with Python 3.12 (see docs/sglang.md)'


def check_support(architecture: Architecture, decoding: Decoding, tensor_parallel: int = 1) -> None:
    check_settings(architecture, decoding, tensor_parallel)
    check_install()


def check_install() -> None:
    if sys.platform != "linux":
        raise InputError("--engine sglang runs on Linux only")
    try:
        version = metadata.version("sglang")
    except metadata.PackageNotFoundError:
        raise InputError(f"SGLang {VERSION} is missing: {_INSTALL_HINT}") from None
    if version.partition("+")[0] != VERSION:
        raise InputError(
            f"--engine sglang works with SGLang {VERSION} only, and {version} is installed: {_INSTALL_HINT}. "
            "Use a new environment to keep that version"
        )
    if not metadata.entry_points(group=PLUGIN_GROUP, name=PLUGIN):
        raise InputError(f"SGLang cannot find d3gen's plugin until d3gen is installed: {_INSTALL_HINT}")


def check_settings(architecture: Architecture, decoding: Decoding, tensor_parallel: int) -> None:
    family, config = architecture.family, architecture.model_config
    if family.model_type not in MODEL_CLASSES:
        raise InputError(f"--engine sglang does not run {family.name}; use --engine native")
    if family.model_type == "sdar_moe" and len(config.moe_layers) < config.num_layers:
        raise InputError(
            "SGLang's SDAR-MoE has no dense layers, and this model has some; use --engine native"
        )
    if decoding.block_length > (limit := min(config.max_model_len, MAX_BLOCK_LENGTH)):
        raise InputError(
            f"block_length is {decoding.block_length}, and with --engine sglang may be {limit} at most"
        )
    # SGLang splits each of these evenly, except that it copies key/value heads when there are too few.
    sizes = config.num_heads, config.intermediate_size, config.moe_intermediate_size
    divisor = math.gcd(*sizes, config.shared_intermediate_size)
    valid_sizes = [
        count
        for count in range(1, config.num_heads + 1)
        if divisor % count == 0 and max(count, config.num_kv_heads) % min(count, config.num_kv_heads) == 0
    ]
    if tensor_parallel not in valid_sizes:
        raise InputError(
            f"tensor_parallel is {tensor_parallel}, and this model's layers divide only among "
            f"{', '.join(map(str, valid_sizes))} GPUs"
        )


class ServerArgs(NamedTuple):
    batch_size: int
    gpu_uuids: list[str]
    options: dict[str, Any]  # for sglang.Engine


def build_server_args(
    architecture: Architecture,
    block_length: int,
    device: str | None,
    dtype: str | None,
    batch_size: int | None,
    tensor_parallel: int,
    local_rank: int,
) -> ServerArgs:
    torch_device = choose_device(device)
    torch_dtype = choose_dtype(dtype, torch_device)
    dtype = str(torch_dtype).removeprefix("torch.")
    options: dict[str, Any] = {"device": torch_device.type, "dtype": dtype, "tp_size": tensor_parallel}
    if torch_device.type == "cpu":
        if os.environ.get("SGLANG_USE_CPU_ENGINE") != "1":
            raise InputError("--engine sglang needs an NVIDIA GPU; on a CPU, use --engine native")
        max_num_seqs = batch_size or DEFAULT_MAX_NUM_SEQS["cpu"]
        padding = 2 * get_max_request_length(architecture, block_length)
        options |= {"attention_backend": "torch_native", "disable_cuda_graph": True}
        options["max_total_tokens"] = max_num_seqs * _SLOTS_PER_SEQUENCE + padding
        return ServerArgs(max_num_seqs, [], options)

    if torch_dtype == torch.float32:
        raise InputError("SGLang's GPU kernels take bfloat16 or float16; for float32, use --engine native")
    if local_rank and device not in (None, "auto", "cuda"):
        raise InputError(f"workers cannot share {device} with --engine sglang: run one, or omit device")
    first = torch_device.index + local_rank * tensor_parallel
    if first + tensor_parallel > get_gpu_count():
        raise InputError(
            f"worker {local_rank} of this machine needs GPUs up to index {first + tensor_parallel - 1}, "
            f"and {get_gpu_count()} are visible: lower the number of workers or tensor_parallel"
        )
    properties = [torch.cuda.get_device_properties(first + rank) for rank in range(tensor_parallel)]
    total_bytes = min(gpu.total_memory for gpu in properties)
    max_num_seqs, fraction = _divide_memory(
        architecture, block_length, torch_dtype, batch_size, tensor_parallel, total_bytes
    )
    options |= {"base_gpu_id": first, "mem_fraction_static": fraction, "disable_prefill_cuda_graph": True}
    return ServerArgs(max_num_seqs, [str(gpu.uuid) for gpu in properties], options)


def _divide_memory(
    architecture: Architecture,
    block_length: int,
    dtype: torch.dtype,
    batch_size: int | None,
    num_gpus: int,
    total_bytes: int,
) -> tuple[int, float]:
    """The batch size, and the fraction of each GPU's `total_bytes` for the weights and the KV cache."""
    config = architecture.model_config
    weights = memory.get_weight_bytes(architecture, dtype)
    free_bytes = total_bytes - weights // num_gpus - _GPU_RESERVE
    token_bytes = config.vocab_size * _LOGIT_BYTES + memory.estimate_activation_bytes(config, dtype)
    step_bytes, kv_shards = block_length * token_bytes, min(num_gpus, config.num_kv_heads)
    cache = _SLOTS_PER_SEQUENCE * memory.get_kv_bytes_per_token(config, dtype) // kv_shards
    capacity = free_bytes // (step_bytes + cache)
    if capacity < 1:
        raise InputError(
            f"the weights take {weights / 2**30:.1f} GiB, too much for {num_gpus} GPU(s) of "
            f"{total_bytes / 2**30:.1f} GiB: raise tensor_parallel"
        )
    max_num_seqs = batch_size or min(DEFAULT_MAX_NUM_SEQS["cuda"], capacity)
    if max_num_seqs * step_bytes + cache > free_bytes:
        raise InputError(f"batch_size={max_num_seqs} leaves no KV cache memory; {capacity} would fit")
    return max_num_seqs, round(1 - (max_num_seqs * step_bytes + _GPU_RESERVE) / total_bytes, 3)
