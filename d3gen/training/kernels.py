"""The kernel backend for training: differentiable, and with no host synchronization on a GPU.

The experts are grouped GEMMs over the (token, expert) pairs sorted by expert. On a GPU, `torch.compile` fuses
the operations between the GEMMs.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from d3gen.kernels import reference
from d3gen.kernels.backend import REFERENCE_BACKEND, supports_triton

type LowRankFactors = tuple[Tensor, Tensor]  # lora_A [E, r, in] and lora_B [E, out, r]

_ALIGNMENT = 8  # elements: grouped_mm needs strides that are multiples of 16 bytes


def compile_on_gpu[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first use, with only the token dimension dynamic, since it differs in every batch."""
    get_compiled = cache(lambda: torch.compile(function, dynamic=False))

    @wraps(function)
    def dispatch(*args: Any) -> Any:
        if not supports_triton(args[0].device):
            return function(*args)
        for arg in args:
            if isinstance(arg, Tensor) and arg.ndim > 1 and not isinstance(arg, nn.Parameter):
                torch._dynamo.maybe_mark_dynamic(arg, 0)
        return get_compiled()(*args)

    return dispatch  # type: ignore[return-value]


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """x [M, K] times weight [E, N, K] -> [M, N]. Group e is the rows that end at offsets[e], an int32."""
    weight = weight.to(x.dtype)
    if supports_triton(x.device) and not _has_native_grouped_mm(x):
        from d3gen.training.grouped_gemm import GroupedLinear

        return GroupedLinear.apply(x, weight, offsets)
    _, n, k = weight.shape
    if n % _ALIGNMENT or k % _ALIGNMENT:
        weight = functional.pad(weight, (0, -k % _ALIGNMENT, 0, -n % _ALIGNMENT))
        return grouped_linear(functional.pad(x, (0, -k % _ALIGNMENT)), weight, offsets)[:, :n]
    return functional.grouped_mm(x, weight.mT, offs=offsets)


def _has_native_grouped_mm(x: Tensor) -> bool:
    """On other GPUs and dtypes, `grouped_mm` reads the offsets on the host and loops over the groups."""
    major, _ = torch.cuda.get_device_capability(x.device)
    return x.dtype == torch.bfloat16 and major in (9, 10) and os.environ.get("D3GEN_AS_A100") != "1"


@compile_on_gpu
def _sum_pairs(pairs: Tensor, sorted_indices: Tensor) -> Tensor:
    """Sorted pairs [T * K, H] -> each token's sum [T, H]. sorted_indices [T, K] has its pairs' rows."""
    return sum(pairs[indices].float() for indices in sorted_indices.unbind(1)).to(pairs.dtype)  # type: ignore[union-attr]


class _Permute(torch.autograd.Function):
    """Copy tokens to their sorted pairs, or sum pairs into tokens. Each is the other's gradient.

    Autograd's own gradient of a gather is a scatter with atomic adds, which is slow and nondeterministic.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, token_ids: Tensor, sorted_indices: Tensor, to_pairs: bool) -> Tensor:
        ctx.save_for_backward(token_ids, sorted_indices)
        ctx.to_pairs = to_pairs
        return x.index_select(0, token_ids) if to_pairs else _sum_pairs(x.detach(), sorted_indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Permute.apply(gradient, *ctx.saved_tensors, not ctx.to_pairs), None, None, None


@compile_on_gpu
def _apply_weighted_swiglu(gate_up: Tensor, routing_weights: Tensor) -> Tensor:
    return (reference.silu_and_mul(gate_up) * routing_weights).to(gate_up.dtype)


def fused_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    shared: Tensor | None,
    adapters: Sequence[LowRankFactors | None] = (None, None),
    scaling: float = 1.0,
) -> Tensor:
    """`reference.fused_experts`, plus the LoRA `adapters` of `gate_up` and `down`."""
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    expert_ids, order = topk_ids.flatten().int().sort(stable=True)
    experts = torch.arange(len(down), device=x.device, dtype=torch.int32)
    offsets = torch.searchsorted(expert_ids, experts, right=True, out_int32=True)
    sorted_indices = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    permutation = order // topk_ids.shape[1], sorted_indices.view_as(topk_ids)

    def project(pairs: Tensor, weight: Tensor, adapter: LowRankFactors | None) -> Tensor:
        output = grouped_linear(pairs, weight, offsets)
        if adapter is None:
            return output
        lora_a, lora_b = adapter
        return output + grouped_linear(scaling * grouped_linear(pairs, lora_a, offsets), lora_b, offsets)

    pairs = project(_Permute.apply(x, *permutation, True), gate_up, adapters[0])
    # Weighting before the down projection means that its [T * K, H] output is not saved for the backward.
    pairs = _apply_weighted_swiglu(pairs, topk_weights.flatten().gather(0, order)[:, None])
    output = _Permute.apply(project(pairs, down, adapters[1]), *permutation, False)
    return output if shared is None else output + shared


TRAINING_BACKEND = replace(
    REFERENCE_BACKEND,
    fused_add_rms_norm=compile_on_gpu(reference.fused_add_rms_norm),
    apply_qk_norm_rope=compile_on_gpu(reference.apply_qk_norm_rope),
    silu_and_mul=compile_on_gpu(reference.silu_and_mul),
    select_experts=compile_on_gpu(reference.select_experts),
    fused_experts=fused_experts,
)
