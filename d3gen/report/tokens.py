"""A trajectory as the player and `show` need it: each position's text, step, confidence and edits."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from d3gen.errors import InputError
from d3gen.problems.tokenizer import load_recorded_tokenizer
from d3gen.records import Trajectory
from d3gen.run.storage.manifest import Manifest
from d3gen.run.storage.revisions import get_teacher_reference
from d3gen.utils.formatting import escape_controls


class Edit(msgspec.Struct):
    step: int
    old: str
    new: str


class Token(msgspec.Struct, array_like=True):
    id: int
    text: str  # after the last edit
    step: int
    confidence: float
    tail: bool  # decoded with the last block, after the end of the output
    edits: list[Edit]

    def get_text_after(self, steps: int) -> str | None:
        """What the position holds once this many steps have run: None while it is masked."""
        if self.step >= steps:
            return None
        return next((edit.old for edit in self.edits if edit.step >= steps), self.text)


class TokenDecoder:
    """Decodes tokens with the run's tokenizer. If that is unavailable it writes ids, and sets `warning`."""

    def __init__(self, manifest: Manifest, teacher_override: str | None = None) -> None:
        self.warning = ""
        self._tokenizer: Tokenizer | None = None
        try:
            prompt_tokenizer = load_recorded_tokenizer(
                get_teacher_reference(manifest, teacher_override), manifest.identity.tokenizer
            )
            self._tokenizer = prompt_tokenizer.hf_tokenizer.backend_tokenizer
        except InputError as error:
            self.warning = f"Tokens are shown as ids: {error}. Name the run's teacher with --tokenizer."

    def decode_tokens(self, trajectory: Trajectory) -> list[Token]:
        edits = defaultdict(list)
        for step, position, new, old in sorted(trajectory.edits + trajectory.tail_edits):
            edits[position].append(Edit(step, self._decode_token(old), self._decode_token(new)))
        positions = zip(
            trajectory.output_ids + trajectory.tail_ids,
            self._decode_sequence(trajectory.output_ids) + self._decode_sequence(trajectory.tail_ids),
            trajectory.step_map + trajectory.tail_step_map,
            trajectory.confidence + trajectory.tail_confidence,
            strict=False,
        )
        output_length = len(trajectory.output_ids)
        return [
            Token(id, text, step, round(confidence, 4), position >= output_length, edits[position])
            for position, (id, text, step, confidence) in enumerate(positions)
        ]

    def _decode_token(self, id: int) -> str:
        # A model's vocabulary is often padded beyond its tokenizer's.
        if self._tokenizer is None or not self._is_in_vocabulary(id):
            return f"[{id}]"
        return escape_controls(self._tokenizer.decode([id], skip_special_tokens=False))

    def _decode_sequence(self, ids: Sequence[int]) -> list[str]:
        """A character that spans several tokens goes to the last of them; the others are empty."""
        stream = DecodeStream(skip_special_tokens=False)
        texts = [
            escape_controls(stream.step(self._tokenizer, id) or "")
            if self._tokenizer and self._is_in_vocabulary(id)
            else self._decode_token(id)
            for id in ids
        ]
        if texts and not texts[-1]:  # the output ends inside a character
            texts[-1] = self._decode_token(ids[-1])
        return texts

    def _is_in_vocabulary(self, id: int) -> bool:
        return self._tokenizer is not None and 0 <= id < 2**32 and self._tokenizer.id_to_token(id) is not None
