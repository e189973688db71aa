"""The order of a run's problems, which gives each its `idx`.

A segment is the set of rows that one launch added, as a bitmap for each source. Each segment is ordered on
its own and follows the earlier ones, so rows that are added later never change an existing `idx`.
"""

import base64
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Indices = NDArray[np.int64]
type Segment = list[str]  # for each source, `encode_bitmap` of row indices


def encode_bitmap(indices: ArrayLike) -> str:
    bits = np.bincount(np.asarray(indices, np.int64)).astype(bool)
    return base64.b64encode(zlib.compress(np.packbits(bits).tobytes())).decode()


def decode_bitmap(text: str) -> Indices:
    return np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)))


def compute_shuffle_keys(row_indices: ArrayLike, source_index: int, seed: int) -> NDArray[np.uint64]:
    """A hash of (seed, source, row). Unlike a generator's stream, it is the same in every NumPy release."""
    keys = np.full(np.shape(row_indices), seed, np.uint64)
    for value in (row_indices, source_index):
        keys = _mix_bits(_mix_bits(keys) ^ np.asarray(value, np.uint64))
    return keys


def _mix_bits(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One SplitMix64 step."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


def order_segment(
    segment: Segment, weights: Sequence[float | None], seed: int | None
) -> tuple[Indices, Indices]:
    """(source indices, row indices) in run order. A seed shuffles; any weight interleaves the sources."""
    row_indices, sort_keys = [], []
    for source_index, (bitmap, weight) in enumerate(zip(segment, weights, strict=True)):
        rows = decode_bitmap(bitmap)
        keys: NDArray[np.generic] = np.zeros(len(rows))
        if seed is not None:
            keys = compute_shuffle_keys(rows, source_index, seed)
            order = np.argsort(keys, kind="stable")
            rows, keys = rows[order], keys[order]
        if any(weights):  # every prefix then has the weights' proportions, until a source runs out
            keys = (np.arange(len(rows)) + 0.5) / (weight or 1)
        row_indices.append(rows)
        sort_keys.append(keys)
    order = np.argsort(np.concatenate(sort_keys), kind="stable")
    source_indices = np.repeat(np.arange(len(segment)), [len(rows) for rows in row_indices])
    return source_indices[order], np.concatenate(row_indices)[order]
