# mypy: allow-untyped-defs
"""Non-causal flash attention over packed sequences of different lengths, with no KV cache."""

import math

import triton
import triton.language as tl
from torch import Tensor

from d3gen.kernels.metadata import VarlenMetadata
from d3gen.kernels.triton.configs import KernelConfig, get_dot_size


@triton.jit
def accumulate_attention(q, k, v, is_visible, scale, row_max, row_sum, accumulator):
    """Online softmax over one tile of keys. `scale` includes log2(e)."""
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
    scores = tl.where(is_visible[None, :], scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    p, alpha = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
    row_sum = row_sum * alpha + tl.sum(p, 1)
    accumulator = tl.dot(p.to(v.dtype), v, accumulator * alpha[:, None], input_precision="ieee")
    return new_max, row_sum, accumulator


@triton.jit(do_not_specialize=["cu_seqlens"])
def _varlen_attention_kernel(
    query, key, value, out, cu_seqlens, query_stride, key_stride, value_stride, scale,
    NUM_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    # The tiles of one head are adjacent in the grid, so they share its keys in L2.
    first_row, head, seq_index = tl.program_id(0) * BLOCK_M, tl.program_id(1), tl.program_id(2)
    seq_start = tl.load(cu_seqlens + seq_index).to(tl.int64)
    seq_len = (tl.load(cu_seqlens + seq_index + 1) - seq_start).to(tl.int32)
    if first_row >= seq_len:
        return
    row, channel = first_row + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    mask = (row < seq_len) & (channel < HEAD_DIM)
    q = tl.load(query + (seq_start + row) * query_stride + head * HEAD_DIM + channel, mask, other=0.0)

    kv_channel = head // GROUP_SIZE * HEAD_DIM + channel
    row_max = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    accumulator = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(0, seq_len, BLOCK_N):
        position = start + tl.arange(0, BLOCK_N)
        token, kv_mask = seq_start + position[:, None], (position[:, None] < seq_len) & (channel < HEAD_DIM)
        k = tl.load(key + token * key_stride + kv_channel, kv_mask, other=0.0)
        v = tl.load(value + token * value_stride + kv_channel, kv_mask, other=0.0)
        row_max, row_sum, accumulator = accumulate_attention(
            q, k, v, position < seq_len, scale, row_max, row_sum, accumulator
        )
    offsets = ((seq_start + row) * NUM_HEADS + head) * HEAD_DIM + channel
    tl.store(out + offsets, accumulator / row_sum[:, None], mask)


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, metadata: VarlenMetadata, config: KernelConfig
) -> Tensor:
    _, num_heads, head_dim = query.shape
    assert all(x.stride(2) == 1 and (x.shape[1] == 1 or x.stride(1) == head_dim) for x in (query, key, value))
    block_d = get_dot_size(head_dim)
    divisor = max(1, block_d // config.block_k)
    block_m, block_n = get_dot_size(config.block_m // divisor), get_dot_size(config.block_n // divisor)
    out = query.new_empty(query.shape)
    grid = triton.cdiv(max(metadata.seq_lens), block_m), num_heads, len(metadata.seq_lens)
    _varlen_attention_kernel[grid](
        query, key, value, out, metadata.cu_seqlens, query.stride(0), key.stride(0), value.stride(0),
        math.log2(math.e) / head_dim**0.5, num_heads, num_heads // key.shape[1], head_dim,
        block_m, block_n, block_d, num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
    return out
