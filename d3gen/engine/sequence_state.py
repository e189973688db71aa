"""The state of the running sequences: their active blocks, and the host's record of all other tokens."""

import hashlib
from typing import Any

import numpy as np

from d3gen.engine.page_allocator import ensure_columns
from d3gen.records import Decoding, Finish, Request, SharedPrefix, Trajectory

MASKED, PROMPT_TOKEN = -1, -2  # in `step_map`; a prompt token may have the mask's id
NOT_EDITED = -1  # in `replaced`
RUNNING, FINISHED, NON_FINITE = range(3)  # in `status`

_NUM_SCALARS = 8


class BlockState:
    """Named views of one int64 table with a row per active block, which moves between devices in one copy."""

    def __init__(self, table: Any) -> None:
        self.table = table  # a tensor on the device, an array on the host
        length = (table.shape[1] - _NUM_SCALARS) // 4
        vectors = [table[:, index * length : (index + 1) * length] for index in range(4)]
        scalars = table[:, 4 * length :]
        # [n, B]
        self.tokens = vectors[0]
        self.step_map = vectors[1]
        self.confidence = vectors[2].view(float)
        self.replaced = vectors[3]  # the token that the latest step's edit replaced
        # [n]
        self.start = scalars[:, 0]  # the position of the block's first token
        self.step = scalars[:, 1]  # steps that the sequence has taken
        self.block_step = scalars[:, 2]  # of those, in this block
        self.post_steps = scalars[:, 3]  # of those, with no mask left
        self.seed = scalars[:, 4]
        self.temperature = scalars[:, 5].view(float)
        self.status = scalars[:, 6]
        self.diverged = scalars[:, 7]  # see `retry_prefix`

    @staticmethod
    def get_num_columns(block_length: int) -> int:
        return 4 * block_length + _NUM_SCALARS

    def count_unmasked(self) -> int:
        """Tokens that the latest step unmasked."""
        return int((self.step_map == self.step[:, None] - 1).sum())


class SequenceTable:
    """The prompt and the finished blocks of each sequence, by `seq_index`."""

    def __init__(self, max_num_seqs: int, decoding: Decoding) -> None:
        self._decoding = decoding
        self._offsets = np.arange(decoding.block_length)
        self._requests: dict[int, Request] = {}
        self._edits: dict[int, list[list[int]]] = {}
        self.temperature = np.zeros(max_num_seqs)
        self._steps, self._seed, self._prompt_length, self.max_len = np.zeros((4, max_num_seqs), np.int64)
        # [max_num_seqs, positions]
        self.tokens = np.zeros((max_num_seqs, 0), np.int32)
        self._step_map = np.zeros((max_num_seqs, 0), np.int32)
        self._confidence = np.zeros((max_num_seqs, 0), np.float32)

    def add_request(self, seq_index: int, request: Request, max_new_tokens: int) -> None:
        length = len(request.prompt_ids)
        self.tokens, self._step_map, self._confidence = (
            ensure_columns(table, length + max_new_tokens + len(self._offsets))
            for table in (self.tokens, self._step_map, self._confidence)
        )
        self.tokens[seq_index, :length], self._step_map[seq_index, :length] = (
            request.prompt_ids,
            PROMPT_TOKEN,
        )
        output = seq_index, slice(length, length + max_new_tokens + len(self._offsets))
        self.tokens[output], self._step_map[output] = self._decoding.mask_id, MASKED
        self._prompt_length[seq_index], self.max_len[seq_index] = length, length + max_new_tokens
        self._steps[seq_index], self.temperature[seq_index] = 0, request.temperature
        self._seed[seq_index] = derive_seed(self._decoding.seed, request.key)
        self._requests[seq_index], self._edits[seq_index] = request, []

    def restore_prefix(self, seq_index: int, prefix: SharedPrefix) -> int:
        """Set a new sequence to its state after the shared steps, which must not be all of the steps.

        Returns a position in the block that the next step denoises.
        """
        source, num_steps = prefix
        tokens = np.array(source.output_ids + source.tail_ids)
        step_map = np.array(source.step_map + source.tail_step_map)
        edits = sorted(source.edits + source.tail_edits)
        for step, position, _, old_token in reversed(edits):
            if step >= num_steps:
                tokens[position] = old_token
        shared = np.flatnonzero(step_map < num_steps)
        output = seq_index, self._prompt_length[seq_index] + shared
        self.tokens[output], self._step_map[output] = tokens[shared], step_map[shared]
        # Rounding the restored fp32 values to eight decimals again gives the same decimals.
        self._confidence[output] = np.array(source.confidence + source.tail_confidence)[shared]
        self._steps[seq_index] = num_steps
        self._edits[seq_index] = [edit for edit in edits if edit[0] < num_steps]
        # A block's first step always unmasks a token, so this block has begun by step `num_steps`.
        return int(self._prompt_length[seq_index] + np.flatnonzero(step_map <= num_steps)[-1])

    def get_tokens(self, seq_indices: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """[n, B]"""
        return self.tokens[seq_indices[:, None], starts[:, None] + self._offsets]

    def create_blocks(self, seq_indices: np.ndarray, starts: np.ndarray) -> BlockState:
        """Blocks that become active: new ones, or those that a shared prefix ends in."""
        blocks = BlockState(np.zeros((len(starts), BlockState.get_num_columns(len(self._offsets))), np.int64))
        positions = seq_indices[:, None], starts[:, None] + self._offsets
        blocks.tokens[:], blocks.step_map[:] = self.tokens[positions], self._step_map[positions]
        blocks.confidence[:] = self._confidence[positions]
        blocks.start[:], blocks.step[:] = starts, self._steps[seq_indices]
        first_step = np.where(blocks.step_map >= 0, blocks.step_map, blocks.step[:, None]).min(1)
        blocks.block_step[:] = blocks.step - first_step
        blocks.post_steps[:] = (blocks.step_map != MASKED).all(1) * (blocks.step - 1 - blocks.step_map.max(1))
        blocks.seed[:], blocks.temperature[:] = self._seed[seq_indices], self.temperature[seq_indices]
        return blocks

    def record_step(
        self, seq_indices: np.ndarray, blocks: BlockState
    ) -> tuple[np.ndarray, dict[int, tuple[Request, Trajectory]]]:
        """Returns the sequences that advance to their next block, and by index those that finished."""
        self._steps[seq_indices] = blocks.step
        if self._decoding.editing:
            self._record_edits(seq_indices, blocks)
        is_complete = blocks.status == FINISHED
        complete, starts = seq_indices[is_complete], blocks.start[is_complete]
        is_last = self._store_blocks(complete, BlockState(blocks.table[is_complete]))
        last_blocks = zip(complete[is_last].tolist(), starts[is_last].tolist(), strict=True)
        finished = {index: self._build_trajectory(index, start) for index, start in last_blocks}
        for index in seq_indices[blocks.status == NON_FINITE].tolist():
            finished[index] = create_failed_trajectory("non_finite", int(self._steps[index]))
        return complete[~is_last], {index: (self._requests.pop(index), finished[index]) for index in finished}

    def _record_edits(self, seq_indices: np.ndarray, blocks: BlockState) -> None:
        rows, offsets = edited = np.nonzero(blocks.replaced != NOT_EDITED)
        positions = blocks.start[rows] + offsets - self._prompt_length[seq_indices[rows]]
        columns = [blocks.step[rows] - 1, positions, blocks.tokens[edited], blocks.replaced[edited]]
        for index, edit in zip(seq_indices[rows].tolist(), np.stack(columns, 1).tolist(), strict=True):
            self._edits[index].append(edit)

    def _store_blocks(self, seq_indices: np.ndarray, blocks: BlockState) -> np.ndarray:
        """Store complete blocks. Returns which of them end their sequences."""
        positions = blocks.start[:, None] + self._offsets
        self.tokens[seq_indices[:, None], positions] = blocks.tokens
        self._step_map[seq_indices[:, None], positions] = blocks.step_map
        self._confidence[seq_indices[:, None], positions] = blocks.confidence
        is_stop = np.isin(blocks.tokens, list(self._decoding.eos_ids)) & (blocks.step_map >= 0)
        stops = is_stop.any(1) & (not self._decoding.full_canvas)
        return stops | (positions[:, -1] + 1 >= self.max_len[seq_indices])

    def _build_trajectory(self, seq_index: int, last_start: int) -> Trajectory:
        """Truncate after the first stop token, or at the length limit. The remainder is the tail."""
        output = seq_index, slice(self._prompt_length[seq_index], last_start + len(self._offsets))
        ids, step_map = self.tokens[output].tolist(), self._step_map[output].tolist()
        # Eight decimals distinguish fp32 values above 1/8, in half the digits that a double would print.
        confidence = self._confidence[output].astype(float).round(8).tolist()
        max_new_tokens = int(self.max_len[seq_index] - self._prompt_length[seq_index])
        stops = [ids.index(stop) + 1 for stop in self._decoding.eos_ids if stop in ids[:max_new_tokens]]
        end = min(stops, default=max_new_tokens)
        return Trajectory(
            output_ids=ids[:end],
            step_map=step_map[:end],
            confidence=confidence[:end],
            edits=[edit for edit in self._edits[seq_index] if edit[1] < end],
            steps=int(self._steps[seq_index]),
            finish="eos" if stops else "length",
            tail_ids=ids[end:],
            tail_step_map=step_map[end:],
            tail_confidence=confidence[end:],
            tail_edits=[edit for edit in self._edits[seq_index] if edit[1] >= end],
        )


def derive_seed(seed: int, key: tuple[int, int, int]) -> int:
    """The signed 64-bit seed of one request's random numbers."""
    text = ",".join(str(int(value)) for value in (seed, *key))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def get_max_new_tokens(request: Request, decoding: Decoding, max_model_len: int) -> int:
    """Below 1 if the prompt is too long for the model."""
    return min(request.gen_length or decoding.gen_length, max_model_len - len(request.prompt_ids))


def count_cache_slots(request: Request, max_new_tokens: int, decoding: Decoding) -> int:
    """For the prompt and the longest output, in complete blocks."""
    return -(-(len(request.prompt_ids) + max_new_tokens) // decoding.block_length) * decoding.block_length


def create_failed_trajectory(finish: Finish, steps: int = 0) -> Trajectory:
    fields = "output_ids", "step_map", "confidence", "edits", "tail_ids", "tail_step_map", "tail_confidence"
    return Trajectory(steps=steps, finish=finish, **{field: [] for field in fields})
