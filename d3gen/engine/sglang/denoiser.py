"""The sequences that SGLang is running, and what each of its forwards does to them. It imports no SGLang.

Each row of a forward is one block of one sequence: its active block, or an earlier, final one that is run
for its keys and values. That is a block of the prompt, or the commit of a block that has just finished.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from d3gen.engine.sampler import sample_in_chunks
from d3gen.engine.sequence_state import BlockState, SequenceTable
from d3gen.engine.sglang.protocol import GenerateRequest, GenerateResponse
from d3gen.engine.unmasking import UnmaskingPolicy
from d3gen.kernels.backend import KernelBackend

_SAMPLING_CHUNK_SIZE = 512  # copied out of SGLang's logits at a time: 0.3 GB with LLaDA2's vocabulary


class StepInput(NamedTuple):
    tokens: np.ndarray  # [rows, B], the forward's input
    is_active: np.ndarray  # [rows]
    seq_indices: np.ndarray  # [n], of the active rows
    sampling: bool
    # On the device:
    blocks: BlockState  # [n]
    logit_indices: Tensor  # the positions that need a candidate, among the n * B
    logit_rows: Tensor  # the same, among the rows * B


class StepOutput(NamedTuple):
    tokens: np.ndarray  # [rows, B]
    accepted: np.ndarray  # [rows]: SGLang is done with this block
    tokens_unmasked: int
    finished: dict[str, GenerateResponse]


class Denoiser:
    def __init__(self, policy: UnmaskingPolicy, kernels: KernelBackend, max_num_seqs: int) -> None:
        self.policy, self._kernels, self._block_length = policy, kernels, policy.decoding.block_length
        self.rid_to_index: dict[str, int] = {}  # by SGLang's request id
        self._request_ids: dict[int, tuple[str, int]] = {}  # SGLang's request id, and the worker's
        self._free_seq_indices = list(range(max_num_seqs))
        self._sequences = SequenceTable(max_num_seqs, policy.decoding)
        num_columns = BlockState.get_num_columns(self._block_length)
        self._active = BlockState(np.zeros((max_num_seqs, num_columns), np.int64))

    def add_request(self, rid: str, message: GenerateRequest) -> None:
        self.rid_to_index[rid] = seq_index = self._free_seq_indices.pop()
        self._request_ids[seq_index] = rid, message.request_id
        self._sequences.add_request(seq_index, message.request, message.max_new_tokens)
        start = len(message.request.prompt_ids) // self._block_length * self._block_length
        self._activate_blocks(np.array([seq_index]), np.array([start]))

    def begin(self, rids: list[str], starts: np.ndarray, tokens: Tensor) -> StepInput:
        """Write the active blocks into the input `tokens` [rows, B]: SGLang's mask id is a fixed guess."""
        seq_indices = np.fromiter(map(self.rid_to_index.__getitem__, rids), np.int64)
        is_active = starts == self._active.start[seq_indices]
        blocks = BlockState(self._active.table[seq_indices[is_active]])
        inputs = self._sequences.get_tokens(seq_indices, starts).astype(np.int64)
        inputs[is_active] = blocks.tokens
        tokens.copy_(torch.from_numpy(inputs))

        logit_indices = np.flatnonzero(self.policy.get_logits_mask(blocks))
        logit_rows = np.arange(inputs.size).reshape(inputs.shape)[is_active].ravel()[logit_indices]
        table, *indices = (
            torch.from_numpy(array).to(tokens.device) for array in (blocks.table, logit_indices, logit_rows)
        )
        sampling = bool(blocks.temperature.any())
        return StepInput(inputs, is_active, seq_indices[is_active], sampling, BlockState(table), *indices)

    def apply_logits(self, step: StepInput, logits: Tensor) -> None:
        """Queue the step on the device, given the forward's logits [rows * B, V]."""
        policy = self.policy
        if len(step.seq_indices):
            noise = policy.get_sampling_inputs(step.blocks, step.logit_indices) if step.sampling else None
            get_logits, mask_id = partial(logits.index_select, 0), policy.decoding.mask_id
            sampled = sample_in_chunks(
                self._kernels, get_logits, step.logit_rows, _SAMPLING_CHUNK_SIZE, mask_id, noise
            )
            policy.apply_step(step.blocks, step.logit_indices, sampled)

    def finish(self, step: StepInput) -> StepOutput:
        """A finished block is accepted one forward later, once its final tokens are in SGLang's cache."""
        blocks = BlockState(step.blocks.table.cpu().numpy())
        self._active.table[step.seq_indices] = blocks.table
        continuing, finished = self._sequences.record_step(step.seq_indices, blocks)
        self._activate_blocks(continuing, self._active.start[continuing] + self._block_length)

        step.tokens[step.is_active] = blocks.tokens
        accepted = ~step.is_active
        accepted[step.is_active] = np.isin(step.seq_indices, list(finished))
        responses = {}
        for seq_index, (_, trajectory) in finished.items():
            rid, request_id = self._request_ids.pop(seq_index)
            self._free_seq_indices.append(self.rid_to_index.pop(rid))
            responses[rid] = GenerateResponse(request_id, trajectory)
        return StepOutput(step.tokens, accepted, blocks.count_unmasked(), responses)

    def _activate_blocks(self, seq_indices: np.ndarray, starts: np.ndarray) -> None:
        self._active.table[seq_indices] = self._sequences.create_blocks(seq_indices, starts).table
