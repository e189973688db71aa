# mypy: allow-untyped-defs
"""Flash attention over the paged cache.

All tokens of a block see the same keys, and so do the query heads of one key/value head. Together they make
one tile, which reads each key and value once and has no mask inside it.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from d3gen.kernels import PAGE_SIZE
from d3gen.kernels.metadata import AttentionMetadata
from d3gen.kernels.triton.configs import KernelConfig, get_dot_size
from d3gen.kernels.triton.varlen_attention import accumulate_attention


# The index tensors may be slices of one buffer, whose alignment changes with the batch.
@triton.jit(do_not_specialize=["block_starts", "seq_indices", "page_table", "table_stride"])
def _paged_attention_kernel(
    query, key_cache, value_cache, out, block_starts, seq_indices, page_table, table_stride, slot_stride,
    head_stride, scale, BLOCK_LENGTH: tl.constexpr, KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    num_tiles: tl.constexpr = (BLOCK_LENGTH * GROUP_SIZE + BLOCK_M - 1) // BLOCK_M
    program = tl.program_id(0)
    block, head = program // (num_tiles * KV_HEADS), program // num_tiles % KV_HEADS
    tile_index = program % num_tiles
    end = tl.load(block_starts + block).to(tl.int32) + BLOCK_LENGTH
    pages = page_table + tl.load(seq_indices + block) * table_stride

    row, channel = tile_index * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    base = (block.to(tl.int64) * (BLOCK_LENGTH * KV_HEADS) + head) * (GROUP_SIZE * HEAD_DIM)
    offsets = (row // GROUP_SIZE * (KV_HEADS * GROUP_SIZE) + row % GROUP_SIZE) * HEAD_DIM + channel
    mask = (row < BLOCK_LENGTH * GROUP_SIZE) & (channel < HEAD_DIM)
    q = tl.load(query + base + offsets, mask, other=0.0)

    row_max = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    accumulator = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(0, end, BLOCK_N):
        position = start + tl.arange(0, BLOCK_N)
        # A position past the end repeats the last one: a stale slot may hold NaN, which no mask removes.
        clamped = tl.minimum(position, end - 1)
        slot = tl.load(pages + clamped // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + clamped % PAGE_SIZE
        kv_offsets = slot[:, None] * slot_stride + head.to(tl.int64) * head_stride + channel
        k = tl.load(key_cache + kv_offsets, channel < HEAD_DIM, other=0.0)
        v = tl.load(value_cache + kv_offsets, channel < HEAD_DIM, other=0.0)
        row_max, row_sum, accumulator = accumulate_attention(
            q, k, v, position < end, scale, row_max, row_sum, accumulator
        )
    tl.store(out + base + offsets, accumulator / row_sum[:, None], mask)


def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, metadata: AttentionMetadata, config: KernelConfig
) -> Tensor:
    block_length, starts, page_table = metadata.block_length, metadata.block_starts, metadata.page_table
    assert key_cache.stride() == value_cache.stride() and key_cache.stride(2) == page_table.stride(1) == 1
    _, kv_heads, head_dim = key_cache.shape
    group_size, block_d = query.shape[1] // kv_heads, get_dot_size(head_dim)
    divisor = max(1, block_d // config.block_k)
    block_m = min(get_dot_size(config.block_m // divisor), get_dot_size(block_length * group_size))
    out = query.new_empty(query.shape)
    _paged_attention_kernel[(len(starts) * kv_heads * triton.cdiv(block_length * group_size, block_m),)](
        query.contiguous(), key_cache, value_cache, out, starts.contiguous(),
        metadata.seq_indices.contiguous(), page_table, page_table.stride(0), *key_cache.stride()[:2],
        math.log2(math.e) / head_dim**0.5, block_length, kv_heads, group_size, head_dim, PAGE_SIZE,
        block_m, get_dot_size(config.block_n // divisor), block_d,
        num_warps=max(4, config.num_warps * block_m // config.block_m), num_stages=config.num_stages,
    )  # fmt: skip
    return out
