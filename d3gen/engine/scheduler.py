"""Selects the blocks of the next forward. It handles integers only: no token ids and no tensors.

A sequence's *active* block is the one being denoised. The blocks before it are final, and those not yet in
the KV cache are *context* blocks. Prefill, the commit of a finished block and recomputation after a
preemption all run context blocks.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from d3gen.engine.page_allocator import PageAllocator, expand_ranges
from d3gen.kernels import PAGE_SIZE


class SchedulerOutput(NamedTuple):
    """The blocks of one forward: `num_active` active blocks, then the context blocks."""

    seq_indices: np.ndarray
    starts: np.ndarray
    num_active: int
    page_table: np.ndarray | None = None  # [max_num_seqs, pages]


class Scheduler(ABC):
    def __init__(self, max_num_seqs: int, block_length: int, max_num_tokens: int) -> None:
        self.free_seq_indices = list(reversed(range(max_num_seqs)))
        self.block_start = np.zeros(max_num_seqs, np.int64)  # of the active block
        self._max_len = np.zeros(max_num_seqs, np.int64)  # the prompt and the longest output
        self._running = np.zeros(0, np.int64)  # in arrival order
        self._block_length, self._max_num_tokens = block_length, max_num_tokens

    def __len__(self) -> int:
        return len(self._running)

    def add_request(self, block_start: int, max_len: int = 0) -> int:
        seq_index = self.free_seq_indices.pop()
        self.block_start[seq_index], self._max_len[seq_index] = block_start, max_len
        self._running = np.append(self._running, seq_index)
        return seq_index

    def advance_blocks(self, seq_indices: np.ndarray) -> None:
        self.block_start[seq_indices] += self._block_length

    def free_requests(self, seq_indices: np.ndarray) -> None:
        self._running = self._running[~np.isin(self._running, seq_indices)]
        self.free_seq_indices += seq_indices.tolist()

    @abstractmethod
    def schedule(self) -> SchedulerOutput: ...


class PagedScheduler(Scheduler):
    def __init__(self, max_num_seqs: int, num_pages: int, block_length: int, max_num_tokens: int) -> None:
        super().__init__(max_num_seqs, block_length, max_num_tokens)
        self.allocator = PageAllocator(max_num_seqs, num_pages)
        self._num_cached = np.zeros(max_num_seqs, np.int64)  # final tokens in the cache; <= block_start
        self._max_num_blocks = max(1, max_num_tokens // block_length)

    def free_requests(self, seq_indices: np.ndarray) -> None:
        self._preempt(seq_indices)
        super().free_requests(seq_indices)

    def schedule(self) -> SchedulerOutput:
        """Fill the token budget in arrival order. A long prompt is prefilled over several forwards."""
        running, length = self._allocate_pages(), self._block_length
        num_uncached = (self.block_start[running] - self._num_cached[running]) // length
        budget = self._max_num_blocks - ((num_uncached + 1).cumsum() - (num_uncached + 1))
        num_context = budget.clip(0, num_uncached)
        active = running[budget > num_uncached]
        context, block_indices = expand_ranges(running, self._num_cached[running] // length, num_context)
        self._num_cached[running] += num_context * length
        starts = np.concatenate([self.block_start[active], block_indices * length])
        page_table = self.allocator.page_table[:, : self.allocator.num_allocated.max()]
        return SchedulerOutput(np.concatenate([active, context]), starts, len(active), page_table)

    def _allocate_pages(self) -> np.ndarray:
        """Allocate in arrival order. Preempt the sequences that do not fit; they keep their token ids."""
        running = self._running
        num_pages = (self.block_start[running] + self._block_length + PAGE_SIZE - 1) // PAGE_SIZE
        # A new request must leave one free page per older request, or it would soon be preempted.
        headroom = np.where(self.allocator.num_allocated[running] == 0, np.arange(len(running)), 0)
        count = np.logical_and.accumulate(num_pages.cumsum() + headroom <= self.allocator.num_pages).sum()
        self._preempt(running[count:])
        self.allocator.allocate(running[:count], num_pages[:count])
        return running[:count]

    def _preempt(self, seq_indices: np.ndarray) -> None:
        self.allocator.free(seq_indices)
        self._num_cached[seq_indices] = 0
