"""The sample of trajectories that a page can play."""

from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

import msgspec
import numpy as np

from d3gen.records import Attempt
from d3gen.report.tokens import TokenDecoder
from d3gen.run.reading import Entries, Run
from d3gen.run.storage.outcomes import REASON_CODES
from d3gen.utils.formatting import escape_controls

MAX_ATTEMPTS = 24
MAX_RECORD_BYTES = 500_000  # of the sampled lines; the page takes two to three times as much
MAX_CHARACTERS = 4000  # of a question or an answer


@dataclass(frozen=True)
class Player:
    attempts: list[dict[str, Any]]
    note: str


def build_player(run: Run, decoder: TokenDecoder) -> Player | None:
    attempts = sorted(
        run.read_records(_sample_entries(run.entries)), key=lambda attempt: not attempt.is_correct
    )
    note = f"{len(attempts)} of {len(run.entries):,} attempts. Point at a token for its details."
    stop_ids = run.manifest.settings["eos_ids"] or []
    return (
        Player([_serialize_attempt(attempt, decoder, stop_ids) for attempt in attempts], note)
        if attempts
        else None
    )


def _sample_entries(entries: Entries) -> Entries:
    """Correct and failed attempts alternate, and so do the failure reasons. Each is spread over the input."""

    def sample_indices(code: int) -> list[int]:
        indices = np.flatnonzero(entries["reason"] == code)
        return [int(group[0]) for group in np.array_split(indices, MAX_ATTEMPTS) if len(group)]

    def interleave(*lists: list[int]) -> list[int]:
        return [index for index in chain(*zip_longest(*lists)) if index is not None]

    shuffled = {
        reason: np.random.default_rng(0).permutation(sample_indices(REASON_CODES[reason])).tolist()
        for reason in REASON_CODES
    }
    order = interleave(shuffled.pop("correct"), interleave(*shuffled.values()))[:MAX_ATTEMPTS]
    sizes = np.cumsum(entries["length"][order])
    return entries[sorted(order[: max(2, int((sizes <= MAX_RECORD_BYTES).sum()))])]


def _serialize_attempt(attempt: Attempt, decoder: TokenDecoder, stop_ids: list[int]) -> dict[str, Any]:
    tokens = decoder.decode_tokens(attempt)
    for token in tokens:
        if token.tail and token.id in stop_ids:
            token.text = "·"  # decoded, a block of them is longer than the answer
    sample = f" · sample {attempt.sample}" if attempt.sample else ""
    problem_id = _truncate_text(attempt.id, 40)
    answer, expected = (_truncate_text(text or "none") for text in (attempt.llm_answer, attempt.gt_answer))
    return {
        "label": f"{attempt.reason} · id {problem_id}{sample} · pass {attempt.attempt + 1}",
        "reason": attempt.reason,
        "question": _truncate_text(attempt.question),
        "answers": f"answer {answer} · ground truth {expected} · temperature {attempt.temperature:g}",
        "steps": attempt.steps,
        "tokens": msgspec.to_builtins(tokens),
    }


def _truncate_text(text: str, max_length: int = MAX_CHARACTERS) -> str:
    return escape_controls(text if len(text) <= max_length else text[:max_length] + "…")
