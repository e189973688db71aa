"""Which columns hold the parts of the question, the ground truth and the id."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from string import ascii_lowercase

import msgspec
from msgspec.structs import replace

from d3gen.errors import InputError
from d3gen.problems.source import RowError, Source, list_template_fields

# The first group that a row has is used. Columns of one group must agree.
QUESTION_NAMES = (("question", "problem"), ("prompt",), ("query",), ("messages",), ("conversations",))
ANSWER_NAMES = (
    "answer", "gt_answer", "final_answer", "expected_answer", "gold", "ground_truth",
    "reward_model.ground_truth",
)  # fmt: skip
# Tried where the columns above give nothing. `label` and `correct` are ground truths only beside options.
FALLBACK_ANSWER_NAMES = ("correct_answer", "answers", "answer_number")
OPTION_ANSWER_NAMES = (
    "label", "correct", "correct_option", "correct_choice", "answerkey", "answer_key", "answer_index",
    "answer_idx", "target",
)  # fmt: skip
SOLUTION_NAME = "solution"
# In prompt order. `input` follows the question, as in Alpaca's layout; the others precede it.
CONTEXT_NAMES = (
    "instruction", "background", "context", "passage", "paragraph", "article", "story", "scenario", "premise",
    "stem", "body", "pre_text", "table_title", "table_caption",
    "table", "table_text", "table_markdown", "table_html", "post_text", "input",
)  # fmt: skip
_CONTEXT_SPELLINGS = tuple(
    f"{prefix}{name}{suffix}"
    for name in CONTEXT_NAMES
    for prefix, suffix in (("", ""), ("", "s"), ("problem_", ""), ("question_", ""))
    if name != "input" or not (prefix or suffix)
)
OPTIONS_NAMES = ("options", "choices", "answer_choices", "answer_options")
OPTION_PREFIXES = ("", "option_", "option", "choice_", "choice", "op")  # of a column for each option
SYSTEM_NAMES = ("system", "system_prompt")
_IMAGE_NAME = re.compile(
    r"(?:\w+_)?(?:image|img|picture|figure|diagram|photo)s?_?"
    r"(?:\d+|url|path|file|name|base64|bytes)?s?"
)
ID_NAMES = ("id", "unique_id")
SAMPLE_ROW_COUNT = 20  # the first rows of a source, whose unused cells are checked too


@lru_cache(4096)
def normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class Column(msgspec.Struct, frozen=True):
    key: str  # as written in the file
    path: tuple[str, ...] = ()  # the path to a nested field

    def __str__(self) -> str:
        return ".".join((self.key, *self.path))


class ColumnMapping(msgspec.Struct, frozen=True):
    questions: list[Column]
    answers: list[Column]
    solution: Column | None
    id: Column | None
    kept: dict[str, Column | None]
    fallback_answers: list[Column]
    contexts: list[Column]
    options: list[Column]
    images: list[Column]
    system: Column | None
    template_fields: dict[str, Column]

    @property
    def keys(self) -> list[str]:
        columns = (
            *self.questions, *self.answers, self.solution, self.id, *self.kept.values(),
            *self.fallback_answers, *self.contexts, *self.options, *self.images, self.system,
            *self.template_fields.values(),
        )  # fmt: skip
        return list({column.key: None for column in columns if column})


def join_names(columns: Iterable[Column]) -> str | None:
    return " or ".join(dict.fromkeys(map(str, columns))) or None


def require_agreement(values: dict[Column, str], location: str, flag: str) -> str | None:
    """Columns that disagree put every row in doubt, so this is not a row to skip."""
    if len(values) > 1 and len(set(values.values())) > 1:
        shown = " and ".join(f"{column} ({text[:40]!r})" for column, text in values.items())
        raise InputError(f"{location}: the columns {shown} disagree; choose one with {flag}")
    return next(iter(values.values()), None)


def _find_column(name: str, keys: Sequence[str]) -> Column | None:
    """Case and white space are ignored. `a.b` is a nested field unless a column has that name."""
    outer, *nested = name.split(".")
    for expected, path in ((name, ()), (outer, tuple(nested))):
        matches = [key for key in keys if normalize_name(key) == normalize_name(expected)]
        if len(matches) > 1:
            raise RowError(f"more than one column is named {expected!r}: {_format_keys(matches)}; rename one")
        if matches:
            return Column(matches[0], path)
    return None


def _find_requested(name: str, keys: Sequence[str]) -> Column | None:
    return Column(name) if keys.count(name) == 1 else _find_column(name, keys)


def _find_columns(names: Iterable[str], keys: Sequence[str]) -> list[Column]:
    present = set(map(normalize_name, keys))
    candidates = (name for name in names if name in present or "." in name)
    return [column for name in candidates if (column := _find_column(name, keys))]


def _find_options(keys: Sequence[str]) -> list[Column]:
    """One column that lists the options, or a column for each: A, B, ... or option_1, option_2, ..."""
    if columns := _find_columns(OPTIONS_NAMES, keys):
        return columns[:1]
    by_name = {normalize_name(key): Column(key) for key in keys}
    for prefix in OPTION_PREFIXES:
        for suffixes in (ascii_lowercase, range(26), range(1, 27)) if prefix else (ascii_lowercase,):
            names = list(takewhile(by_name.__contains__, (f"{prefix}{suffix}" for suffix in suffixes)))
            # Generated arithmetic problems often list their operands as a, b and c.
            if len(names) > 1 and (prefix or by_name["a"].key == "A" or len(names) > 3):
                return [by_name[name] for name in names]
    return []


def _format_keys(keys: Sequence[str]) -> str:
    return ", ".join(repr(key[:40]) for key in keys[:30]) + (", ..." if len(keys) > 30 else "") or "none"


class ColumnResolver:
    """Resolves a mapping for each set of keys, since the rows of a JSON file need not share theirs."""

    def __init__(self, source: Source, keep_rows: bool = False) -> None:
        self._source, self._keep_rows = source, keep_rows
        self.mappings: dict[tuple[str, ...], ColumnMapping] = {}
        self.delimiter: str | None = None  # of the last CSV file

    def list_unused(self, answer_columns: Iterable[Column]) -> list[str]:
        """The keys that gave no part of any problem, if `answer_columns` gave the ground truths."""
        overrides = {"answers": list(answer_columns), "fallback_answers": [], "solution": None}
        used = {key for mapping in self.mappings.values() for key in replace(mapping, **overrides).keys}
        return list({key: None for keys in self.mappings for key in keys if key and key not in used})

    def resolve(self, row: Iterable[str]) -> ColumnMapping:
        keys = tuple(row)
        if (mapping := self.mappings.get(keys)) is None:
            mapping = self.mappings[keys] = self._build_mapping(keys)
        return mapping

    def resolve_header(self, header: Sequence[str], location: str) -> ColumnMapping:
        """An error in a table's header affects every row, so it raises InputError instead of RowError."""
        try:
            return self.resolve(header)
        except RowError as error:
            raise InputError(f"{location}: {error}") from error

    def select_keys(self, header: Sequence[str], location: str) -> list[str]:
        """The columns that a reader of typed tables must load."""
        keys = self.resolve_header(header, location).keys
        return list(header) if self._keep_rows else keys

    def score_header(self, cells: Sequence[str]) -> int:
        """1 if the cells name a question column, plus 1 if they name a ground truth column."""
        source, names = self._source, {normalize_name(cell) for cell in cells if len(cell) < 200}
        template_fields = list_template_fields(source.prompt_template or "")
        questions = (source.question_column, *sum(QUESTION_NAMES, ()), *template_fields)
        answers = (source.answer_column, *ANSWER_NAMES, *FALLBACK_ANSWER_NAMES, SOLUTION_NAME)
        return sum(
            not names.isdisjoint(map(normalize_name, filter(None, known))) for known in (questions, answers)
        )

    def _build_mapping(self, keys: Sequence[str]) -> ColumnMapping:
        source = self._source

        def require_column(name: str, flag: str) -> Column:
            if column := _find_requested(name, keys):
                return column
            raise RowError(f"there is no column {name!r} for {flag}; the columns are {_format_keys(keys)}")

        if source.question_column:
            questions = [require_column(source.question_column, "--question-column")]
        else:
            questions = next(filter(None, (_find_columns(names, keys) for names in QUESTION_NAMES)), [])
        options = _find_options(keys)
        template_fields = {}
        for name in list_template_fields(source.prompt_template or ""):
            default = {"question": questions, "options": options}.get(name)
            template_fields[name] = default[0] if default else require_column(name, "--prompt-template")
        if template_fields:
            questions = questions if set(questions) & set(template_fields.values()) else []
        elif not questions:
            raise RowError(f"no question column among {_format_keys(keys)}; name it with --question-column")

        answers, fallback_answers, solution = [], [], None
        if not source.answer_column:
            fallback_names = FALLBACK_ANSWER_NAMES + (OPTION_ANSWER_NAMES if options else ())
            answers, fallback_answers = _find_columns(ANSWER_NAMES, keys), _find_columns(fallback_names, keys)
            solution = _find_column(SOLUTION_NAME, keys)
        elif not source.allow_missing_gold or _find_requested(source.answer_column, keys):
            answers = [require_column(source.answer_column, "--answer-column")]
            solution = answers.pop() if normalize_name(str(answers[0])) == SOLUTION_NAME else None
        if not (answers or fallback_answers or solution or source.allow_missing_gold):
            raise RowError(
                f"no ground truth column among {_format_keys(keys)}; name it with --answer-column, "
                "or decode without checking with --allow-missing-gold"
            )

        id_column = None if source.id_column else next(iter(_find_columns(ID_NAMES, keys)), None)
        if source.id_column and source.id_column.lower() != "none":
            id_column = require_column(source.id_column, "--id-column")
        kept = {name: _find_requested(name, keys) for name in source.keep_columns}
        assigned = (*questions, *answers, solution, id_column)
        other_keys = [key for key in keys if Column(key) not in assigned]
        joined_keys = [] if template_fields else other_keys
        return ColumnMapping(
            *(questions, answers, solution, id_column, kept, fallback_answers),
            contexts=_find_columns(_CONTEXT_SPELLINGS, joined_keys),
            options=[] if set(options) & set(assigned) else options,
            images=[Column(key) for key in joined_keys if _IMAGE_NAME.fullmatch(normalize_name(key))],
            system=next(iter(_find_columns(SYSTEM_NAMES, other_keys)), None),
            template_fields=template_fields,
        )
