# mypy: allow-untyped-defs
"""QK-norm, RoPE and the KV cache write, in one pass over the output of the QKV projection."""

import triton
import triton.language as tl
from torch import Tensor

from d3gen.kernels.metadata import KVCache
from d3gen.kernels.triton.configs import next_power_of_2
from d3gen.kernels.triton.norm import apply_norm_weight

ELEMENTS_PER_PROGRAM = 2048  # of the query


@triton.jit
def _process_heads(
    source, destination, slots, weight, cos, sin, num_tokens, eps, TOKEN_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HALF: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Normalize if there is a `weight`, rotate if there is a `cos`, and store at `slots`, if any."""
    rows, channels = tl.arange(0, BLOCK_T * BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    tokens, heads = tl.program_id(0).to(tl.int64) * BLOCK_T + rows // BLOCK_H, rows % BLOCK_H
    row_mask = (tokens < num_tokens) & (heads < NUM_HEADS)
    mask = row_mask & (channels < HEAD_DIM)
    source += tokens * TOKEN_STRIDE + heads * HEAD_DIM
    x = tl.load(source + channels, mask, other=0.0).to(tl.float32)
    if cos is not None:
        # Loading each channel's partner again, from the L1 cache, is cheaper than a shuffle.
        partner_channels, is_rotary = (channels + HALF) % (2 * HALF), row_mask & (channels < 2 * HALF)
        partner = tl.load(source + partner_channels, is_rotary, other=0.0).to(tl.float32)
        if weight is not None:
            inverse_rms = tl.rsqrt(tl.sum(x * x, 1)[:, None] / HEAD_DIM + eps)
            x = apply_norm_weight(x, inverse_rms, tl.load(weight + channels, mask, other=0.0))
            partner_weight = tl.load(weight + partner_channels, is_rotary, other=0.0)
            partner = apply_norm_weight(partner, inverse_rms, partner_weight).to(tl.float32)
        angles = tokens * HALF + channels % HALF
        partner = tl.where(channels < HALF, -partner, partner) * tl.load(sin + angles, is_rotary, other=0.0)
        x = x.to(tl.float32) * tl.load(cos + angles, is_rotary, other=1.0) + partner
    if slots is not None:
        tokens = tl.load(slots + tokens, row_mask, other=0)
    tl.store(destination + (tokens * NUM_HEADS + heads) * HEAD_DIM + channels, x, mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _qk_norm_rope_kernel(
    qkv, query, keys, values, slots, q_weight, k_weight, cos, sin, num_tokens, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HALF: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_KV: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    _process_heads(
        qkv, query, None, q_weight, cos, sin, num_tokens, eps,
        STRIDE, HEADS, HEAD_DIM, HALF, BLOCK_T, BLOCK_H, BLOCK_D,
    )  # fmt: skip
    _process_heads(
        qkv + HEADS * HEAD_DIM, keys, slots, k_weight, cos, sin, num_tokens, eps,
        STRIDE, KV_HEADS, HEAD_DIM, HALF, BLOCK_T, BLOCK_KV, BLOCK_D,
    )  # fmt: skip
    _process_heads(
        qkv + (HEADS + KV_HEADS) * HEAD_DIM, values, slots, None, None, None, num_tokens, eps,
        STRIDE, KV_HEADS, HEAD_DIM, HALF, BLOCK_T, BLOCK_KV, BLOCK_D,
    )  # fmt: skip


def apply_qk_norm_rope(
    qkv: Tensor,
    num_kv_heads: int,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    cache: KVCache | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    num_tokens, num_heads, head_dim = len(qkv), qkv.shape[1] - 2 * num_kv_heads, qkv.shape[2]
    query = qkv.new_empty(num_tokens, num_heads, head_dim)
    if cache is None:
        keys, values = (qkv.new_empty(num_tokens, num_kv_heads, head_dim) for _ in range(2))
    else:
        keys, values = cache.keys, cache.values
    assert keys.is_contiguous() and values.is_contiguous()
    block_h, block_kv, block_d = map(next_power_of_2, (num_heads, num_kv_heads, head_dim))
    block_t = max(1, ELEMENTS_PER_PROGRAM // (block_h * block_d))
    _qk_norm_rope_kernel[(triton.cdiv(num_tokens, block_t),)](
        qkv.contiguous(), query, keys, values, cache and cache.slot_mapping, q_weight, k_weight,
        cos.contiguous(), sin.contiguous(), num_tokens, eps,
        num_heads, num_kv_heads, head_dim, cos.shape[1], block_t, block_h, block_kv, block_d,
    )  # fmt: skip
    return query, keys, values
