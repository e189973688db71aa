"""Attention over a packed batch. No block gathers the keys that it attends to.

`key_ranges` [4, T] defines the mask: query t attends to the keys in [key_ranges[0, t], key_ranges[1, t])
and in [key_ranges[2, t], key_ranges[3, t]). Both ranges lie within the query's own sequence.
"""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from d3gen.kernels.backend import supports_triton
from d3gen.models.transformer import AttentionFunction

TILE_SIZE = 128  # FlexAttention skips the fully masked tiles of this many queries and keys


def _is_visible(key_index: Tensor, start: Tensor, end: Tensor, own_start: Tensor, own_end: Tensor) -> Tensor:
    return ((key_index >= start) & (key_index < end)) | ((key_index >= own_start) & (key_index < own_end))


def create_dense_mask(key_ranges: Tensor, key_indices: Tensor) -> Tensor:
    """Boolean [queries, keys]."""
    return _is_visible(key_indices, *key_ranges[..., None])


def create_sdpa_attention(key_ranges: Tensor, segment_lengths: list[list[int]]) -> AttentionFunction:
    """FlexAttention has no backward pass on a CPU. This makes one masked call per segment.

    A sequence's first segment is its clean blocks. Each other is a noised copy, which also attends to them.
    """
    lengths = [length for segments in segment_lengths for length in segments]

    def split_keys(x: Tensor, dim: int) -> Iterator[Tensor]:
        parts = iter(x.split(lengths, dim))
        for segments in segment_lengths:
            clean, *copies = islice(parts, len(segments))
            yield from [clean, *(torch.cat([clean, copy], dim) for copy in copies)]

    key_indices = split_keys(torch.arange(sum(lengths), device=key_ranges.device), 0)
    masks = [
        torch.where(create_dense_mask(ranges, indices), 0.0, -torch.inf)
        for ranges, indices in zip(key_ranges.split(lengths, 1), key_indices, strict=True)
    ]

    def attend(layer_index: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries, keys, values = (x[None].transpose(1, 2) for x in (queries, keys, values))
        segments = zip(
            queries.split(lengths, 2), split_keys(keys, 2), split_keys(values, 2), masks, strict=True
        )
        outputs = [
            functional.scaled_dot_product_attention(q, k, v, mask.to(q.dtype), enable_gqa=True).transpose(
                1, 2
            )
            for q, k, v, mask in segments
            if len(mask)
        ]
        return torch.cat(outputs, dim=1).squeeze(0)

    return attend


def create_block_mask(key_ranges: Tensor) -> BlockMask:
    """From the ranges' ends. torch's `create_block_mask` would evaluate all T x T pairs."""
    num_tokens = key_ranges.shape[1]
    start, end, own_start, own_end = (row.clone() for row in key_ranges)

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return _is_visible(key, start[query], end[query], own_start[query], own_end[query])

    # Padding queries have empty ranges, so an incomplete tile is never full.
    ranges = functional.pad(key_ranges, (0, -num_tokens % TILE_SIZE)).view(2, 2, -1, TILE_SIZE, 1)
    tile_starts = torch.arange(0, num_tokens, TILE_SIZE, device=key_ranges.device, dtype=key_ranges.dtype)
    overlaps = ranges[:, 1].minimum(tile_starts + TILE_SIZE) - ranges[:, 0].maximum(tile_starts)
    overlaps = overlaps.amax(0)  # [query tiles, TILE_SIZE, key tiles]
    is_full = overlaps.amin(1) == TILE_SIZE
    is_partial = (overlaps.amax(1) > 0) & ~is_full
    partial, full = is_partial.int()[None, None], is_full.int()[None, None]
    return BlockMask.from_kv_blocks(
        partial.sum(-1).int(),
        partial.argsort(dim=-1, descending=True, stable=True).int(),
        full.sum(-1).int(),
        full.argsort(dim=-1, descending=True, stable=True).int(),
        BLOCK_SIZE=TILE_SIZE,
        mask_mod=mask_mod,
        seq_lengths=(num_tokens, num_tokens),
    )


@cache
def _compile_flex_attention() -> Any:
    return torch.compile(flex_attention, dynamic=True)


def create_flex_attention(key_ranges: Tensor) -> AttentionFunction:
    block_mask = create_block_mask(key_ranges)

    def attend(layer_index: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        q, k, v = (x.contiguous()[None].transpose(1, 2) for x in (queries, keys, values))
        output = _compile_flex_attention()(q, k, v, block_mask=block_mask, enable_gqa=True)
        return output.transpose(1, 2).squeeze(0)

    return attend


def create_attention(
    key_ranges: Tensor, segment_lengths: list[list[int]], head_dim: int
) -> AttentionFunction:
    if supports_triton(key_ranges.device) and head_dim >= 16:  # FlexAttention's minimum
        return create_flex_attention(key_ranges)
    return create_sdpa_attention(key_ranges, segment_lengths)
