# mypy: allow-untyped-defs
"""Norms, RoPE and SwiGLU. They compute in fp32 and round wherever the reference does."""

import triton
import triton.language as tl
from torch import Tensor

from d3gen.kernels.triton.configs import next_power_of_2
from d3gen.kernels.triton.quantize import get_row_indices

ELEMENTS_PER_PROGRAM = 2048  # 16 for each thread of 4 warps


@triton.jit
def _apply_norm_weight(x, scale, weight):
    """The second half of the norm, from fp32 to fp32."""
    normed = (x * scale).to(weight.dtype).to(tl.float32)
    return (normed * weight.to(tl.float32)).to(weight.dtype).to(tl.float32)


@triton.jit(do_not_specialize=["num_tokens"])
def _fused_add_rms_norm_kernel(
    update, residual, weight, normed, residual_out, num_tokens, eps,
    N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    row, column = get_row_indices(tl.program_id(0), BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
    offsets, mask = row * N + column, (row < num_tokens) & (column < N)
    x = tl.load(update + offsets, mask, other=0.0)
    if residual is not None:
        x = (x.to(tl.float32) + tl.load(residual + offsets, mask, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual_out + offsets, x, mask)
    x_fp32 = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x_fp32 * x_fp32, 1)[:, None] / N + eps)
    tl.store(
        normed + offsets,
        _apply_norm_weight(x_fp32, scale, tl.load(weight + column, column < N, other=0.0)),
        mask,
    )


def fused_add_rms_norm(
    update: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    num_tokens, width = update.shape
    update, normed = update.contiguous(), update.new_empty(num_tokens, width)
    residual_out = update if residual is None else update.new_empty(num_tokens, width)
    columns = next_power_of_2(width)
    block_m = max(1, ELEMENTS_PER_PROGRAM // columns)
    _fused_add_rms_norm_kernel[(triton.cdiv(num_tokens, block_m),)](
        update, None if residual is None else residual.contiguous(), weight, normed, residual_out,
        num_tokens, eps,
        width, block_m, columns, num_warps=min(16, 4 * max(1, columns // ELEMENTS_PER_PROGRAM)),
    )  # fmt: skip
    return normed, residual_out


@triton.jit(do_not_specialize=["num_tokens"])
def _qk_norm_rope_kernel(
    x, weight, cosines, sines, out, num_tokens, row_stride, head_stride, eps,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HALF: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    vector, channel = get_row_indices(tl.program_id(0), BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    row = vector // HEADS
    source = x + row * row_stride + vector % HEADS * head_stride
    mask, rotary_mask = (row < num_tokens) & (channel < HEAD_DIM), (row < num_tokens) & (channel < 2 * HALF)
    head = tl.load(source + channel, mask, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(head * head, 1)[:, None] / HEAD_DIM + eps)
    head = _apply_norm_weight(head, scale, tl.load(weight + channel, mask, other=0.0))

    # Reading each channel's partner again, from the L1 cache, is cheaper than passing it between threads.
    partner_channel = (channel + HALF) % (2 * HALF)
    partner = tl.load(source + partner_channel, rotary_mask, other=0.0).to(tl.float32)
    partner = _apply_norm_weight(partner, scale, tl.load(weight + partner_channel, rotary_mask, other=0.0))
    cos = tl.load(cosines + row * HALF + channel % HALF, rotary_mask, other=1.0)
    sin = tl.load(sines + row * HALF + channel % HALF, rotary_mask, other=0.0)
    rotated = head * cos + tl.where(channel < HALF, -partner, partner) * sin
    tl.store(out + vector * HEAD_DIM + channel, rotated, mask)


def apply_qk_norm_rope(x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    assert x.stride(2) == 1
    (num_tokens, heads, head_dim), half = x.shape, cos.shape[1]
    out = x.new_empty(x.shape)
    block_m = max(1, ELEMENTS_PER_PROGRAM // next_power_of_2(head_dim))
    _qk_norm_rope_kernel[(triton.cdiv(num_tokens * heads, block_m),)](
        x, weight, cos.contiguous(), sin.contiguous(), out, num_tokens, x.stride(0), x.stride(1), eps,
        heads, head_dim, half, block_m, next_power_of_2(head_dim),
    )  # fmt: skip
    return out


@triton.jit
def apply_swiglu(gate, up):
    """silu(gate) * up, in their dtype."""
    x_fp32 = gate.to(tl.float32)
    silu = (x_fp32 / (1 + tl.exp(-x_fp32))).to(gate.dtype)
    return (silu.to(tl.float32) * up.to(tl.float32)).to(gate.dtype)


@triton.jit(do_not_specialize=["num_tokens"])
def _silu_and_mul_kernel(
    gate_up, out, num_tokens, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    row = get_row_indices(tl.program_id(0), BLOCK_M)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    gate, mask = gate_up + row * (2 * N) + column, (row < num_tokens) & (column < N)
    result = apply_swiglu(tl.load(gate, mask, other=0.0), tl.load(gate + N, mask, other=0.0))
    tl.store(out + row * N + column, result, mask)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    num_tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, width)
    grid, tile = get_elementwise_grid(num_tokens, width)
    _silu_and_mul_kernel[grid](gate_up.contiguous(), out, num_tokens, width, *tile)
    return out


def get_elementwise_grid(num_tokens: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """A grid and a tile for element-wise work. Rows go on the first axis: the others stop at 65,535."""
    columns = min(next_power_of_2(width), ELEMENTS_PER_PROGRAM // 2)
    block_m = ELEMENTS_PER_PROGRAM // columns
    return (triton.cdiv(num_tokens, block_m), triton.cdiv(width, columns)), (block_m, columns)
