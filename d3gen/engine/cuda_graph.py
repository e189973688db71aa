"""CUDA graphs for small forwards, where launching the kernels would take longer than running them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from d3gen.errors import Stopped
from d3gen.kernels.metadata import AttentionMetadata

# In tokens. Up to the last size a 16B MoE is bound by reading its weights, so padding is nearly free.
CUDA_GRAPH_CAPTURE_SIZES = (32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)


class CapturedGraph(NamedTuple):
    replay: Callable[[], None]
    input_ids: Tensor
    metadata: AttentionMetadata
    hidden_states: Tensor


class CudaGraphRunner:
    """Captures each size on first use. All graphs share a memory pool, since only one runs at a time."""

    def __init__(self, forward: Callable[[Tensor, AttentionMetadata], Tensor]) -> None:
        self._forward = forward
        self._graphs: dict[tuple[int, int], CapturedGraph] = {}
        self._pool = GraphPool()

    def can_replay(self, input_ids: Tensor) -> bool:
        return input_ids.numel() <= CUDA_GRAPH_CAPTURE_SIZES[-1]

    def replay(self, input_ids: Tensor, metadata: AttentionMetadata) -> Tensor:
        """The hidden states of every token, then of the padding. Valid until the next call."""
        num_tokens = next(size for size in CUDA_GRAPH_CAPTURE_SIZES if size >= input_ids.numel())
        shape = num_tokens // metadata.block_length, metadata.block_length
        if graph := self._graphs.get(shape):
            _copy_inputs(graph.input_ids, graph.metadata, input_ids, metadata)
            graph.replay()
        else:
            graph = self._graphs[shape] = self._capture(shape, input_ids, metadata)
        return graph.hidden_states

    def _capture(
        self, shape: tuple[int, int], input_ids: Tensor, metadata: AttentionMetadata
    ) -> CapturedGraph:
        static_ids = input_ids.new_zeros(shape)
        static = replace(
            metadata, block_starts=input_ids.new_zeros(shape[0]), seq_indices=input_ids.new_zeros(shape[0])
        )
        _copy_inputs(static_ids, static, input_ids, metadata)

        def forward() -> Tensor:
            # A copy, so that the metadata's cached properties are computed inside the graph.
            return self._forward(static_ids, replace(static))

        # This compiles the kernels, which a capture cannot. Repeating a forward stores the same keys again.
        expected = forward()
        replay, hidden_states = self._pool.capture(forward)
        replay()
        unpadded = slice(input_ids.numel())
        if not torch.allclose(hidden_states[unpadded], expected[unpadded], 0.02, 0.02, equal_nan=True):
            raise Stopped(f"a CUDA graph of {shape[0]} blocks differs from the same forward in eager mode")
        return CapturedGraph(replay, static_ids, static, hidden_states)


def _copy_inputs(
    static_ids: Tensor, static: AttentionMetadata, input_ids: Tensor, metadata: AttentionMetadata
) -> None:
    """Padding blocks use the page table's last row, which holds the null page."""
    count = len(input_ids)
    static_ids[:count], static.block_starts[:count] = input_ids, metadata.block_starts
    static.seq_indices[:count] = metadata.seq_indices
    static.block_starts[count:].zero_()
    static.seq_indices[count:].fill_(len(static.page_table) - 1)


class GraphPool:
    def __init__(self) -> None:
        self._handle = torch.cuda.graph_pool_handle()

    def capture(self, forward: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._handle, capture_error_mode="thread_local"):
            output = forward()
        return graph.replay, output
