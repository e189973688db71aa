"""Block-causal decoding over a paged KV cache."""

import torch
from torch import Tensor

from d3gen.engine.cuda_graph import CudaGraphRunner
from d3gen.engine.interface import check_cache_capacity
from d3gen.engine.model_runner import Forward, Model, ModelRunner
from d3gen.engine.page_allocator import NULL_PAGE
from d3gen.engine.scheduler import PagedScheduler, Scheduler, SchedulerOutput
from d3gen.engine.sequence_state import SequenceTable, count_cache_slots
from d3gen.kernels import PAGE_SIZE
from d3gen.kernels.backend import KernelBackend
from d3gen.kernels.metadata import AttentionMetadata, KVCache
from d3gen.models.transformer import Transformer
from d3gen.records import Decoding, Request


class PagedModel(Model):
    """The transformer over a paged KV cache."""

    def __init__(self, network: Transformer, kernels: KernelBackend, num_pages: int) -> None:
        super().__init__(network, kernels)
        self.num_pages = num_pages
        config, num_slots = network.config, (NULL_PAGE + 1 + num_pages) * PAGE_SIZE
        # Uninitialized: attention reads only what this forward or an earlier one wrote.
        shape = 2, config.num_layers, num_slots, config.num_kv_heads, config.head_dim
        self._kv_cache = torch.empty(shape, device=network.device, dtype=network.dtype)

    def forward(
        self, input_ids: Tensor, metadata: AttentionMetadata, output_indices: Tensor | None = None
    ) -> Tensor:
        """Run input_ids [blocks, B], cache their keys and values, and return the final hidden states."""

        def attention(layer_index: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            # These are the layer's caches, which already hold this forward's context blocks.
            return self.kernels.paged_attention(queries, keys, values, metadata)

        cache = KVCache(self._kv_cache[0], self._kv_cache[1], metadata.slot_mapping)
        positions = metadata.positions.flatten()
        return self.network(input_ids.flatten(), positions, attention, output_indices, self.kernels, cache)


class PagedModelRunner(ModelRunner[PagedModel]):
    def __init__(self, model: PagedModel, max_num_seqs: int, max_num_tokens: int, use_graphs: bool) -> None:
        super().__init__(model, max_num_seqs, max_num_tokens)
        # The last block may exceed max_model_len by less than block_length <= max_model_len.
        max_pages = min(model.num_pages, -(-2 * self.model_config.max_model_len // PAGE_SIZE))
        # Graphs capture its address, so it is allocated once. The last row serves their padding.
        shape = max_num_seqs + 1, max_pages
        self._page_table = torch.full(shape, NULL_PAGE, dtype=torch.int32, device=self.device)
        self._graphs = CudaGraphRunner(model.forward) if use_graphs else None

    def create_scheduler(self, block_length: int) -> Scheduler:
        return PagedScheduler(
            self.max_num_seqs, self.model.num_pages, block_length, self.max_num_batched_tokens
        )

    def check_capacity(self, request: Request, max_new_tokens: int, decoding: Decoding) -> None:
        num_slots = count_cache_slots(request, max_new_tokens, decoding)
        check_cache_capacity(request, num_slots, self.model.num_pages * PAGE_SIZE)

    def prepare_forward(self, scheduled: SchedulerOutput, sequences: SequenceTable) -> Forward:
        seq_indices, starts, num_active, page_table = scheduled
        assert page_table is not None
        self._page_table[:-1, : page_table.shape[1]] = self._upload(page_table)
        metadata = AttentionMetadata(
            self.policy.decoding.block_length,
            self._upload(starts),
            self._upload(seq_indices),
            self._page_table,
        )
        context_ids = self._upload(sequences.get_tokens(seq_indices[num_active:], starts[num_active:]))

        def forward(block_tokens: Tensor, indices: Tensor) -> Tensor:
            input_ids = torch.cat([block_tokens, context_ids])
            if self._graphs and self._graphs.can_replay(input_ids):
                return self._graphs.replay(input_ids, metadata)[indices]
            return self.model.forward(input_ids, metadata, indices)

        return forward
