"""Combines a run's sources: drops test problems and duplicates, applies limits, and orders the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import msgspec
import numpy as np

from d3gen.errors import InputError
from d3gen.problems import ordering
from d3gen.problems.decontamination import DecontaminationIndex, hash_question, normalize_question
from d3gen.problems.ground_truth import is_equivalent
from d3gen.problems.loader import ProblemSet, compute_digest, load_problems, load_questions
from d3gen.problems.source import InputSettings
from d3gen.problems.summary import Conflict, ExcludedRow, SkippedRow, SourceSummary
from d3gen.records import Problem


@dataclass(frozen=True)
class Mixture:
    problems: list[Problem]  # by ascending idx
    problem_sets: list[ProblemSet]
    sources: list[SourceSummary]
    skipped: list[SkippedRow]
    excluded: list[ExcludedRow]
    conflicts: list[Conflict]
    segments: list[ordering.Segment]
    digest: str

    def list_warnings(self) -> list[str]:
        warnings = [warning for problem_set in self.problem_sets for warning in problem_set.warnings]
        if count := sum(source.duplicates for source in self.sources):
            warnings.append(f"dropping {count:,} duplicate questions; --keep-duplicates decodes them")
        for rows, action in (
            (self.skipped, "skipping {:,} unusable rows"),
            (self.excluded, "excluding {:,} test problems"),
            (self.conflicts, "{:,} duplicates disagree on the ground truth"),
        ):
            warnings += [f"{action.format(len(rows))}, starting with {rows[0]}"] if rows else []
        return warnings


def load_mixture(
    settings: InputSettings,
    seed: int = 0,
    segments: Sequence[ordering.Segment] = (),
    names: Sequence[str | None] | None = None,
) -> Mixture:
    """`segments` and `names` are those of the run being resumed. Records omit a name that is None."""
    sources = settings.get_sources()
    names = names or settings.get_source_names()
    shared_columns = settings.keep_columns if len(sources) > 1 else ()
    problem_sets = [
        load_problems(source, name, settings.needs_rows, shared_columns)
        for source, name in zip(sources, names, strict=True)
    ]
    for name in shared_columns:
        if not any(name in problem_set.columns["kept"] for problem_set in problem_sets):
            raise InputError(f"no source has a column {name!r} for --keep-columns")
    shuffle_seed = seed if settings.shuffle else None
    selector = _Selector(settings, problem_sets, shuffle_seed)
    segments = selector.select_rows(segments)
    if len(sources) == 1 and not settings.shuffle:  # idx is the row index
        problems = [problem for problem in problem_sets[0].problems if problem.idx in selector.selected[0]]
    else:
        problems = selector.renumber_problems(segments, [source.weight for source in sources])
    if not problems:
        raise InputError(f"--exclude drops every problem, starting with {selector.excluded[0]}")
    summaries, conflicts = selector.summaries, list(selector.conflicts.values())
    skipped = [row for problem_set in problem_sets for row in problem_set.skipped]
    return Mixture(
        problems,
        problem_sets,
        summaries,
        skipped,
        selector.excluded,
        conflicts,
        segments,
        compute_digest(problems),
    )


class _Selector:
    def __init__(self, settings: InputSettings, problem_sets: list[ProblemSet], seed: int | None) -> None:
        self._settings, self._problem_sets, self._seed = settings, problem_sets, seed
        self._limits = [source.limit for source in settings.get_sources()]
        self._first_by_question: dict[object, Problem] = {}
        self._is_equivalent = lru_cache(4096)(is_equivalent)
        self.selected: list[dict[int, Problem]] = [{} for _ in problem_sets]  # by source, then row index
        self.excluded: list[ExcludedRow] = []
        self.conflicts: dict[tuple[str, str | None], Conflict] = {}  # one for each problem and ground truth
        self.summaries = [
            SourceSummary(
                rows.problems[0].source or "",
                rows.columns,
                len(rows.problems) + len(rows.skipped),
                len(rows.skipped),
            )
            for rows in problem_sets
        ]

    def select_rows(self, segments: Sequence[ordering.Segment]) -> list[ordering.Segment]:
        """Returns `segments`, and one more if rows were added. Their rows take precedence over new ones."""
        candidates = self._drop_test_problems()
        known_rows = [
            {row for segment in segments for row in ordering.decode_bitmap(segment[index]).tolist()}
            for index in range(len(candidates))
        ]
        for is_known in (True, False):
            for index, (problems, known) in enumerate(zip(candidates, known_rows, strict=True)):
                self._select_unique(
                    index, [problem for problem in problems if (problem.idx in known) == is_known]
                )
        added_rows = [
            list(selected.keys() - known) for selected, known in zip(self.selected, known_rows, strict=True)
        ]
        return (
            [*segments, list(map(ordering.encode_bitmap, added_rows))] if any(added_rows) else list(segments)
        )

    def renumber_problems(
        self, segments: list[ordering.Segment], weights: list[float | None]
    ) -> list[Problem]:
        """A row that has left its segment leaves a gap. All problems get the same extra columns."""
        empty_extra = dict.fromkeys(name for rows in self._problem_sets for name in rows.problems[0].extra)
        problems, start = [], 0
        for segment in segments:
            source_indices, row_indices = ordering.order_segment(segment, weights, self._seed)
            for idx, (index, row) in enumerate(
                zip(source_indices.tolist(), row_indices.tolist(), strict=True), start
            ):
                if problem := self.selected[index].get(row):
                    extra = empty_extra | problem.extra if empty_extra else problem.extra
                    problems.append(
                        msgspec.structs.replace(problem, idx=idx, id=self._get_id(problem), extra=extra)
                    )
            start += len(row_indices)
        return problems

    def _get_id(self, problem: Problem) -> str:
        return f"{problem.source}:{problem.id}" if len(self._problem_sets) > 1 else problem.id

    def _drop_test_problems(self) -> list[list[Problem]]:
        candidates = [problem_set.problems for problem_set in self._problem_sets]
        for test_set in self._settings.get_test_sets():
            locations, questions = load_questions(test_set, self._settings)
            test_index, test_name = DecontaminationIndex(questions), test_set.get_name()
            for index, (problems, summary) in enumerate(zip(candidates, self.summaries, strict=True)):
                matches = test_index.find_matches([problem.question for problem in problems])
                for position, match in sorted(matches.items()):
                    problem = problems[position]
                    row = (
                        summary.name,
                        self._get_id(problem),
                        self._problem_sets[index].location_by_id[problem.id],
                    )
                    self.excluded.append(
                        ExcludedRow(*row, test_name, locations[match.test_index], match.kind)
                    )
                summary.excluded += len(matches)
                candidates[index] = [
                    problem for position, problem in enumerate(problems) if position not in matches
                ]
        return candidates

    def _select_unique(self, index: int, problems: list[Problem]) -> None:
        selected, limit = self.selected[index], self._limits[index]
        if not self._settings.keep_duplicates:
            problems = [problem for problem in problems if self._register_question(index, problem)]
        if limit is not None and (count := limit - len(selected)) < len(problems):
            if self._seed is not None:
                keys = ordering.compute_shuffle_keys([problem.idx for problem in problems], index, self._seed)
                problems = [problems[position] for position in np.argsort(keys).tolist()]
            dropped = set(map(id, problems[count:]))  # another source may still supply their questions
            self._first_by_question = {
                key: problem for key, problem in self._first_by_question.items() if id(problem) not in dropped
            }
            problems = problems[:count]
        selected.update((problem.idx, problem) for problem in problems)
        self.summaries[index].problems = len(selected)

    def _register_question(self, index: int, problem: Problem) -> bool:
        """Whether the problem is the first with its question. A duplicate is counted."""
        history = [message.content for message in problem.history]
        key = hash_question("\0".join([*history, problem.question]))
        first = self._first_by_question.setdefault(key, problem)
        if first.question != problem.question and (
            text := normalize_question(problem.question)
        ) != normalize_question(first.question):
            first = self._first_by_question.setdefault((key, text), problem)
        if first is problem:
            return True
        self.summaries[index].duplicates += 1
        expected, answer = first.ground_truth, problem.ground_truth
        if answer and answer != expected and not (expected and self._is_equivalent(answer, expected)):
            location = self._problem_sets[index].location_by_id[problem.id]
            conflict = Conflict(self._get_id(first), expected, location, answer)
            self.conflicts.setdefault((conflict.id, answer), conflict)
        return False
