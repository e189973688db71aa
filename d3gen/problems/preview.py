"""What a dry run shows: how the input was understood, and what the model will see."""

from collections.abc import Sequence
from heapq import nlargest
from itertools import batched
from statistics import median_low

from d3gen.problems.loader import ProblemSet
from d3gen.problems.mixture import Mixture
from d3gen.problems.summary import SourceSummary
from d3gen.problems.tokenizer import PromptTokenizer
from d3gen.records import Problem
from d3gen.utils.formatting import escape_controls

LENGTH_SAMPLE_SIZE = 5000  # prompts spread over the input
NUM_LONGEST = 200  # and the longest by characters, since those decide whether everything fits
MAX_LISTED_ROWS = 20
MAX_CHARACTERS = 4000


def format_preview(mixture: Mixture, tokenizer: PromptTokenizer, max_model_len: int) -> str:
    problems, first = mixture.problems, mixture.problems[0]
    entries = []
    for problem_set, summary in zip(mixture.problem_sets, mixture.sources, strict=True):
        entries += _describe_source(problem_set, summary)
    entries.append(("Problems", f"{len(problems):,}"))
    if count := sum(problem.ground_truth is None and problem.row is None for problem in problems):
        entries.append(("No ground truth", f"{count:,}, to be stored as unverified"))
    entries += _list_rows("Excluded", mixture.excluded) + _list_rows("Conflicts", mixture.conflicts)
    entries += _measure_lengths(problems, tokenizer, max_model_len)
    entries += [("First id", _truncate(first.id)), ("First answer", _truncate(first.ground_truth or "none"))]
    lines = [f"{label:<17}{value}" for label, value in entries]
    return escape_controls("\n".join([*lines, "First prompt", _truncate(tokenizer.render(first))]))


def _describe_source(problem_set: ProblemSet, summary: SourceSummary) -> list[tuple[str, str]]:
    columns = problem_set.columns
    entries = [
        ("Data", problem_set.origin),
        ("Rows", f"{summary.rows:,}, of which {summary.problems:,} are selected"),
        ("Question column", columns["question"] or "none; see --prompt-template"),
        ("Answer column", columns["answer"] or "none"),
        ("Id column", columns["id"] or "none; rows are numbered from 0"),
    ]
    if columns["kept"]:
        entries.append(("Kept columns", ", ".join(columns["kept"])))
    entries.append(("Unused columns", ", ".join(problem_set.unused_columns) or "none"))
    entries += [("Read as", f"{rule} ({usage})") for rule, usage in problem_set.applied_rules.items()]
    entries += _list_rows("Skipped rows", problem_set.skipped)
    if summary.duplicates:
        entries.append(("Duplicates", f"{summary.duplicates:,}, not decoded without --keep-duplicates"))
    return entries + [("Note", warning) for warning in problem_set.warnings]


def _list_rows(label: str, rows: Sequence[object]) -> list[tuple[str, str]]:
    return [(label, f"{len(rows):,}"), *(("", str(row)) for row in rows[:MAX_LISTED_ROWS])] if rows else []


def _truncate(text: str) -> str:
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]} [{len(text) - 2 * half:,} characters not shown] {text[-half:]}"


def _measure_lengths(
    problems: Sequence[Problem], tokenizer: PromptTokenizer, max_model_len: int
) -> list[tuple[str, str]]:
    def count_tokens(subset: Sequence[Problem]) -> list[int]:
        return [len(ids) for batch in batched(subset, 100) for ids in tokenizer.encode(batch)]

    stride = -(-len(problems) // LENGTH_SAMPLE_SIZE)
    lengths = count_tokens(problems[::stride])
    median, sample_size = median_low(lengths), len(lengths)
    longest = nlargest(NUM_LONGEST, range(len(problems)), key=lambda index: len(problems[index].question))
    lengths += count_tokens([problems[index] for index in longest if index % stride])
    summary = f"min {min(lengths):,}, median {median:,}, max {max(lengths):,}"
    entries = [("Prompt tokens", f"{summary}; the model's context is {max_model_len:,}")]
    if stride > 1:
        entries.append(
            ("", f"measured on {sample_size:,} evenly spaced and the {NUM_LONGEST} longest prompts")
        )
    if num_too_long := sum(length >= max_model_len for length in lengths):
        bound = "at least " if stride > 1 else ""
        entries.append(("Too long", f"{bound}{num_too_long:,}, to be stored as too_long and not decoded"))
    return entries
