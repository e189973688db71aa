"""The outcome of every attempt so far, and the retry policy that derives the pending attempts from it."""

from typing import get_args

import numpy as np
from numpy.typing import NDArray

from d3gen.problems.ordering import decode_bitmap
from d3gen.records import Reason
from d3gen.run.storage.manifest import Manifest

REASONS: tuple[Reason, ...] = get_args(Reason)
REASON_CODES = {reason: code for code, reason in enumerate(REASONS)}
ACCEPTED_CODES = [REASON_CODES["correct"], REASON_CODES["unverified"]]
MISSING = len(REASONS)  # the code of an attempt that has not been made
DONE = -1  # in place of the next attempt's index


class OutcomeTable:
    def __init__(self, manifest: Manifest) -> None:
        config, num_rows = manifest.attempt_config, manifest.input.rows
        # [idx, sample, attempt]: one of REASON_CODES, or MISSING
        self.codes = np.full((num_rows, config.samples, len(config.temperatures)), MISSING, np.uint8)
        self.is_selected = np.ones(num_rows, bool)  # [idx]: a problem of this run
        if manifest.input.unselected is None:
            self.is_selected[[row.idx for row in manifest.input.skipped if row.idx < num_rows]] = False
        else:
            self.is_selected[decode_bitmap(manifest.input.unselected)] = False
        self.is_selected = self.select_rows(config.shard)
        self.is_retried = np.isin(np.arange(MISSING + 1), [REASON_CODES[name] for name in config.retry_on])

    def get_next_attempt(self, codes: NDArray[np.uint8]) -> NDArray[np.intp]:
        """Along the last axis: the first missing attempt that only retried failures precede, or DONE."""
        first = (~self.is_retried[codes]).argmax(-1)
        return np.where(np.take_along_axis(codes, first[..., None], -1)[..., 0] == MISSING, first, DONE)

    def select_rows(self, shard: str | None) -> NDArray[np.bool_]:
        shard_index, num_shards = map(int, (shard or "0/1").split("/"))
        return self.is_selected & (np.arange(len(self.is_selected)) % num_shards == shard_index)

    def get_pending(self, shard: str | None = None) -> NDArray[np.intp]:
        """[n, 2]: each (idx, sample) that has an attempt left, in input order."""
        return np.argwhere((self.get_next_attempt(self.codes) != DONE) & self.select_rows(shard)[:, None])

    def contains(self, idx: NDArray, sample: NDArray, attempt: NDArray) -> NDArray[np.bool_]:
        """Whether the run has each of these attempts."""
        _, num_samples, num_attempts = self.codes.shape
        return (
            np.append(self.is_selected, False).take(idx, mode="clip")
            & (sample < num_samples)
            & (attempt < num_attempts)
        )
