"""Detects a part of the problem in a column whose name is not recognised, from the first rows of a source."""

import re
from collections import Counter
from typing import Any

from d3gen.errors import InputError
from d3gen.problems import fields
from d3gen.records import Problem

_IMAGE_PATH = re.compile(r"(?i)\.(?:png|jpe?g|gif|svg|webp|bmp)$")
_IMAGE_MENTION = re.compile(r"(?i)\b(?:figure|diagram|picture|image|graph|chart|shown|shaded)\b|图")
_LETTERED_TEXT = re.compile(r"(?is)\(?A ?[).:].*\bB ?[).:]")
_PROSE = re.compile(r"(?:\b[a-z]{2,}\b.{1,20}?){2}\b[a-z]{2,}\b|[\u4e00-\u9fff]{4}")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_SOLUTION_NAME = re.compile(
    r"(?i)solution|answer|rationale|explan|reason|respons|output|complet|generat|hint"
)


def check_unused_columns(samples: list[tuple[Problem, dict[str, Any]]], origin: str) -> None:
    """Raise InputError if most problems of `samples` need one of the unused cells that accompany them."""
    counts = Counter(
        (key, content)
        for problem, cells in samples
        for key, value in cells.items()
        if not _SOLUTION_NAME.search(key) and (content := _classify_cell(value, problem))
    )
    for (key, content), count in counts.most_common(1):
        if 2 * count > len(samples):
            raise InputError(
                f"{origin}: the column {key} appears to hold {content}, and is not in the prompt; name the "
                "prompt's columns with --prompt-template, or use the question alone with '{question}'"
            )


def _classify_cell(value: Any, problem: Problem) -> str | None:
    """The part of `problem` that its question lacks and `value` has, if any."""
    value, question, ground_truth = (
        fields.parse_saved_value(value),
        problem.question,
        problem.ground_truth or "",
    )
    items = value if isinstance(value, list) else [value]
    text = " ".join(item for item in items if isinstance(item, str))[:2000]
    if _IMAGE_PATH.search(text) and _IMAGE_MENTION.search(question):
        return "a picture that the question needs"
    if re.fullmatch("[A-E]", ground_truth) and not re.search(r"(?i)\bB\b", question):
        is_list = isinstance(value, list | dict) and len(value) > 1
        return "the options" if is_list or _LETTERED_TEXT.match(text) else None
    # A worked solution has numbers too, but they include the ground truth's.
    numbers, expected_numbers = set(_NUMBER.findall(text)), set(_NUMBER.findall(ground_truth))
    is_context = numbers and expected_numbers and not expected_numbers <= numbers and _PROSE.search(text)
    has_data = problem.history or re.search(r"[\d$\\]", question)
    return "the numbers that the question needs" if is_context and not has_data else None
