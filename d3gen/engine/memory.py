"""Sizes the batch and the KV cache to the device's free memory."""

import math

import torch

from d3gen.engine.cuda_graph import CUDA_GRAPH_CAPTURE_SIZES
from d3gen.engine.kv_cache import PagedModel
from d3gen.errors import InputError
from d3gen.kernels import PAGE_SIZE, Quantization
from d3gen.kernels.backend import KernelBackend
from d3gen.kernels.metadata import AttentionMetadata
from d3gen.models.config import ModelConfig
from d3gen.models.registry import Architecture
from d3gen.models.transformer import Transformer
from d3gen.models.weight_mapping import WeightMapping, get_weight_mappings
from d3gen.utils.devices import get_free_bytes

_DEFAULT_MAX_NUM_SEQS = {"cuda": 1024, "cpu": 128}  # a larger batch is no faster
_BATCHED_TOKENS_PER_SEQ = 48  # a block of 32, plus commits and prefill
_TYPICAL_SEQ_LEN = 512  # longer sequences preempt the newest ones
_GPU_RESERVE_BYTES = 1 << 30  # for the libraries' workspaces and kernels that load later
_CPU_CACHE_FRACTION = 0.5
_DEFAULT_MAX_NUM_CANVASES = {"cuda": 64, "cpu": 8}  # each step runs whole canvases, so few fill the device
_MAX_BATCHED_CANVAS_TOKENS = {"cuda": 32768, "cpu": 1536}  # a CPU is a tenth slower with more


def get_max_num_batched_tokens(max_num_seqs: int) -> int:
    return max(2048, max_num_seqs * _BATCHED_TOKENS_PER_SEQ)


def get_kv_bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
    return config.num_layers * 2 * config.num_kv_heads * config.head_dim * dtype.itemsize


def estimate_activation_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    """An upper estimate of one token's peak activations."""
    routed = (
        (config.hidden_size + 3 * config.moe_intermediate_size) * config.router.top_k if config.router else 0
    )
    return (max(routed, 3 * config.intermediate_size) + 12 * config.hidden_size) * dtype.itemsize


def estimate_max_num_seqs(config: ModelConfig, dtype: torch.dtype, free_bytes: int, device_type: str) -> int:
    seq_bytes = _TYPICAL_SEQ_LEN * get_kv_bytes_per_token(config, dtype)
    seq_bytes += _BATCHED_TOKENS_PER_SEQ * estimate_activation_bytes(config, dtype)
    usable_bytes = free_bytes - min(2 * _GPU_RESERVE_BYTES, free_bytes // 4)
    return max(1, min(_DEFAULT_MAX_NUM_SEQS[device_type], usable_bytes // seq_bytes))


def plan_canvas_batch(
    config: ModelConfig, dtype: torch.dtype, free_bytes: int, device_type: str, batch_size: int | None = None
) -> tuple[int, int, int]:
    """For full attention: max_num_seqs, max_num_batched_tokens, and the longest canvas that fits alone."""
    usable_bytes = free_bytes - min(2 * _GPU_RESERVE_BYTES, free_bytes // 2)
    max_canvas_len = usable_bytes // estimate_activation_bytes(config, dtype)
    device_type = "cpu" if device_type == "cpu" else "cuda"  # the meta device stands for a GPU
    max_num_tokens = min(_MAX_BATCHED_CANVAS_TOKENS[device_type], max_canvas_len)
    default = min(_DEFAULT_MAX_NUM_CANVASES[device_type], max_canvas_len // _TYPICAL_SEQ_LEN)
    return batch_size or max(1, default), max_num_tokens, max_canvas_len


def get_weight_bytes(
    architecture: Architecture, dtype: torch.dtype, quantization: Quantization | None = None
) -> int:
    return sum(
        math.prod(weight.shape) * (1 if quantization and _is_projection(weight) else dtype.itemsize)
        for weight in get_weight_mappings(architecture).values()
    )


def _is_projection(weight: WeightMapping) -> bool:
    return len(weight.shape) == 2 and not weight.parameter.endswith(("embed_tokens.weight", "router"))


def check_free_memory(
    architecture: Architecture,
    device: torch.device,
    dtype: torch.dtype,
    fraction: float = 1.0,
    quantization: Quantization | None = None,
) -> None:
    weight_bytes = get_weight_bytes(architecture, dtype, quantization)
    if weight_bytes > (free_bytes := get_free_bytes(device, fraction)):
        raise InputError(
            f"the weights take {weight_bytes / 2**30:.1f} GiB as {quantization or dtype}, and {device} has "
            f"{free_bytes / 2**30:.1f} GiB free for this worker. Free some, run fewer workers, halve the "
            "weights with --quantization int8, or split the model over several GPUs with "
            "--engine sglang --tensor-parallel N"
        )


def estimate_num_pages(
    network: Transformer, kernels: KernelBackend, max_num_seqs: int, fraction: float
) -> int:
    config, device, dtype = network.config, network.device, network.dtype
    if device.type == "cpu":
        cache_bytes = get_free_bytes(device, fraction) * _CPU_CACHE_FRACTION  # resident only once used
    else:
        step_bytes = 1.25 * _profile_step_bytes(network, kernels, max_num_seqs)  # allows for fragmentation
        graph_bytes = sum(CUDA_GRAPH_CAPTURE_SIZES) * estimate_activation_bytes(config, dtype) / 2
        cache_bytes = get_free_bytes(device, fraction) - step_bytes - graph_bytes - _GPU_RESERVE_BYTES
    num_pages = int(cache_bytes // (PAGE_SIZE * get_kv_bytes_per_token(config, dtype)))
    if num_pages < 1:
        raise InputError(
            f"batch_size={max_num_seqs} leaves no memory on {device} for the KV cache: reduce it"
        )
    return min(num_pages, (max_num_seqs + 1) * (config.max_model_len // PAGE_SIZE + 2))


def _profile_step_bytes(network: Transformer, kernels: KernelBackend, max_num_seqs: int) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(network.device)
    baseline = torch.cuda.memory_reserved(network.device)
    try:
        run_dummy_forward(network, kernels, get_max_num_batched_tokens(max_num_seqs))
    except torch.OutOfMemoryError:
        raise InputError(f"batch_size={max_num_seqs} does not fit on {network.device}: reduce it") from None
    return torch.cuda.max_memory_reserved(network.device) - baseline


@torch.inference_mode()
def run_dummy_forward(network: Transformer, kernels: KernelBackend, num_tokens: int = 0) -> None:
    """Two sequences of four one-page blocks, repeated up to `num_tokens`. Every other token is sampled."""
    device, vocab_size, num_seqs, depth = network.device, network.config.vocab_size, 2, 4
    num_pages, generator = num_seqs * depth, torch.Generator().manual_seed(0)
    block = torch.arange(max(num_pages, -(-num_tokens // PAGE_SIZE)), device=device) % num_pages
    page_table = torch.arange(num_pages, 0, -1, dtype=torch.int32, device=device).view(num_seqs, depth)
    metadata = AttentionMetadata(PAGE_SIZE, block % depth * PAGE_SIZE, block // depth, page_table)
    input_ids = torch.randint(vocab_size, (num_pages, PAGE_SIZE), generator=generator).to(device)[block]

    model = PagedModel(network, kernels, num_pages)
    indices = torch.arange(input_ids.numel(), device=device)
    inputs = indices % 2 * 0.7, torch.rand(len(indices), generator=generator).to(device)
    model.sample(model.forward(input_ids, metadata, indices), vocab_size - 1, inputs)
