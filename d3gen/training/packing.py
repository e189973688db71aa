"""Packs noised sequences into one flat batch with no padding.

A sequence becomes its clean blocks, then the scored blocks of each noised copy. Each block attends to itself
and to the clean blocks before it, exactly as in decoding, so one forward pass trains every block.
With full attention nothing can be shared: each copy is the whole canvas, and attends to itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_CLEAN = -1  # in place of a copy index


@dataclass(frozen=True, slots=True)
class NoisedSequence:
    token_ids: NDArray[np.int64]  # [length]: prompt and answer
    masked: NDArray[np.bool_]  # [copies, length]: where each copy has the mask token
    scored: NDArray[np.bool_]  # [copies, length]: the masked positions that the loss reads


@dataclass(frozen=True)
class Collator:
    """For a DataLoader or a Trainer. It returns the arguments of `Objective.forward`."""

    block_length: int
    mask_id: int
    full_attention: bool = False
    logits_shift: int = 0  # the logits at i - logits_shift predict the token at i

    def __call__(self, sequences: Sequence[NoisedSequence]) -> dict[str, Any]:
        packed, segment_lengths, offset = [], [], 0
        for sequence in sequences:
            packed.append(arrays := self._pack_sequence(sequence, offset))
            segment_lengths.append(arrays.pop("segment_lengths").tolist())
            offset += len(arrays["input_ids"])
        batch = {name: torch.from_numpy(np.hstack([arrays[name] for arrays in packed])) for name in packed[0]}
        return {**batch, "segment_lengths": segment_lengths}

    def _pack_sequence(self, sequence: NoisedSequence, offset: int) -> dict[str, NDArray[Any]]:
        """`offset` is the sequence's first index in the batch. Blocks that no loss needs are excluded."""
        block_length = len(sequence.token_ids) if self.full_attention else self.block_length
        is_scored_block = sequence.scored.reshape(len(sequence.scored), -1, block_length).any(axis=-1)
        block_copies, block_indices = np.nonzero(is_scored_block)
        num_clean = block_indices.max(initial=0)
        copies = np.concatenate([np.full(num_clean, _CLEAN), block_copies]).repeat(block_length)
        block_starts = (
            np.concatenate([np.arange(num_clean), block_indices]).repeat(block_length) * block_length
        )
        indices = np.arange(len(copies))
        positions = block_starts + indices % block_length
        own_starts = indices - indices % block_length
        key_ranges = np.stack([np.zeros_like(indices), block_starts, own_starts, own_starts + block_length])

        token_ids, is_noised = sequence.token_ids[positions], copies != _CLEAN
        scored = np.flatnonzero(is_noised & sequence.scored[copies, positions])
        return {
            "input_ids": np.where(is_noised & sequence.masked[copies, positions], self.mask_id, token_ids),
            "positions": positions,
            "key_ranges": (offset + key_ranges).astype(np.int32),
            "scored_indices": offset + scored - self.logits_shift,
            "labels": token_ids[scored],
            "copies": copies[scored],
            "segment_lengths": np.bincount(copies - _CLEAN, minlength=1),
        }
