"""Allocation of KV cache pages to sequences, vectorized so that a step has no per-sequence loop."""

import numpy as np

NULL_PAGE = 0  # belongs to no sequence: the tokens that pad a CUDA graph read and write it


def expand_ranges(keys: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs (key, i) for i in range(start, start + count), for each key in order."""
    offsets = counts.cumsum() - counts
    return keys.repeat(counts), np.arange(counts.sum()) + (starts - offsets).repeat(counts)


def ensure_columns(table: np.ndarray, num_columns: int) -> np.ndarray:
    """`table` with at least `num_columns` columns. It grows by at least half, so reallocation is rare."""
    width = table.shape[1]
    return (
        table if num_columns <= width else np.pad(table, [(0, 0), (0, max(num_columns - width, width // 2))])
    )


class PageAllocator:
    def __init__(self, max_num_seqs: int, num_pages: int) -> None:
        self.num_pages = self._num_free = num_pages
        self.num_allocated = np.zeros(max_num_seqs, np.int64)
        self.page_table = np.zeros((max_num_seqs, 1), np.int32)  # a row is valid up to `num_allocated`
        # A stack, so that a lightly used cache reuses few pages and the rest never become resident.
        self._free_pages = np.arange(NULL_PAGE + num_pages, NULL_PAGE, -1, dtype=np.int32)

    def allocate(self, seq_indices: np.ndarray, total_pages: np.ndarray) -> None:
        self.page_table = ensure_columns(self.page_table, total_pages.max())
        allocated = self.num_allocated[seq_indices]
        rows, columns = expand_ranges(seq_indices, allocated, total_pages - allocated)
        self.page_table[rows, columns] = self._free_pages[self._num_free - len(rows) : self._num_free]
        self._num_free -= len(rows)
        self.num_allocated[seq_indices] = total_pages

    def free(self, seq_indices: np.ndarray) -> None:
        allocated = self.num_allocated[seq_indices]
        pages = self.page_table[expand_ranges(seq_indices, np.zeros_like(seq_indices), allocated)]
        self._free_pages[self._num_free : self._num_free + len(pages)] = pages
        self._num_free += len(pages)
        self.num_allocated[seq_indices] = 0
