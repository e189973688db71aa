"""The JSON schema of `d3gen doctor`, and its text form."""

from textwrap import indent
from typing import Literal

import msgspec

from d3gen.records import Finish, Reason
from d3gen.utils.formatting import escape_controls


class CheckResult(msgspec.Struct, frozen=True, rename={"message": "found"}):
    topic: str
    status: Literal["ok", "warning", "problem"]  # only a problem prevents a job
    message: str
    advice: str | None = None  # None if the check passed, or `message` includes the remedy


class Completion(msgspec.Struct, rename={"num_tokens": "tokens", "ground_truth": "gold"}):
    question: str
    text: str  # with special tokens
    finish: Finish
    num_tokens: int
    steps: int
    answer: str | None
    ground_truth: str | None
    reason: Reason


class SmokeTestResult(msgspec.Struct, rename={"token_strings": "spellings", "completions": "decodes"}):
    prompt: str  # of the first problem, with the chat template applied
    prompt_ids: list[int]
    mask_id: int
    eos_ids: list[int]
    token_strings: dict[int, str]  # of mask_id and eos_ids
    completions: list[Completion]
    accuracy: float  # percent
    tokens_per_forward: float


def format_result(result: CheckResult | SmokeTestResult) -> str:
    if isinstance(result, SmokeTestResult):
        return escape_controls(_format_smoke_test(result))
    advice = f"\n{'':<19}{result.advice}" if result.advice else ""
    return escape_controls(f"{result.status:<9}{result.topic:<10}{result.message}{advice}")


def _quote_text(text: str) -> str:
    """Prefix every line, so that model output cannot be mistaken for a check result."""
    return indent(text, "  | ", lambda line: True)


def _format_smoke_test(result: SmokeTestResult) -> str:
    mask, *stops = (f"{token} {result.token_strings[token]}" for token in (result.mask_id, *result.eos_ids))
    lines = [
        f"\nSpecial ids: mask {mask}; stop {', '.join(stops)}",
        f"First prompt, {len(result.prompt_ids)} tokens:\n{_quote_text(result.prompt)}",
    ]
    for index, completion in enumerate(result.completions, 1):
        answer = " ".join((completion.answer or "none").split())
        lines += [
            f"\n{index}. {completion.question}\n{_quote_text(completion.text)}",
            f"  {completion.reason}: answer {answer}, ground truth {completion.ground_truth}; "
            f"finish {completion.finish}, {completion.num_tokens} tokens in {completion.steps} steps",
        ]
    return "\n".join(lines) + "\n"
