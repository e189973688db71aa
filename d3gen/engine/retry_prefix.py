"""Finds the steps that a retry would repeat.

A retry differs from the attempt before it only by its temperature and random numbers, so both see the same
logits until one step gives another result. Each step of an attempt is therefore also applied to replicas of
its active block, one per later attempt, with that attempt's seed and temperature.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from d3gen.engine.sequence_state import BlockState, derive_seed
from d3gen.records import Request, SharedPrefix, Trajectory

MAX_TRACKED_RETRIES = 15  # the first retry without a prefix tracks the next ones


class RetrySeeds[Array](NamedTuple):
    seeds: Array  # [num_retries, n] int64
    temperatures: Array  # [num_retries, n] float64


class RetryTracker:
    """Counts, by `seq_index`, the leading steps that each later attempt shares with the running one."""

    def __init__(self, max_num_seqs: int, seed: int) -> None:
        self._seed = seed
        shape = max_num_seqs, MAX_TRACKED_RETRIES
        self._seeds, self._num_shared_steps = np.zeros((2, *shape), np.int64)
        self._temperatures = np.zeros(shape)
        self._sharing = np.zeros(max_num_seqs, np.int64)  # bit r is set until retry r diverges
        self._num_tracked = np.zeros(max_num_seqs, np.int64)

    def add_request(self, seq_index: int, request: Request) -> None:
        """A request that skips steps cannot evaluate them, so its retries keep the prefixes they have."""
        is_tracked = not (request.num_shared_steps or request.retry_prefixes)
        temperatures = request.retry_temperatures[: MAX_TRACKED_RETRIES if is_tracked else 0]
        row, sample, attempt = request.key
        for retry, temperature in enumerate(temperatures):
            self._seeds[seq_index, retry] = derive_seed(self._seed, (row, sample, attempt + 1 + retry))
            self._temperatures[seq_index, retry] = temperature
        self._num_tracked[seq_index], self._sharing[seq_index] = len(temperatures), 2 ** len(temperatures) - 1
        self._num_shared_steps[seq_index] = 0

    def get_seeds(self, seq_indices: np.ndarray) -> RetrySeeds[np.ndarray] | None:
        """A retry that has diverged gets temperature 0, which skips sampling."""
        is_sharing = self._get_sharing(seq_indices)
        if not (num_retries := is_sharing.shape[1]):
            return None
        temperatures = self._temperatures[seq_indices, :num_retries] * is_sharing
        return RetrySeeds(self._seeds[seq_indices, :num_retries].T, temperatures.T)

    def record_step(self, seq_indices: np.ndarray, blocks: BlockState) -> None:
        self._sharing[seq_indices] &= ~blocks.diverged
        is_sharing = self._get_sharing(seq_indices)
        self._num_shared_steps[seq_indices, : is_sharing.shape[1]] += is_sharing

    def attach_prefixes(self, seq_index: int, request: Request, trajectory: Trajectory) -> Request:
        counts = self._num_shared_steps[seq_index, : self._num_tracked[seq_index]].tolist()
        if not counts or trajectory.finish == "non_finite":  # which has no tokens to start from
            return request
        return replace(request, retry_prefixes=tuple(SharedPrefix(trajectory, count) for count in counts))

    def _get_sharing(self, seq_indices: np.ndarray) -> np.ndarray:
        """[n, num_retries], up to the last retry that any of the sequences still shares."""
        bits = self._sharing[seq_indices, None]
        return bits >> np.arange(int(bits.max(initial=0)).bit_length()) & 1


def replicate_blocks(
    blocks: BlockState, indices: Tensor, retries: RetrySeeds[Tensor]
) -> tuple[BlockState, Tensor]:
    """The n blocks followed by a replica of them per retry, and the `indices` of each copy: [copies, T]."""
    num_copies, num_blocks = 1 + len(retries.seeds), len(blocks.table)
    replicas = BlockState(blocks.table.repeat(num_copies, 1))
    replicas.seed[num_blocks:] = retries.seeds.flatten()
    replicas.temperature[num_blocks:] = retries.temperatures.flatten()
    offsets = torch.arange(num_copies, device=indices.device)[:, None] * blocks.tokens.numel()
    return replicas, indices + offsets


def compare_replicas(replicas: BlockState, num_blocks: int) -> BlockState:
    """The original blocks after a step, with bit r of `diverged` set where replica r differs.

    Equal tokens at equal steps imply equal confidences and edits, since the logits are the same.
    """
    blocks = BlockState(replicas.table[:num_blocks])
    states = torch.cat([replicas.tokens, replicas.step_map], 1).unflatten(0, (-1, num_blocks))
    differs = (states[1:] != states[0]).any(2).long()
    blocks.diverged[:] = (differs << torch.arange(len(differs), device=differs.device)[:, None]).sum(0)
    return blocks
