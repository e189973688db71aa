"""From a row to the whole text of its prompt: context, question, options and earlier turns."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from d3gen.problems import fields
from d3gen.problems.columns import Column, ColumnMapping, join_names, require_agreement
from d3gen.problems.options import format_options, lists_options, read_options
from d3gen.problems.source import RowError, Source, render_template
from d3gen.records import Message

MAX_QUESTION_LENGTH = 1_000_000  # characters; several times what any supported model's context holds

_IMAGE_MARKUP = re.compile(
    r"!\[[^\]\n]{0,200}\]\([^)\s]*[./]|<(?:img|image)[\s_\d>]|\[img\b|\\includegraphics"
    r"|https?://[^\s)]{1,300}\.(?:png|jpe?g|gif|svg|webp)\b"
)
_NO_IMAGE = re.compile(r"(?i)\s*(?:|none|null|nan|n/?a|no|false|0|-|\[\])\s*")


class Question(NamedTuple):
    text: str
    history: tuple[Message, ...]
    options: list[str]


class QuestionBuilder:
    def __init__(self, source: Source, record_rule: Callable[[str], None]) -> None:
        self._source = source
        self._record_rule = record_rule
        self._last_history: tuple[Message, ...] = ()

    def build(self, row: dict[str, Any], mapping: ColumnMapping, location: str) -> Question:
        conversations = {column: _read_conversation(row, column) for column in mapping.questions}
        texts = {column: text for column, (text, _) in conversations.items() if text}
        text = require_agreement(texts, location, "--question-column") or ""
        if mapping.questions and not text:
            raise RowError(f"the question in the column {join_names(mapping.questions)} is empty")
        history = conversations[next(iter(texts))][1] if texts else ()
        options = read_options(row, mapping.options) if mapping.options else []
        if self._source.prompt_template is not None:
            text = self._fill_template(self._source.prompt_template, row, mapping, text, options)
        elif mapping.contexts or mapping.images or options:
            text = self._join_columns(row, mapping, text, options)
        if history or mapping.system or self._source.system_prompt is not None:
            history = self._build_history(row, mapping, history)

        length = len(text) + sum(len(message.content) for message in history) if history else len(text)
        if length > MAX_QUESTION_LENGTH:
            raise RowError(
                f"the question has {length:,} characters, and the limit is {MAX_QUESTION_LENGTH:,}"
            )
        if ("<" in text or "[" in text or "\\incl" in text or "://" in text) and (
            markup := _IMAGE_MARKUP.search(text)
        ):
            raise RowError(
                f"the question needs a picture ({markup[0][:40]!r}), and the model reads only text"
            )
        return Question(text, history, options)

    def build_variants(self, row: dict[str, Any], mapping: ColumnMapping, location: str) -> list[str]:
        """The texts by which a test problem may appear elsewhere: with and without options or a picture."""
        if mapping.template_fields:
            return [self.build(row, mapping, location).text]
        mapping = msgspec.structs.replace(mapping, images=[])
        conversations = (_read_conversation(row, column) for column in mapping.questions)
        text = next((text for text, _ in conversations if text), "")
        options = []
        with suppress(RowError):
            options = read_options(row, mapping.options) if mapping.options else []
        variants = {self._join_columns(row, mapping, text, listed): None for listed in (options, [])}
        return list(filter(None, variants))

    def _join_columns(
        self, row: dict[str, Any], mapping: ColumnMapping, text: str, options: list[str]
    ) -> str:
        before: list[str] = []
        after: list[str] = []
        for column in mapping.images:
            if isinstance(value := fields.get_field(row, column), str) and value.startswith(
                ("[asy]", "\\begin")
            ):
                self._record_rule(f"the column {column} joins the prompt")
                before.append(value)  # a drawing's source code is text
            elif _holds_image(value):
                raise RowError(
                    f"the problem needs the picture in the column {column}, and the model reads only text"
                )
        for column in mapping.contexts:
            if (context := fields.format_text(fields.get_field(row, column), column)) and context not in text:
                self._record_rule(f"the column {column} joins the prompt")
                (after if column.key.lower() == "input" else before).append(context)
        if options:
            self._record_rule(f"the options in the column {mapping.options[0]} join the prompt")
            after += [] if lists_options(text, options) else [format_options(options)]
        return "\n".join([*before, text, *after])

    def _fill_template(
        self, template: str, row: dict[str, Any], mapping: ColumnMapping, text: str, options: list[str]
    ) -> str:
        values = {}
        for name, column in mapping.template_fields.items():
            if column in mapping.questions:
                values[name] = text
            elif [column] == mapping.options or (name == "options" and column in mapping.options):
                values[name] = format_options(options)
            else:
                values[name] = fields.format_text(fields.get_field(row, column), column)
        if not any(values.values()):
            raise RowError(f"every column of --prompt-template is empty: {', '.join(values)}")
        return render_template(template, values).strip()

    def _build_history(
        self, row: dict[str, Any], mapping: ColumnMapping, history: tuple[Message, ...]
    ) -> tuple[Message, ...]:
        system_prompts = [message.content for message in history if message.role == "system"]
        if mapping.system:
            system_prompts.insert(
                0, fields.format_text(fields.get_field(row, mapping.system), mapping.system)
            )
        system_prompt = self._source.system_prompt
        if system_prompt is None:
            system_prompt = "\n\n".join(dict.fromkeys(filter(None, system_prompts)))
        examples = tuple(message for message in history if message.role != "system")
        history = (Message("system", system_prompt), *examples) if system_prompt.strip() else examples
        if examples or (history and self._source.system_prompt is None):
            self._record_rule("system and few-shot turns are kept")
        if history != self._last_history:  # rows usually share their history, so store it once
            self._last_history = history
        return self._last_history


def _read_conversation(row: dict[str, Any], column: Column) -> fields.Conversation:
    value = fields.get_field(row, column)
    if isinstance(value, str) and value.startswith("[") and fields.SAVED_MESSAGES.match(value):
        value = fields.parse_structure(value)
    if isinstance(value, list):
        text, history = fields.parse_messages(value)
        fields.check_escapes(text, "question")
        return text, history
    if isinstance(value, str):
        fields.check_escapes(value, "question")
    return fields.parse_markup(fields.parse_scalar(value, column) or "")


def _holds_image(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_image, value.values() if isinstance(value, dict) else value))
    return bool(value) if isinstance(value, bytes) else not _NO_IMAGE.fullmatch(str(value))
