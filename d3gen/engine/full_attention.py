"""Decoding without a KV cache: every step runs the whole canvas of each sequence, packed with no padding."""

import numpy as np
import torch
from torch import Tensor

from d3gen.engine.model_runner import Forward, Model, ModelRunner
from d3gen.engine.page_allocator import expand_ranges
from d3gen.engine.scheduler import Scheduler, SchedulerOutput
from d3gen.engine.sequence_state import SequenceTable
from d3gen.errors import RequestTooLong
from d3gen.kernels.metadata import VarlenMetadata
from d3gen.records import Decoding, Request


class CanvasScheduler(Scheduler):
    def schedule(self) -> SchedulerOutput:
        """The oldest sequences whose canvases fit the token budget, and always the first."""
        count = np.searchsorted(self._max_len[self._running].cumsum(), self._max_num_tokens, "right")
        active = self._running[: max(1, int(count))]
        return SchedulerOutput(active, self.block_start[active], len(active))


class CanvasModel(Model):
    def forward(
        self, input_ids: Tensor, positions: Tensor, metadata: VarlenMetadata, output_indices: Tensor
    ) -> Tensor:
        def attention(layer_index: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return self.kernels.varlen_attention(queries, keys, values, metadata)

        return self.network(input_ids, positions, attention, output_indices, self.kernels)

    @torch.inference_mode()
    def run_dummy_forward(self) -> None:
        """Two canvases of different lengths."""
        device, vocab_size = self.network.device, self.network.config.vocab_size
        metadata = VarlenMetadata([161, 95], torch.tensor([0, 161, 256], device=device))
        indices = torch.arange(256, device=device)
        input_ids = torch.randint(vocab_size, (256,), generator=torch.Generator().manual_seed(0)).to(device)
        self.sample(self.forward(input_ids, indices % 161, metadata, indices), vocab_size - 1, None)


class CanvasModelRunner(ModelRunner[CanvasModel]):
    """It has no CUDA graphs: the kernels of even one canvas run for longer than they take to launch."""

    def __init__(
        self, model: CanvasModel, max_num_seqs: int, max_num_tokens: int, max_canvas_len: int
    ) -> None:
        super().__init__(model, max_num_seqs, max_num_tokens)
        self._max_canvas_len = max_canvas_len

    def create_scheduler(self, block_length: int) -> Scheduler:
        return CanvasScheduler(self.max_num_seqs, block_length, self.max_num_batched_tokens)

    def check_capacity(self, request: Request, max_new_tokens: int, decoding: Decoding) -> None:
        if (canvas_len := len(request.prompt_ids) + max_new_tokens) > self._max_canvas_len:
            raise RequestTooLong(
                f"request {request.key[0]} has a canvas of {canvas_len} tokens, and the memory of "
                f"{self.device} holds the activations of {self._max_canvas_len}: reduce gen_length"
            )

    def prepare_forward(self, scheduled: SchedulerOutput, sequences: SequenceTable) -> Forward:
        seq_lens = sequences.max_len[scheduled.seq_indices]
        seq_indices, host_positions = expand_ranges(scheduled.seq_indices, np.zeros_like(seq_lens), seq_lens)
        cu_seqlens = np.concatenate([[0], seq_lens.cumsum()])
        block_positions = scheduled.starts[:, None] + np.arange(self.policy.decoding.block_length)
        # With shifted logits, position 0 has no predecessor and reads its own.
        logit_positions = np.maximum(block_positions - self.policy.family.attention.logits_shift, 0)
        input_ids = self._upload(sequences.tokens[seq_indices, host_positions].astype(np.int64))
        positions = self._upload(host_positions)
        block_rows = self._upload(cu_seqlens[:-1, None] + block_positions)
        logit_rows = self._upload(cu_seqlens[:-1, None] + logit_positions)
        metadata = VarlenMetadata(seq_lens.tolist(), self._upload(cu_seqlens))

        def forward(block_tokens: Tensor, indices: Tensor) -> Tensor:
            input_ids.index_copy_(0, block_rows.flatten(), block_tokens.flatten())
            return self.model.forward(input_ids, positions, metadata, logit_rows.flatten()[indices])

        return forward
