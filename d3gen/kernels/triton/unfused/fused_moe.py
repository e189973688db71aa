# mypy: allow-untyped-defs
"""The routed experts: two grouped GEMMs over the sorted pairs, then a weighted sum in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from d3gen.kernels.triton.configs import KernelConfig
from d3gen.kernels.triton.quantize import get_row_indices
from d3gen.kernels.triton.unfused.elementwise import apply_swiglu, get_elementwise_grid
from d3gen.kernels.triton.unfused.fused_moe_tma import grouped_gemm_tma, supports_tma
from d3gen.kernels.triton.unfused.gemm import compute_dot_products
from d3gen.kernels.triton.unfused.moe_align import ExpertAlignment, moe_align_block_size


@triton.jit
def _grouped_gemm_kernel(
    x, weight, out, sorted_token_ids, tile_table, K: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """out [num_pairs, N], in sorted order. The GATED GEMM gathers its tokens and ends in SwiGLU."""
    num_halves: tl.constexpr = 2 if GATED else 1
    output_columns: tl.constexpr = BLOCK_N // num_halves
    num_tiles_n: tl.constexpr = (N + output_columns - 1) // output_columns
    # Neighbouring programs share their rows and their expert, which therefore stay in the L2 cache.
    tile, start_n = (
        tile_table + 3 * (tl.program_id(0) // num_tiles_n),
        tl.program_id(0) % num_tiles_n * output_columns,
    )
    expert, first, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if first >= end:
        return

    sorted_index = first + tl.arange(0, BLOCK_M)
    row = tl.minimum(sorted_index, end - 1)
    if GATED:
        row = tl.load(sorted_token_ids + row)
    # Gate and up alternate in the columns, which leaves each gate in the same thread as its up.
    offsets_n = tl.arange(0, BLOCK_N)
    weight_row = tl.minimum(start_n + offsets_n // num_halves, N - 1) + offsets_n % num_halves * N
    expert_weight = weight + expert.to(tl.int64) * (num_halves * N * K)
    result = compute_dot_products(x + row.to(tl.int64) * K, expert_weight + weight_row * K, K, BLOCK_K)
    result = result.to(out.dtype.element_ty)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (BLOCK_M, output_columns, 2)))
        result = apply_swiglu(gate, up)

    column = start_n + tl.arange(0, output_columns)[None, :]
    tl.store(
        out + sorted_index.to(tl.int64)[:, None] * N + column,
        result,
        (sorted_index[:, None] < end) & (column < N),
    )


def grouped_gemm(
    x: Tensor, weight: Tensor, alignment: ExpertAlignment, config: KernelConfig, *, is_gated: bool
) -> Tensor:
    _, num_weight_rows, inner = weight.shape
    config = config.clamp_to(num_weight_rows, inner)
    out = x.new_empty(len(alignment.sorted_token_ids), num_weight_rows // 2 if is_gated else num_weight_rows)
    _grouped_gemm_kernel[(len(alignment.tile_table) * triton.cdiv(num_weight_rows, config.block_n),)](
        x.contiguous(), weight.contiguous(), out, alignment.sorted_token_ids, alignment.tile_table, inner,
        out.shape[1], is_gated,
        config.block_m, config.block_n, config.block_k, num_warps=config.num_warps,
        num_stages=config.num_stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _moe_sum_kernel(
    outputs, sorted_indices, topk_weights, shared, out, num_tokens,
    N: tl.constexpr, TOP_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    row = get_row_indices(tl.program_id(0), BLOCK_M)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    pair = tl.minimum(row, num_tokens - 1) * TOP_K
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in tl.static_range(TOP_K):
        sorted_index = tl.load(sorted_indices + pair + step).to(tl.int64)
        output = tl.load(outputs + sorted_index * N + column, column < N, other=0.0)
        accumulator += output.to(tl.float32) * tl.load(topk_weights + pair + step)
    offsets, mask = row * N + column, (row < num_tokens) & (column < N)
    if shared is not None:
        accumulator = accumulator.to(out.dtype.element_ty).to(tl.float32) + tl.load(
            shared + offsets, mask
        ).to(tl.float32)
    tl.store(out + offsets, accumulator, mask)


def moe_sum(outputs: Tensor, sorted_indices: Tensor, topk_weights: Tensor, shared: Tensor | None) -> Tensor:
    """outputs [num_pairs, H], in sorted order -> each token's weighted sum [T, H], plus `shared`."""
    (num_tokens, top_k), width = sorted_indices.shape, outputs.shape[1]
    out = outputs.new_empty(num_tokens, width)
    grid, tile = get_elementwise_grid(num_tokens, width)
    shared = None if shared is None else shared.contiguous()
    _moe_sum_kernel[grid](
        outputs.contiguous(),
        sorted_indices,
        topk_weights.contiguous(),
        shared,
        out,
        num_tokens,
        width,
        top_k,
        *tile,
    )
    return out


def fused_experts(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor,
    shared: Tensor | None = None,
    *, configs: dict[int, KernelConfig],
) -> Tensor:  # fmt: skip
    config = configs[max(n for n in configs if n * len(down) <= topk_ids.numel())]
    alignment = moe_align_block_size(topk_ids, len(down), config.block_m)
    gemm = grouped_gemm_tma if supports_tma(config, down) else grouped_gemm
    outputs = gemm(
        gemm(x, gate_up, alignment, config, is_gated=True), down, alignment, config, is_gated=False
    )
    return moe_sum(outputs, alignment.sorted_indices, topk_weights, shared)
