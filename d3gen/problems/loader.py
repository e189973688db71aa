"""Loads one source into validated problems."""

import hashlib
from collections.abc import Collection, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from d3gen.answers.extraction import detect_answer_format
from d3gen.errors import InputError
from d3gen.problems import fields, ground_truth, options
from d3gen.problems.columns import (
    SAMPLE_ROW_COUNT,
    Column,
    ColumnMapping,
    ColumnResolver,
    join_names,
    require_agreement,
)
from d3gen.problems.question import Question, QuestionBuilder
from d3gen.problems.readers.dispatch import read_source
from d3gen.problems.source import RowError, Source, SourceOptions
from d3gen.problems.summary import SkippedRow
from d3gen.problems.tokenizer import format_user_turn
from d3gen.problems.unused_columns import check_unused_columns
from d3gen.records import Problem

_ERROR_MESSAGES: dict[type, str] = {
    UnicodeEncodeError: "the text holds half of a surrogate pair, which is no character",
    RecursionError: "a value is nested too deeply",
}


@dataclass
class RuleUsage:
    first_location: str
    count: int = 0

    def __str__(self) -> str:
        return f"{self.count:,} in all, first at {self.first_location}"


@dataclass(frozen=True)
class ProblemSet:
    origin: str  # the file or dataset, for messages
    problems: list[Problem]
    skipped: list[SkippedRow]
    columns: dict[str, Any]  # question, answer, id and kept, as the input names them
    warnings: list[str]
    unused_columns: list[str]
    # The rules by which a prompt or a ground truth is more than one cell as typed. 0.1.0 had none of them.
    applied_rules: dict[str, RuleUsage]
    location_by_id: dict[str, str]

    @property
    def digest(self) -> str:
        return compute_digest(self.problems)


def load_problems(
    source: Source, name: str | None = None, keep_rows: bool = False, optional_columns: Collection[str] = ()
) -> ProblemSet:
    """`name` is each problem's source. `optional_columns` are kept columns that the source may lack."""
    if keep_rows:
        source = source.model_copy(update={"allow_missing_gold": True})
    return _SourceLoader(source, name, keep_rows, optional_columns).load()


def load_questions(source: Source, fallback: SourceOptions) -> tuple[list[str], list[str]]:
    """The locations and questions of a test set. If it has no known question column, `fallback` names it."""
    source = source.model_copy(update={"allow_missing_gold": True, "id_column": "none"})
    try:
        return _load_questions(source)
    except InputError:
        if source.question_column or not (fallback.question_column or fallback.prompt_template):
            raise
    columns = {"question_column": fallback.question_column, "prompt_template": fallback.prompt_template}
    return _load_questions(source.model_copy(update=columns))


def _load_questions(source: Source) -> tuple[list[str], list[str]]:
    resolver, builder = ColumnResolver(source), QuestionBuilder(source, lambda rule: None)
    origin, rows = read_source(source, resolver)
    locations, questions = [], []
    for location, row in rows:
        try:
            if isinstance(row, RowError):
                raise row
            texts = builder.build_variants(row, resolver.resolve(row), location)
        except RowError as error:
            if source.skip_bad_rows:
                continue
            raise InputError(f"{location}, a row of --exclude: {error}") from error
        locations += [location] * len(texts)
        questions += texts
    if not questions:
        raise InputError(f"{origin}, given to --exclude, holds no problems")
    return locations, questions


def compute_digest(problems: Iterable[Problem]) -> str:
    """Runs store this digest. Without a history or an omitted instruction, a problem hashes as in 0.1.0."""
    digest, encode = hashlib.sha256(), msgspec.json.Encoder(order="deterministic").encode
    for problem in problems:
        values = map(encode, (problem.idx, problem.id, problem.question, problem.ground_truth, problem.extra))
        digest.update(b'{"idx":%b,"id":%b,"question":%b,"gold":%b,"extra":%b}' % tuple(values))
        if problem.history or problem.omit_instruction:
            digest.update(encode((problem.history, problem.omit_instruction)))
        digest.update(problem.row or b"")
    return digest.hexdigest()


class _SourceLoader:
    def __init__(
        self, source: Source, name: str | None, keep_rows: bool, optional_columns: Collection[str]
    ) -> None:
        self._source, self._name, self._keep_rows = source, name, keep_rows
        self._optional_columns = optional_columns
        self._resolver = ColumnResolver(source, keep_rows)
        self._question_builder = QuestionBuilder(source, self._record_rule)
        self._parser = ground_truth.GroundTruthParser(source.answer_list, self._record_rule)
        self._instruction_requests_format = detect_answer_format(source.instruction) is not None
        self._location = ""  # of the current row
        self._problems: dict[int, Problem] = {}  # by idx
        self._questions: dict[str, str] = {}  # one copy of each: some datasets repeat them 100 times
        self._choices: dict[int, options.Choice] = {}  # by idx
        self._skipped: list[SkippedRow] = []
        self._applied_rules: dict[str, RuleUsage] = {}
        self._location_by_id: dict[str, str] = {}
        self._answer_columns: dict[Column, None] = {}  # those that gave a ground truth, in order

    def load(self) -> ProblemSet:
        source = self._source
        origin, rows = read_source(source, self._resolver)
        samples = []
        for idx, (self._location, row) in enumerate(rows):
            try:
                if isinstance(row, RowError):
                    raise row
                self._problems[idx] = self._parse_row(idx, row)
                if idx < SAMPLE_ROW_COUNT and source.prompt_template is None and not self._keep_rows:
                    used_keys = self._resolver.resolve(row).keys
                    samples.append(
                        (self._problems[idx], {key: row[key] for key in row if key not in used_keys})
                    )
            except (RowError, UnicodeEncodeError, RecursionError) as error:
                self._skip_row(idx, error)
        check_unused_columns(samples, origin)
        self._resolve_choices()
        if not self._keep_rows:
            self._resolve_commas()
        problems, skipped = list(self._problems.values()), sorted(self._skipped, key=lambda row: row.idx)
        if not problems:
            detail = (
                f"; all {len(skipped):,} rows were skipped, starting with {skipped[0]}" if skipped else ""
            )
            raise InputError(f"{origin} holds no problems{detail}")
        # No error: a config's subset and split outlive a --data that replaces its dataset.
        ignores_split = (source.subset or source.split) and Path(source.data).expanduser().is_file()
        warnings = ["a file has no subsets or splits, so all of it is read"] if ignores_split else []
        columns, unused = self._describe_columns(origin), self._resolver.list_unused(self._answer_columns)
        return ProblemSet(
            origin, problems, skipped, columns, warnings, unused, self._applied_rules, self._location_by_id
        )

    def _parse_row(self, idx: int, row: dict[str, Any]) -> Problem:
        mapping = self._resolver.resolve(row)
        question = self._question_builder.build(row, mapping, self._location)
        row_json, answer = None, None
        if self._keep_rows:  # only the verifier knows what the row's other columns mean
            row_json = msgspec.json.encode(fields.convert_extra_value(row))
        with suppress(RowError, InputError) if self._keep_rows else nullcontext():
            answer = self._parse_ground_truth(row, mapping, question.text)
        extra = {
            name: column and fields.convert_extra_value(fields.get_field(row, column))
            for name, column in mapping.kept.items()
        }
        row_id = mapping.id and fields.parse_scalar(fields.get_field(row, mapping.id), mapping.id)
        if mapping.id and not row_id and self._source.id_column:
            raise RowError(f"the id in the column {mapping.id} is empty")
        if (row_id := row_id or str(idx)) in self._location_by_id:
            raise RowError(
                f"the id {row_id[:80]!r} was already used at {self._location_by_id[row_id]}; "
                "name another column with --id-column, or number the rows with --id-column none"
            )
        omit_instruction = self._has_own_answer_format(question)
        text = self._questions.setdefault(question.text, question.text)
        problem = Problem(
            idx,
            row_id,
            text,
            answer,
            extra,
            question.history,
            omit_instruction,
            self._name,
            row_json,
        )
        msgspec.json.encode(problem)  # raises on text that a record could not store
        if answer and question.options and not self._keep_rows:
            self._choices[idx] = options.match_choice(answer, question.options, self._source)
        self._location_by_id[row_id] = self._location
        return problem

    def _skip_row(self, idx: int, error: Exception) -> None:
        self._problems.pop(idx, None)
        self._skipped.append(SkippedRow(idx, self._location, _ERROR_MESSAGES.get(type(error), str(error))))
        if not self._source.skip_bad_rows:
            raise InputError(f"{self._skipped[0]} (--skip-bad-rows skips and counts such rows)") from error

    def _resolve_choices(self) -> None:
        """Replace each multiple-choice ground truth with its letter, by the convention of the source."""
        conventions = options.infer_conventions(self._choices.values())
        for idx, choice in self._choices.items():
            self._location = self._location_by_id[self._problems[idx].id]
            try:
                self._set_ground_truth(idx, options.resolve_choice(choice, conventions))
            except RowError as error:
                self._skip_row(idx, error)

    def _resolve_commas(self) -> None:
        """Decide for the whole source whether a ground truth such as `2,5` is a decimal or a list."""
        answers = {
            idx: answer
            for idx, problem in self._problems.items()
            if (answer := problem.ground_truth) and not answer.isdigit() and idx not in self._choices
        }
        if (meaning := self._source.answer_comma) is None:
            candidates = [
                self._problems[idx]
                for idx, answer in answers.items()
                if ground_truth.may_have_decimal_comma(answer)
            ]
            lists = list(filter(ground_truth.asks_for_list, candidates))
            if len(lists) == len(candidates) or ground_truth.uses_decimal_points(answers.values()):
                return
            if lists or self._resolver.delimiter != ";":  # the delimiter of locales with a decimal comma
                problem = candidates[0]
                raise InputError(
                    f"{self._location_by_id[problem.id]}: the ground truth {problem.ground_truth!r} "
                    "may have a decimal comma or be a list; set --answer-comma decimal|list"
                )
        for idx, answer in answers.items() if meaning != "list" else ():
            if (converted := ground_truth.convert_decimal_comma(answer)) != answer:
                self._location = self._location_by_id[self._problems[idx].id]
                self._record_rule("decimal commas in ground truths become points")
                self._set_ground_truth(idx, converted)

    def _set_ground_truth(self, idx: int, answer: str) -> None:
        self._problems[idx] = msgspec.structs.replace(self._problems[idx], ground_truth=answer)

    def _record_rule(self, rule: str) -> None:
        self._applied_rules.setdefault(rule, RuleUsage(self._location)).count += 1

    def _has_own_answer_format(self, question: Question) -> bool:
        """Whether the instruction would be appended to a prompt that already requests an answer format."""
        texts = [question.text, *(turn.content for turn in question.history if turn.role == "system")]
        if not (self._instruction_requests_format and any(map(detect_answer_format, texts))):
            return False
        if format_user_turn(question.text, self._source.instruction) == question.text:
            return False
        self._record_rule("a prompt that requests its own answer format gets no instruction")
        return True

    def _parse_ground_truth(self, row: dict[str, Any], mapping: ColumnMapping, question: str) -> str | None:
        """From the answer columns, which must agree, else from the first fallback that has one."""
        answers: dict[Column, str] = {}
        columns = [*mapping.answers, *mapping.fallback_answers, *filter(None, [mapping.solution])]
        try:
            for index, column in enumerate(columns):
                if answers and index >= len(mapping.answers):
                    break
                value = fields.get_field(row, column)
                if answer := self._parser.parse(value, column, question, column is mapping.solution):
                    answers[column] = answer
                    if column in mapping.fallback_answers:
                        self._record_rule(f"ground truths come from the column {column}")
            if not (answers or self._source.allow_missing_gold):
                raise ground_truth.MissingGroundTruthError(f"the column {join_names(columns)} is empty")
        except ground_truth.MissingGroundTruthError as error:
            if not self._source.allow_missing_gold:
                raise RowError(f"no ground truth: {error}; --allow-missing-gold accepts that") from None
            if column is not mapping.solution:
                self._record_rule("a placeholder or unmarked prose is no ground truth")
            return None
        self._answer_columns |= dict.fromkeys(list(answers)[:1])
        return require_agreement(answers, self._location, "--answer-column")

    def _describe_columns(self, origin: str) -> dict[str, Any]:
        """A requested column may be absent from some rows. Absent from all, its name was mistyped."""
        source, mappings = self._source, self._resolver.mappings.values()
        kept = []
        for name in source.keep_columns:
            is_top_level = any((column := mapping.kept[name]) and not column.path for mapping in mappings)
            if is_top_level or any(problem.extra[name] is not None for problem in self._problems.values()):
                kept.append(name)
            elif name not in self._optional_columns:
                raise InputError(f"{origin} has no column {name!r} for --keep-columns")
        if source.answer_column and not self._answer_columns:
            raise InputError(f"{origin} has no ground truth in --answer-column {source.answer_column!r}")
        return {
            "question": join_names(column for mapping in mappings for column in mapping.questions),
            "answer": join_names(self._answer_columns),
            "id": join_names(mapping.id for mapping in mappings if mapping.id),
            "kept": kept,
        }
