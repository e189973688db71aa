"""The settings of a source of problems, its prompt template, and the rows that readers yield."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

DEFAULT_INSTRUCTION = r"Please reason step by step, and put your final answer within \boxed{}."


class SourceOptions(BaseModel):
    """How a source is read. A run's values are the defaults of each of its sources."""

    model_config = ConfigDict(extra="forbid", frozen=True, title="Problems and prompts")

    data_revision: str | None = Field(
        None,
        min_length=1,
        description="A hub dataset's branch, tag or commit. Default: the run's, else main.",
    )
    subset: str | None = Field(None, description="The dataset's subset, where it has several.")
    split: str | None = Field(None, description="The dataset's split. Default: its only one, else train.")
    question_column: str | None = Field(None, description="The column of questions. Default: found by name.")
    answer_column: str | None = Field(
        None, description="The ground truth column; a.b names a nested field. Default: found by name."
    )
    id_column: str | None = Field(
        None,
        description="The column of ids, or 'none' for row numbers. Default: id or unique_id, if present.",
    )
    keep_columns: tuple[str, ...] = Field((), description="Input columns to copy into each record's extra.")
    skip_bad_rows: bool = Field(False, description="Skip and count unusable rows instead of stopping.")
    allow_missing_gold: bool = Field(
        False, description="Decode problems that have no ground truth, and store them as unverified."
    )
    answer_option: Literal["letter", "value", "index0", "index1"] | None = Field(
        None,
        description="How ground truths name an option: letter, value, index0 or index1. Default: inferred.",
    )
    answer_list: Literal["any", "all"] | None = Field(
        None, description="Whether an answer list needs any or all items. Default: inferred."
    )
    answer_comma: Literal["decimal", "list"] | None = Field(
        None, description="Whether a ground truth such as 2,5 is a decimal or a list. Default: inferred."
    )
    instruction: str = Field(DEFAULT_INSTRUCTION, description="What follows each question in the prompt.")
    prompt_template: str | None = Field(
        None, description="The question, with {column} fields. Default: context, question and options."
    )
    system_prompt: str | None = Field(None, description="The system turn. Default: the row's own, if any.")

    @field_validator("keep_columns", mode="before")
    @classmethod
    def _split_columns(cls, value: Any) -> Any:
        return list(filter(None, map(str.strip, value.split(",")))) if isinstance(value, str) else value

    @field_validator("prompt_template")
    @classmethod
    def _check_template(cls, template: str | None) -> str | None:
        if template is not None and not list_template_fields(template):
            raise ValueError("must name at least one column, such as {question}")
        return template


class Source(SourceOptions):
    default_split: ClassVar[str] = "train"

    data: str  # a file, a dataset directory, a hub id, demo or demo:test
    name: str | None = Field(None, min_length=1)
    limit: int | None = Field(None, ge=1)
    weight: float | None = Field(None, ge=1e-9, le=1e9)

    @field_validator("data", mode="before")
    @classmethod
    def _convert_path(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    def get_name(self) -> str:
        """Records and dataset cards store this, so it holds no directory of this machine."""
        path = Path(self.data).expanduser()
        name = self.data
        if path.exists() or path.is_absolute():
            name = Path(path.name.removesuffix(".gz")).stem if path.is_file() else path.resolve().name
        return self.name or name


class ExcludedSource(Source):
    default_split: ClassVar[str] = "test"


type SourceEntry = str | dict[str, Any]  # `data` alone, or the keys of a `Source`


class InputSettings(SourceOptions):
    data: str | tuple[SourceEntry, ...] = Field(
        description="The problems: a file, a dataset directory, a hub id, demo or demo:test. Repeatable.",
        json_schema_extra={"repeatable": True},
    )
    exclude: tuple[SourceEntry, ...] = Field(
        (),
        description="A test set, whose problems are dropped from the data. Repeatable.",
        json_schema_extra={"repeatable": True},
    )
    shuffle: bool = Field(False, description="Order the problems by --seed, so that a limit is a sample.")
    keep_duplicates: bool = Field(False, description="Decode every row, even if its question is repeated.")

    @field_validator("data", "exclude", mode="before")
    @classmethod
    def _validate_entries(cls, value: Any, info: ValidationInfo) -> Any:
        is_data = info.field_name == "data"
        entries = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
        entries = [_validate_entry(entry, is_data) for entry in entries]
        if is_data and not entries:
            raise ValueError("must name at least one source")
        return entries[0] if is_data and len(entries) == 1 and isinstance(entries[0], str) else entries

    @property
    def needs_rows(self) -> bool:
        """Whether each problem holds its whole input row, and needs no ground truth."""
        return False

    def get_sources(self) -> list[Source]:
        defaults = {name: getattr(self, name) for name in SourceOptions.model_fields}
        return [Source(**defaults | entry) for entry in expand_entries(self.data)]

    def get_test_sets(self) -> list[Source]:
        return [ExcludedSource(**entry) for entry in expand_entries(self.exclude)]

    def get_source_names(self) -> list[str]:
        """Distinct, since they prefix the problems' ids."""
        sources, names = self.get_sources(), list[str]()
        base_names = [source.get_name() for source in sources]
        for number, (source, name) in enumerate(zip(sources, base_names, strict=True), 1):
            if base_names.count(name) > 1:
                name = "/".join(filter(None, (name, source.subset, source.split)))
            names.append(f"{name}#{number}" if name in names else name)
        return names


def expand_entries(entries: str | Sequence[SourceEntry]) -> list[dict[str, Any]]:
    """The value of `data` or `exclude`, in settings or in run.json, as one mapping for each source."""
    entries = [entries] if isinstance(entries, str) else entries
    return [{"data": entry} if isinstance(entry, str) else entry for entry in entries]


def _validate_entry(entry: Any, is_data: bool) -> SourceEntry:
    if isinstance(entry, str | Path):
        return str(entry)
    if not isinstance(entry, dict):
        raise ValueError("a source is a path, a hub id, or a mapping with the key data")
    entry = {str(key).replace("-", "_"): value for key, value in entry.items()}
    known_keys = Source.model_fields.keys() - ({"instruction"} if is_data else {"limit", "weight"})
    if unknown := entry.keys() - known_keys:
        raise ValueError(
            f"a source has no key {min(unknown)!r}; its keys are {', '.join(sorted(known_keys))}"
        )
    try:
        return Source(**entry).model_dump(mode="json", exclude_unset=True)
    except ValidationError as error:
        detail = error.errors()[0]
        raise ValueError(f"the key {detail['loc'][0]} of a source: {detail['msg']}") from None


class RowError(Exception):
    """One row is invalid. Other rows are unaffected, so it may be skipped."""


# (location, the row or its error). Blank rows are not yielded.
type Rows = Iterator[tuple[str, dict[str, Any] | RowError]]


_TEMPLATE_TOKEN = re.compile(
    r"(?P<newline>\\n(?![a-z]))"  # as typed in a shell; \neq and \nu are LaTeX
    r"|\{(?P<escaped>\{[^{}]*\})\}"
    r"|(?:\\[a-zA-Z]+|(?<=\S)[_^])(?:\{[^{}]*\})+"  # the arguments of a LaTeX command
    r"|(?<!\\)\{(?P<field>[^\W\d][\w .-]*)\}"
)


def list_template_fields(template: str) -> list[str]:
    return [token["field"] for token in _TEMPLATE_TOKEN.finditer(template) if token["field"]]


def render_template(template: str, values: Mapping[str, str]) -> str:
    def replace_token(token: re.Match[str]) -> str:
        if token["field"]:
            return values[token["field"]]
        return "\n" if token["newline"] else token["escaped"] or token[0]

    return _TEMPLATE_TOKEN.sub(replace_token, template)
