"""The arguments of the kernels that are not plain tensors.

A *block* is the unit of diffusion and of the attention mask. A *page* is the unit of KV cache memory.
Their sizes are unrelated. A *slot* is one position's index in the cache: page * PAGE_SIZE + offset.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from d3gen.kernels import PAGE_SIZE

type NormOutput = Literal["float", "int8", "both"]


class ExpertOutputs(NamedTuple):
    """An MoE layer's output before the weighted sum, which is fused into the next norm."""

    outputs: Tensor  # [rows, H]
    sorted_indices: Tensor  # [T, K]: the rows of each token's experts
    topk_weights: Tensor  # [T, K] fp32

    def reduce(self) -> Tensor:
        return (
            (self.outputs[self.sorted_indices] * self.topk_weights[..., None]).sum(1).to(self.outputs.dtype)
        )


class KVCache(NamedTuple):
    keys: Tensor  # [num_slots, Akv, D] for one layer; the model takes them stacked by layer
    values: Tensor
    slot_mapping: Tensor  # [T]


class VarlenMetadata(NamedTuple):
    """Sequences packed end to end. Each token attends to its whole sequence."""

    seq_lens: list[int]
    cu_seqlens: Tensor  # [num_seqs + 1] int64: 0, then the cumulative lengths


class LengthBucket(NamedTuple):
    """m blocks that each attend to about n positions, so that one dense attention call serves them."""

    block_indices: Tensor  # [m]
    slots: Tensor  # [m, n]
    mask: Tensor | None  # [m, 1, 1, n]; None where all n are visible


@dataclass(frozen=True)
class AttentionMetadata:
    """Token t belongs to block t // block_length. A block attends to its sequence up to its own end."""

    block_length: int
    block_starts: Tensor  # [num_blocks] int64: the position of the block's first token
    seq_indices: Tensor  # [num_blocks] int64: the block's row in `page_table`
    page_table: Tensor  # [num_seqs, max_num_pages] int32: each sequence's pages, in order

    @cached_property
    def positions(self) -> Tensor:
        """[num_blocks, block_length]"""
        return self.block_starts[:, None] + torch.arange(self.block_length, device=self.block_starts.device)

    @cached_property
    def slot_mapping(self) -> Tensor:
        """[num_tokens]: where each token's key and value go."""
        return self._get_slots(self.seq_indices, self.positions).flatten()

    @cached_property
    def length_buckets(self) -> list[LengthBucket]:
        """For the reference attention only: this reads `block_starts` on the host."""
        page_counts = (self.block_starts + self.block_length + PAGE_SIZE - 1) // PAGE_SIZE
        # A CPU attends twice as fast when the gathered keys fit its cache.
        max_num_pages = 128 if page_counts.is_cpu else 4096
        return [
            self._create_bucket(block_indices)
            for count in page_counts.unique().tolist()
            for block_indices in (page_counts == count).nonzero()[:, 0].split(max(1, max_num_pages // count))
        ]

    def _create_bucket(self, block_indices: Tensor) -> LengthBucket:
        ends = self.block_starts[block_indices, None] + self.block_length
        positions = torch.arange(int(ends.max()), device=ends.device)
        mask = positions < ends
        # A masked position repeats the last visible one: a stale slot may hold NaN, which no mask removes.
        slots = self._get_slots(self.seq_indices[block_indices], torch.minimum(positions, ends - 1))
        return LengthBucket(block_indices, slots, None if mask.all() else mask[:, None, None])

    def _get_slots(self, seq_indices: Tensor, positions: Tensor) -> Tensor:
        pages = self.page_table[seq_indices[:, None], positions // PAGE_SIZE]
        return pages.long() * PAGE_SIZE + positions % PAGE_SIZE
