# mypy: allow-untyped-defs
"""A counting sort of the (token, expert) pairs by expert, with no host synchronization.

Each expert's rows are padded to a multiple of the GEMM's tile size, so that a tile has one expert.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from d3gen.kernels.triton.configs import next_power_of_2

COUNTER_STRIDE = 32  # int32s between two experts' counters: atomics on one cache line would serialize
PAIRS_PER_PROGRAM = 512


class ExpertAlignment(NamedTuple):
    """All int32. The order within an expert differs between launches, and no result depends on it."""

    sorted_indices: Tensor  # [T, K]: each pair's row
    sorted_token_ids: Tensor  # [max_num_tiles * tile_size]: each row's token; 0 for padding
    expert_ids: Tensor  # [max_num_tiles]
    num_used_tiles: Tensor  # [1]


@triton.jit(do_not_specialize=["num_pairs"])
def _count_pairs_kernel(
    topk_ids, counters, sorted_indices, num_pairs, COUNTER_STRIDE: tl.constexpr, BLOCK_P: tl.constexpr
):
    """Leaves each pair's index within its expert in `sorted_indices`."""
    pairs = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    mask = pairs < num_pairs
    experts = tl.load(topk_ids + pairs, mask, other=0)
    tl.store(
        sorted_indices + pairs, tl.atomic_add(counters + experts * COUNTER_STRIDE, 1, mask, "relaxed"), mask
    )


@triton.jit(do_not_specialize=["num_pairs", "tile_size"])
def _scatter_pairs_kernel(
    topk_ids, counters, sorted_indices, sorted_token_ids, expert_ids, num_used_tiles, num_pairs, tile_size,
    NUM_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, COUNTER_STRIDE: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_P: tl.constexpr,
):  # fmt: skip
    all_experts = tl.arange(0, BLOCK_E)
    counts = tl.load(counters + all_experts * COUNTER_STRIDE, all_experts < NUM_EXPERTS, other=0)
    tile_counts = tl.cdiv(counts, tile_size)
    if tl.program_id(0) == 0:
        tl.store(num_used_tiles, tl.sum(tile_counts))

    pairs = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    mask = pairs < num_pairs
    experts = tl.load(topk_ids + pairs, mask, other=0).to(tl.int32)
    first_tiles = tl.gather(tl.cumsum(tile_counts, 0) - tile_counts, experts, 0)
    rows = first_tiles * tile_size + tl.load(sorted_indices + pairs, mask, other=0)
    tl.store(sorted_indices + pairs, rows, mask)
    tl.store(sorted_token_ids + rows, pairs // TOP_K, mask)
    tl.store(expert_ids + rows // tile_size, experts, mask & (rows % tile_size == 0))


def moe_align_block_size(topk_ids: Tensor, num_experts: int, tile_size: int) -> ExpertAlignment:
    topk_ids, num_pairs = topk_ids.contiguous(), topk_ids.numel()
    max_num_tiles = (num_pairs + min(num_experts, num_pairs) * (tile_size - 1)) // tile_size
    sizes = [num_experts * COUNTER_STRIDE, max_num_tiles * tile_size]
    counters, sorted_token_ids = topk_ids.new_zeros(sum(sizes), dtype=torch.int32).split(sizes)
    alignment = ExpertAlignment(
        counters.new_empty(topk_ids.shape),
        sorted_token_ids,
        counters.new_empty(max_num_tiles),
        counters.new_empty(1),
    )
    grid = (triton.cdiv(num_pairs, PAIRS_PER_PROGRAM),)
    _count_pairs_kernel[grid](
        topk_ids, counters, alignment.sorted_indices, num_pairs, COUNTER_STRIDE, PAIRS_PER_PROGRAM
    )
    _scatter_pairs_kernel[grid](
        topk_ids, counters, *alignment, num_pairs, tile_size,
        num_experts, topk_ids.shape[1], COUNTER_STRIDE,
        next_power_of_2(max(2, num_experts)), PAIRS_PER_PROGRAM,
    )  # fmt: skip
    return alignment
