"""Trajectories as training data, for `d3gen distill` or a trainer of your own."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from d3gen.config import format_flag
from d3gen.errors import InputError
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.provenance import hash_question
from d3gen.models.registry import FAMILIES
from d3gen.problems.tokenizer import PromptTokenizer, resolve_special_ids
from d3gen.records import compute_unmasking_ranks
from d3gen.run.selection import select_indices
from d3gen.training.packing import Collator, NoisedSequence
from d3gen.training.settings import DataSettings, Recipe
from d3gen.training.sources import TrainingRecord, TrajectorySource

_EDITING_ERROR = (
    "{} was decoded with editing. Its teacher unmasked tokens and replaced them later, and this loss "
    "teaches only unmasking: the student would learn to commit early and never to correct. "
    "Generate again without --editing-threshold"
)


@dataclass(frozen=True, slots=True)
class Example:
    # The prompt, the answer and the rest of its last block. With full attention, masks fill the canvas.
    token_ids: NDArray[np.int64]
    prompt_length: int
    ranks: NDArray[np.integer]  # for each decoded token, how many were unmasked before it


class _Row(NamedTuple):
    example: Example
    question_hash: str
    num_tokens: int
    num_steps: int
    pass_rate: float | None


class TrajectoryDataset(Dataset[Example]):
    """The accepted trajectories of run directories, Parquet exports and JSON Lines files, in memory."""

    def __init__(self, *paths: str | os.PathLike[str], settings: DataSettings | None = None) -> None:
        self.sources = [TrajectorySource(Path(path)) for path in paths]
        self.manifests = [source.manifest for source in self.sources if source.manifest]
        settings = settings or DataSettings.model_validate({})
        self._resolve_decoding(settings)
        self.excluded: Counter[str] = Counter()  # by cause
        rows = list(self._read_rows(settings))
        if len(self.sources) == 1 and (run := self.sources[0].run):
            problem_indices = run.kept_entries["idx"]
        else:
            first_seen: dict[str, int] = {}
            problem_indices = np.array(
                [first_seen.setdefault(row.question_hash, len(first_seen)) for row in rows]
            )
        tokens, steps, pass_rates = np.array([row[2:] for row in rows], float).reshape(-1, 3).T
        indices, dropped = select_indices(settings, problem_indices, tokens, steps, pass_rates)
        self.excluded.update(dropped)
        self._problem_indices = problem_indices[indices]
        self._examples = [rows[index].example for index in indices]
        self.question_hashes = [rows[index].question_hash for index in indices]

    def _read_rows(self, settings: DataSettings) -> Iterator[_Row]:
        needs_pass_rate = (settings.min_pass_rate, settings.max_pass_rate) != (None, None)
        earlier: set[int] = set()
        for source in self.sources:
            current = set()
            for row_number, record in enumerate(source.read_records(), 1):
                if record.reason not in ("correct", "unverified"):
                    self.excluded[record.reason] += 1
                    continue
                if needs_pass_rate and record.pass_rate is None and record.reason == "correct":
                    raise InputError(f"{source.path} has no pass rates; give the run or its Parquet export")
                example = self._create_example(record, f"row {row_number} of {source.path}")
                current.add(key := hash((example.token_ids.tobytes(), example.ranks.tobytes())))
                if key in earlier:
                    self.excluded["also in an earlier input"] += 1
                    continue
                num_steps = max(record.step_map + record.tail_step_map) + 1
                yield _Row(
                    example,
                    hash_question(record.question),
                    len(record.output_ids),
                    num_steps,
                    record.pass_rate,
                )
            earlier |= current
            if source.run and source.run.corrupt_records:
                self.excluded["corrupt"] += len(source.run.corrupt_records)

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        return self._examples[index]

    def _resolve_decoding(self, settings: DataSettings) -> None:
        """From the flags and the sources' manifests, which must agree, and else from the model."""
        family_names = {manifest.family.lower() for manifest in self.manifests}
        if len(family_names) > 1:
            raise InputError(f"the inputs come from different families: {', '.join(sorted(family_names))}")
        resolved: dict[str, Any] = {}
        for name in ("block_length", "mask_id"):
            values = {getattr(settings, name), *(manifest.settings[name] for manifest in self.manifests)} - {
                None
            }
            if len(values) > 1:
                raise InputError(f"the inputs and {format_flag(name)} disagree on {name}: {sorted(values)}")
            resolved[name] = next(iter(values), None)
        for source in self.sources:
            if source.manifest and source.manifest.settings["editing_threshold"] is not None:
                raise InputError(_EDITING_ERROR.format(source.path))

        if self.manifests:
            families = [family for family in FAMILIES.values() if family.name.lower() in family_names]
            if not families:
                raise InputError(f"the input's model family {self.manifests[0].family!r} is not supported")
            self.family = families[0]
        elif model := settings.model or settings.init:
            checkpoint = Checkpoint.open(model, weights=False)
            self.family, vocab_size = checkpoint.family, checkpoint.model_config.vocab_size
            resolved["block_length"] = resolved["block_length"] or checkpoint.block_length
            if resolved["mask_id"] is None:
                tokenizer = PromptTokenizer(checkpoint.directory)
                resolved["mask_id"], _ = resolve_special_ids(tokenizer, self.family, None, None, vocab_size)
        else:
            raise InputError(f"{self.sources[0].path} does not record its teacher; name it with --model")
        self.block_length: int = resolved["block_length"]
        self.mask_id: int = resolved["mask_id"]
        self.full_attention = not self.family.attention.uses_kv_cache

    def _create_example(self, record: TrainingRecord, location: str) -> Example:
        if record.edits:
            raise InputError(_EDITING_ERROR.format(location))
        prompt_length, decoded = len(record.prompt_ids), record.output_ids + record.tail_ids
        steps, confidence = record.step_map + record.tail_step_map, record.confidence + record.tail_confidence
        first_block_start = self.family.attention.get_first_block_start(prompt_length, self.block_length)
        offsets = np.arange(len(decoded)) + prompt_length - first_block_start
        error = f"{location} was not decoded in blocks of {self.block_length} (--block-length), or "
        if not 0 < len(decoded) == len(steps) == len(confidence) or (offsets[-1] + 1) % self.block_length:
            raise InputError(error + "does not record its last block in full")
        ranks, blocks = compute_unmasking_ranks(steps, confidence), offsets // self.block_length
        if (blocks[ranks] != blocks).any():
            raise InputError(error + "its step_map was altered")
        if self.full_attention:
            decoded += [self.mask_id] * (record.gen_length - len(decoded))
        return Example(np.array(record.prompt_ids + decoded, np.int64), prompt_length, ranks.astype(np.int32))

    def create_collator(self) -> Collator:
        return Collator(
            self.block_length, self.mask_id, self.full_attention, self.family.attention.logits_shift
        )

    def split(self, held_out: int, seed: int) -> tuple[list[int], list[int]]:
        """The indices of the examples to train on and to evaluate on. A problem's samples stay together."""
        problems = np.random.default_rng(seed).permutation(np.unique(self._problem_indices))
        if len(problems) < 2:
            raise InputError(
                f"the input has correct trajectories for {len(problems)} problems; "
                "distillation needs at least one to train on and one to hold out"
            )
        is_held_out = np.isin(self._problem_indices, problems[: min(held_out, max(1, len(problems) // 10))])
        return np.flatnonzero(~is_held_out).tolist(), np.flatnonzero(is_held_out).tolist()

    def compute_digest(self, vocab_size: int) -> str:
        """Also checks the token ids against `vocab_size`."""
        digest = hashlib.sha256()
        for example in self._examples:
            if example.token_ids.min() < 0 or max(example.token_ids.max(), self.mask_id) >= vocab_size:
                raise InputError(f"the input has token ids outside the model's vocabulary of {vocab_size:,}")
            digest.update(msgspec.json.encode([example.token_ids.tolist(), example.ranks.tolist()]))
        return digest.hexdigest()


def mask_example(
    example: Example,
    block_length: int | None,
    window: int,
    ratios: tuple[float, float],
    rng: np.random.Generator,
    use_trajectory: bool = True,
) -> NoisedSequence:
    """Mask one window in every block: as the teacher had it, and its complement in a second copy.

    Text before a window is clean. Text after it is masked, and has no loss. Without `use_trajectory`,
    the window has as many masks as the teacher's, at random positions.
    A `block_length` of None is for full attention: one window in the whole answer.
    """
    length, prompt_length = len(example.token_ids), example.prompt_length
    [control_rng] = rng.spawn(1)  # so that both kinds of mask draw the same windows and ratios
    masked, scored = np.zeros((2, 2, length), bool)
    spans = [(prompt_length, prompt_length + len(example.ranks))]
    if block_length:
        blocks = range(prompt_length - prompt_length % block_length, length, block_length)
        spans = [(max(block, prompt_length), block + block_length) for block in blocks]
    for first, end in spans:
        start = first + window * int(rng.integers(-(-(end - first) // window)))
        stop = min(start + window, end)
        num_revealed = int((1 - rng.uniform(*ratios)) * (stop - start))
        offset = start - prompt_length  # the teacher's state `num_revealed` tokens after the window's start
        window_mask = example.ranks[offset : stop - prompt_length] >= offset + num_revealed
        if not use_trajectory:
            control_rng.shuffle(window_mask)
        masked[:, start:stop] = scored[:, start:stop] = window_mask, ~window_mask
        masked[:, stop:end] = True
    return NoisedSequence(example.token_ids, masked, scored)


class Curriculum(Dataset[NoisedSequence]):
    """All `length` sequences of a training run, shuffled and masked: read it once, in order.

    Item i depends on the seed and i alone, so a resume or another world size sees the same data.
    """

    def __init__(
        self, dataset: TrajectoryDataset, indices: Sequence[int], length: int, recipe: Recipe
    ) -> None:
        self.dataset, self.indices, self.length, self.recipe = dataset, indices, length, recipe

    def __len__(self) -> int:
        return self.length

    def get_schedule(self, item: int) -> tuple[int, float]:
        """The window's width and the floor of the mask ratio."""
        recipe, progress = self.recipe, item / max(1, self.length - 1)
        fraction = recipe.first_window + progress * (1 - recipe.first_window)
        floor = recipe.min_mask_ratio + progress * (recipe.max_mask_ratio - recipe.min_mask_ratio)
        return max(1, round(fraction * self.dataset.block_length)), min(floor, recipe.max_mask_ratio)

    def __getitem__(self, item: int) -> NoisedSequence:
        if not 0 <= item < self.length:
            raise IndexError(item)
        recipe = self.recipe
        epoch, offset = divmod(item, len(self.indices))
        example = self.dataset[self.indices[_get_permutation(len(self.indices), recipe.seed, epoch)[offset]]]
        window, floor = self.get_schedule(item)
        rng = np.random.default_rng([recipe.seed, 1, item])
        ratios, use_trajectory = (floor, recipe.max_mask_ratio), recipe.masks == "trajectory"
        block_length = None if self.dataset.full_attention else self.dataset.block_length
        return mask_example(example, block_length, window, ratios, rng, use_trajectory)


def build_eval_sequences(dataset: TrajectoryDataset, indices: Sequence[int]) -> list[NoisedSequence]:
    """Whole blocks in the teacher's order, at any ratio. No recipe changes them, so losses compare."""
    rng = np.random.default_rng(0)
    window, block_length = dataset.block_length, None if dataset.full_attention else dataset.block_length
    return [mask_example(dataset[index], block_length, window, (0, 1), rng) for index in indices]


@lru_cache(maxsize=2)
def _get_permutation(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 2, epoch]).permutation(count)
