"""The unmasking policy: one denoising step on a batch of active blocks, for every model and engine."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from d3gen.engine.sampler import generate_uniform
from d3gen.engine.sequence_state import FINISHED, MASKED, NON_FINITE, NOT_EDITED, PROMPT_TOKEN, BlockState
from d3gen.models.config import ModelFamily
from d3gen.records import Decoding


@dataclass(frozen=True)
class UnmaskingPolicy:
    decoding: Decoding
    family: ModelFamily

    def __post_init__(self) -> None:
        self.family.check_decoding(self.decoding)

    @property
    def needs_entropy(self) -> bool:
        return self.family.threshold_rule == "entropy"

    def get_logits_mask(self, blocks: BlockState) -> Any:
        """[n, B]: the positions whose logits the next step needs."""
        return blocks.step_map != PROMPT_TOKEN if self.decoding.editing else blocks.step_map == MASKED

    def get_sampling_inputs(self, blocks: BlockState, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The temperature and the uniform number at `indices` of the n * B positions."""
        block, offset = indices // self.decoding.block_length, indices % self.decoding.block_length
        uniform = generate_uniform(blocks.seed[block], blocks.step[block], blocks.start[block] + offset)
        return blocks.temperature[block].float(), uniform

    def apply_step(self, blocks: BlockState, indices: Tensor, sampled: tuple[Tensor, ...]) -> None:
        """Update `blocks` in place. `sampled` is `sample_in_chunks`' result at `indices`."""
        candidate, confidence, *entropy = (  # [n, B]
            values.new_zeros(blocks.tokens.shape).put_(indices, values) for values in sampled
        )
        decoding = self.decoding
        masked = blocks.step_map == MASKED
        is_non_finite = (self.get_logits_mask(blocks) & confidence.isnan()).any(1)

        # Unmask the top-k masks and all others that pass the threshold. Ties go to the lowest position.
        score = -entropy[0] if self.needs_entropy else confidence
        order = score.where(masked, -torch.inf).argsort(dim=1, descending=True, stable=True)
        ranks = torch.arange(order.shape[1], device=order.device).expand_as(order)
        in_top_k = torch.empty_like(masked).scatter_(1, order, ranks < self._get_num_transfer_tokens(blocks))
        unmasked = masked & (in_top_k | self._passes_threshold(score))
        finished = (masked == unmasked).all(1)

        changed = unmasked
        if decoding.editing_threshold is not None:
            differs = (blocks.step_map >= 0) & (candidate != blocks.tokens)
            edited = differs & (confidence > decoding.editing_threshold)
            changed = unmasked | edited
            blocks.replaced[:] = blocks.tokens.where(edited, NOT_EDITED)
            blocks.post_steps += ~masked.any(1)
            finished &= ~changed.any(1) | (blocks.post_steps >= decoding.max_post_steps)

        blocks.tokens[:] = candidate.where(changed, blocks.tokens)
        blocks.step_map[:] = blocks.step[:, None].where(unmasked, blocks.step_map)
        blocks.confidence[:] = confidence.where(unmasked, blocks.confidence)
        blocks.step += 1
        blocks.block_step += 1
        blocks.status[:] = torch.where(is_non_finite, NON_FINITE, finished * FINISHED)

    def _passes_threshold(self, score: Tensor) -> Tensor | bool:
        threshold = self.decoding.entropy_threshold if self.needs_entropy else self.decoding.threshold
        if threshold is None:
            return False
        if self.family.threshold_rule == "at_least":
            return score >= threshold
        return score > (-threshold if self.needs_entropy else threshold)

    def _get_num_transfer_tokens(self, blocks: BlockState) -> Any:
        decoding = self.decoding
        if decoding.editing:
            return decoding.num_to_transfer
        if self.family.threshold_rule == "at_least" and decoding.threshold is not None:
            return 1
        steps = decoding.steps or decoding.block_length
        steps = min(steps, decoding.gen_length) if self.family.clamps_steps else steps
        quotient, remainder = divmod(decoding.block_length, steps)
        return quotient + (blocks.block_step[:, None] < remainder)
