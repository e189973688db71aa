# mypy: allow-untyped-defs
"""A differentiable grouped GEMM in Triton, for the GPUs where `grouped_mm` loops on the host (the A100)."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _grouped_gemm_kernel(
    x, weight, output, offsets, E: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    STRIDE_N: tl.constexpr, STRIDE_K: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """output[m, n] = sum over k of x[m, k] weight[group of m, n, k]. No row tile spans two groups."""
    tile, column_tile = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N)
    groups = tl.arange(0, BLOCK_E)
    ends = tl.load(offsets + groups, groups < E, other=0)
    starts = tl.load(offsets + groups - 1, (groups > 0) & (groups < E), other=0)
    num_tiles = tl.cdiv(ends - starts, BLOCK_M)
    tile_ends = tl.cumsum(num_tiles, 0)
    group = tl.sum((tile_ends <= tile).to(tl.int32))
    if group >= E:  # the grid covers the worst case
        return
    start = tl.sum(tl.where(groups == group, starts + (tile - tile_ends + num_tiles) * BLOCK_M, 0))
    rows = start.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None]
    columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row_mask = rows < tl.load(offsets + group)

    k = tl.arange(0, BLOCK_K)
    x_pointers = x + rows * K + k[None, :]
    weight_pointers = weight + group.to(tl.int64) * (N * K) + columns * STRIDE_N + k[:, None] * STRIDE_K
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k_start in range(0, K, BLOCK_K):
        a = tl.load(x_pointers, row_mask & (k[None, :] < K - k_start), other=0.0)
        b = tl.load(weight_pointers, (columns < N) & (k[:, None] < K - k_start), other=0.0)
        accumulator = tl.dot(a, b, accumulator, input_precision="ieee")
        x_pointers += BLOCK_K
        weight_pointers += BLOCK_K * STRIDE_K
    tl.store(output + rows * N + columns, accumulator, row_mask & (columns < N))


@triton.jit
def _weight_gradient_kernel(
    gradient, x, output, offsets, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """output[group, n, k] = sum over the group's rows m of gradient[m, n] x[m, k]; 0 for an empty group."""
    group = tl.program_id(2)
    start, end = tl.load(offsets + group - 1, group > 0, other=0), tl.load(offsets + group)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    accumulator = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for row_start in range(start, end, BLOCK_M):
        rows = (row_start + tl.arange(0, BLOCK_M)).to(tl.int64)
        a = tl.load(gradient + rows[None, :] * N + n, (rows[None, :] < end) & (n < N), other=0.0)
        b = tl.load(x + rows[:, None] * K + k, (rows[:, None] < end) & (k < K), other=0.0)
        accumulator = tl.dot(a, b, accumulator, input_precision="ieee")
    tl.store(output + group.to(tl.int64) * (N * K) + n * K + k, accumulator, (n < N) & (k < K))


def _get_block_size(size: int, limit: int, x: Tensor) -> int:
    """`limit` is for 16-bit dtypes. fp32 dots use no tensor cores, and hold their operands in registers."""
    return max(16, min(triton.next_power_of_2(size), limit * 2 // x.element_size()))


def grouped_gemm(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """x [M, K] contiguous; weight [E, N, K] contiguous, or the transpose of a contiguous [E, K, N]."""
    num_groups, n, k = weight.shape
    output = x.new_empty(len(x), n)
    block_m, block_n, block_k = (_get_block_size(*sizes, x) for sizes in ((128, 128), (n, 128), (k, 64)))
    grid = ((len(x) // block_m + num_groups) * triton.cdiv(n, block_n),)
    _grouped_gemm_kernel[grid](
        x, weight, output, offsets, num_groups, n, k, weight.stride(1), weight.stride(2),
        triton.next_power_of_2(num_groups), block_m, block_n, block_k, num_warps=4, num_stages=3,
    )  # fmt: skip
    return output


def compute_weight_gradient(gradient: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """gradient [M, N] and x [M, K], both contiguous -> [E, N, K]"""
    n, k = gradient.shape[1], x.shape[1]
    output = x.new_empty(len(offsets), n, k)
    block_m, block_n, block_k = (_get_block_size(*sizes, x) for sizes in ((64, 64), (n, 128), (k, 128)))
    grid = (triton.cdiv(k, block_k), triton.cdiv(n, block_n), len(offsets))
    _weight_gradient_kernel[grid](
        gradient, x, output, offsets, n, k, block_m, block_n, block_k, num_warps=4, num_stages=3
    )
    return output


class GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, offsets):
        x, weight = x.contiguous(), weight.contiguous()
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, offsets)
        return grouped_gemm(x, weight, offsets)

    @staticmethod
    def backward(ctx, gradient):
        (x, weight, offsets), gradient = ctx.saved_tensors, gradient.contiguous()
        x_gradient = grouped_gemm(gradient, weight.mT, offsets) if ctx.needs_input_grad[0] else None
        return x_gradient, None if x is None else compute_weight_gradient(gradient, x, offsets), None
