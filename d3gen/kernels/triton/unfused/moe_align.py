# mypy: allow-untyped-defs
"""Sorts the (token, expert) pairs by expert and splits each expert's range into tiles, with no host sync.

Pair p is token p // K with its expert topk_ids[p].
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from d3gen.kernels.triton.configs import next_power_of_2

COUNTER_STRIDE = 32  # int32s between two experts' counters: atomics on one cache line would queue up
PAIRS_PER_PROGRAM = 1024  # pairs per program
COMPARISONS_PER_PROGRAM = 8192  # pairs times experts per program


class ExpertAlignment(NamedTuple):
    """All int32. The order within an expert differs between launches, and no result depends on it."""

    sorted_indices: Tensor  # [T, K]
    sorted_token_ids: Tensor  # [T * K]: the token at each sorted index
    ends: Tensor  # [E]: where each expert's range ends
    tile_table: Tensor  # [max_num_tiles, 3]: expert, first index, end. Unused tiles have first >= end.
    num_tiles: Tensor  # [1]: the unused tiles follow these


@triton.jit(do_not_specialize=["num_pairs"])
def _count_tokens_kernel(
    topk_ids, counters, local_indices, num_pairs, COUNTER_STRIDE: tl.constexpr, BLOCK_P: tl.constexpr
):
    pair = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    expert = tl.load(topk_ids + pair, pair < num_pairs, other=0)
    local_index = tl.atomic_add(counters + expert * COUNTER_STRIDE, 1, pair < num_pairs, sem="relaxed")
    tl.store(local_indices + pair, local_index, pair < num_pairs)


@triton.jit
def _masked_sum(values, mask):
    """values [E], included [n, E] -> [n]"""
    return tl.sum(tl.where(mask, values[None, :], 0), 1)


@triton.jit(do_not_specialize=["num_pairs", "max_num_tiles", "tile_size"])
def _scatter_tokens_kernel(
    topk_ids, counters, local_indices, sorted_indices, sorted_token_ids, ends, tile_table, num_tiles,
    num_pairs, max_num_tiles, tile_size,
    NUM_EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    COUNTER_STRIDE: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    expert = tl.arange(0, BLOCK_E)
    counts = tl.load(counters + expert * COUNTER_STRIDE, expert < NUM_EXPERTS, other=0)
    tile_counts = (counts + tile_size - 1) // tile_size
    if tl.program_id(0) == 0:
        tl.store(ends + expert, tl.cumsum(counts, 0), expert < NUM_EXPERTS)
        tl.store(num_tiles, tl.sum(tile_counts))

    pair = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    expert_id = tl.load(topk_ids + pair, pair < num_pairs, other=0).to(tl.int32)
    sorted_index = _masked_sum(counts, expert[None, :] < expert_id[:, None]) + tl.load(
        local_indices + pair, pair < num_pairs, other=0
    )
    tl.store(sorted_indices + pair, sorted_index, pair < num_pairs)
    tl.store(sorted_token_ids + sorted_index, pair // TOP_K, pair < num_pairs)

    # There are never more tiles than pairs, so the same grid covers them.
    if tl.program_id(0) * BLOCK_P < max_num_tiles:
        tile = pair
        tile_ends = tl.cumsum(tile_counts, 0)
        finished = tile_ends[None, :] <= tile[:, None]
        begun = (tile_ends - tile_counts)[None, :] <= tile[:, None]
        first = _masked_sum(counts - tile_counts * tile_size, finished) + tile * tile_size
        tl.store(tile_table + 3 * tile, tl.sum(finished.to(tl.int32), 1), tile < max_num_tiles)
        tl.store(tile_table + 3 * tile + 1, first, tile < max_num_tiles)
        tl.store(tile_table + 3 * tile + 2, _masked_sum(counts, begun), tile < max_num_tiles)


def moe_align_block_size(topk_ids: Tensor, num_experts: int, tile_size: int) -> ExpertAlignment:
    topk_ids, num_pairs = topk_ids.contiguous(), topk_ids.numel()
    max_num_tiles = (num_pairs + min(num_experts, num_pairs) * (tile_size - 1)) // tile_size
    counters = topk_ids.new_zeros(num_experts * COUNTER_STRIDE, dtype=torch.int32)
    local_indices = counters.new_empty(num_pairs)  # how many pairs reached the same expert before
    _count_tokens_kernel[(triton.cdiv(num_pairs, PAIRS_PER_PROGRAM),)](
        topk_ids, counters, local_indices, num_pairs, COUNTER_STRIDE, PAIRS_PER_PROGRAM
    )

    empty = counters.new_empty
    result = ExpertAlignment(
        empty(topk_ids.shape), empty(num_pairs), empty(num_experts), empty(max_num_tiles, 3), empty(1)
    )
    block_p = min(256, max(1, COMPARISONS_PER_PROGRAM // next_power_of_2(num_experts)))
    _scatter_tokens_kernel[(triton.cdiv(num_pairs, block_p),)](
        topk_ids, counters, local_indices, *result, num_pairs, max_num_tiles, tile_size,
        num_experts, topk_ids.shape[1], COUNTER_STRIDE, next_power_of_2(num_experts), block_p,
    )  # fmt: skip
    return result
