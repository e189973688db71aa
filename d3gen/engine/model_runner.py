"""Owns the device: the model and the active blocks. A step has one device-to-host copy, at its end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from d3gen.engine.cuda_graph import CudaGraphRunner
from d3gen.engine.retry_prefix import RetrySeeds, compare_replicas, replicate_blocks
from d3gen.engine.sampler import sample_in_chunks
from d3gen.engine.scheduler import Scheduler, SchedulerOutput
from d3gen.engine.sequence_state import BlockState, SequenceTable
from d3gen.engine.unmasking import UnmaskingPolicy
from d3gen.kernels.backend import KernelBackend, TensorPair
from d3gen.models.transformer import Transformer
from d3gen.records import Decoding, Request

# The logits of one chunk: enough for a full-speed GEMM on a GPU, and cache-sized on a CPU.
_LOGITS_CHUNK_BYTES = {"cuda": 640 << 20, "meta": 640 << 20, "cpu": 16 << 20}

# (the active blocks' tokens [n, B], indices among them) -> the hidden states that predict those positions
type Forward = Callable[[Tensor, Tensor], Tensor]


class ForwardBatch(NamedTuple):
    """Everything that the host sends to the device for one step."""

    scheduled: SchedulerOutput
    sequences: SequenceTable
    new_seq_indices: np.ndarray  # the sequences whose active block takes its first step
    new_blocks: BlockState
    num_logits: int  # known on the host, which avoids a synchronization
    is_sampling: bool
    retry_seeds: RetrySeeds[np.ndarray] | None


class Model:
    """The transformer with its kernels. A subclass adds the forward of one attention policy."""

    def __init__(self, network: Transformer, kernels: KernelBackend) -> None:
        self.network, self.kernels, config = network, kernels, network.config
        chunk_size = _LOGITS_CHUNK_BYTES[network.device.type] // (config.vocab_size * network.dtype.itemsize)
        self._logits_chunk_size = max(128, chunk_size // 128 * 128)

    def sample(
        self, hidden_states: Tensor, mask_id: int, inputs: TensorPair | None, with_entropy: bool = False
    ) -> tuple[Tensor, ...]:
        compute_logits = partial(self.network.compute_logits, kernels=self.kernels)
        return sample_in_chunks(
            self.kernels,
            compute_logits,
            hidden_states,
            self._logits_chunk_size,
            mask_id,
            inputs,
            with_entropy,
        )


class ModelRunner[M: Model](ABC):
    def __init__(self, model: M, max_num_seqs: int, max_num_tokens: int) -> None:
        self.model, self.max_num_seqs, self.max_num_batched_tokens = model, max_num_seqs, max_num_tokens
        self.model_config, self.device = model.network.config, model.network.device
        self._graphs: CudaGraphRunner | None = None

    @abstractmethod
    def create_scheduler(self, block_length: int) -> Scheduler: ...

    @abstractmethod
    def check_capacity(self, request: Request, max_new_tokens: int, decoding: Decoding) -> None:
        """Raise RequestTooLong if the request cannot run even alone."""

    @abstractmethod
    def prepare_forward(self, scheduled: SchedulerOutput, sequences: SequenceTable) -> Forward:
        """Upload the step's inputs. The returned function does not synchronize."""

    def reset(self, policy: UnmaskingPolicy) -> None:
        """Give the device to a new stream."""
        self.policy = policy
        num_columns = BlockState.get_num_columns(policy.decoding.block_length)
        self._blocks = torch.zeros((self.max_num_seqs, num_columns), dtype=torch.int64, device=self.device)

    @contextmanager
    def override_kernels(self, kernels: KernelBackend) -> Iterator[None]:
        """Disables the graphs too, since they would replay the original kernels."""
        original = self.model.kernels, self._graphs
        self.model.kernels, self._graphs = kernels, None
        try:
            yield
        finally:
            self.model.kernels, self._graphs = original

    def execute_step(self, batch: ForwardBatch, policy: UnmaskingPolicy) -> BlockState:
        if policy is not self.policy:
            raise RuntimeError("this engine has opened another stream since; it serves one at a time")
        with torch.accelerator.device_index(self.device.index):
            return BlockState(self.launch_step(batch, policy).table.cpu().numpy())

    @torch.inference_mode()
    def launch_step(self, batch: ForwardBatch, policy: UnmaskingPolicy) -> BlockState:
        """The uploads come first, while the device is idle; nothing after them synchronizes."""
        scheduled, mask_id = batch.scheduled, policy.decoding.mask_id
        forward = self.prepare_forward(scheduled, batch.sequences)
        self._blocks[self._upload(batch.new_seq_indices)] = self._upload(batch.new_blocks.table)
        active = self._upload(scheduled.seq_indices[: scheduled.num_active])
        retry_seeds = RetrySeeds(*map(self._upload, batch.retry_seeds)) if batch.retry_seeds else None

        blocks = BlockState(self._blocks[active])
        if not scheduled.num_active:  # prefill only
            forward(blocks.tokens, active.new_zeros(1))
            return blocks
        indices = policy.get_logits_mask(blocks).flatten().nonzero_static(size=batch.num_logits)[:, 0]
        hidden_states = forward(blocks.tokens, indices)
        if retry_seeds:
            blocks, indices = replicate_blocks(blocks, indices, retry_seeds)
        inputs = policy.get_sampling_inputs(blocks, indices) if batch.is_sampling or retry_seeds else None
        policy.apply_step(
            blocks, indices, self.model.sample(hidden_states, mask_id, inputs, policy.needs_entropy)
        )
        if retry_seeds:
            blocks = compare_replicas(blocks, len(active))
        self._blocks[active] = blocks.table
        return blocks

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)
