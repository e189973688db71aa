"""Parses a row's fields: scalars, saved lists, context text, conversations and extra columns."""

import ast
import math
import re
from contextlib import suppress
from typing import Any

import msgspec

from d3gen.problems.columns import Column
from d3gen.problems.readers.json import DECODER, JsonNumber
from d3gen.problems.source import RowError
from d3gen.records import Message

_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# Quoted items, or one number. `[1, 2]` is an interval.
SAVED_LIST = re.compile(r"\s*+\[\s*+(?:['\"].*['\"],?|-?[\d.]++|)\s*+\]\s*+\Z", re.DOTALL)
_STRING_LIST = re.compile(rf"\s*\[(?:\s*{_STRING},?)+\s*\]\s*", re.DOTALL)
# What remains of a LaTeX command whose backslash and first letter a parser read as an escape sequence.
_ESCAPED_COMMAND = re.compile(
    r"[\a\x08][a-z]|\v(?:ec|ar|dots|ee|ert)|\f(?:rac|orall|box|lat\b|rown)"
    r"|\t(?:imes|ext[a-z]{0,6}\s*\{|heta|frac|riangle|ilde|herefore|an(?![a-z]| [a-z]{2})|au\b|o ?[\\\d])"
    r"|\r(?:ight|angle|floor|ceil|ho\b|m\b)|\n(?:(?:eq|leq|geq)(?![a-z=.])|abla|otin\b|mid\b ?[\\\d]|ot\\)"
)
_ESCAPE_LETTERS = dict(zip("\a\b\f\n\r\t\v", "abfnrtv", strict=True))


def parse_structure(text: str) -> Any:
    """A list or object that was saved into a text cell: as JSON or, by pandas, as Python or NumPy."""
    with suppress(ValueError, RecursionError):
        return DECODER.decode(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if _STRING_LIST.fullmatch(text):  # NumPy writes no commas, and Python would concatenate the items
            return [_parse_string(item) for item in re.findall(_STRING, text, re.DOTALL)]
        return ast.literal_eval(text)
    raise RowError(f"the cell {text[:40]!r} should hold a list or an object, and does not parse as one")


def _parse_string(literal: str) -> str:
    """`repr` doubles each backslash. A list typed by hand does not, and its text is then taken as it is."""
    is_escaped = re.fullmatch(r"(?:[^\\]|\\[\\'\"]|\\n(?![a-z])|\\x[0-9a-f]{2}|\\u[0-9a-f]{4})*", literal)
    return ast.literal_eval(literal) if is_escaped else literal[1:-1]


def parse_saved_value(value: Any) -> Any:
    """The list or object that a text cell holds, else the value itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(RowError):
            return parsed if isinstance(parsed := parse_structure(value.strip()), list | dict) else value
    return value


def check_escapes(text: str, name: str) -> None:
    if not text.isprintable() and (match := _ESCAPED_COMMAND.search(text)):
        command = re.match("[a-zA-Z]*", text[match.start() + 1 : match.start() + 20])
        raise RowError(
            f"the {name} holds a control character where \\{_ESCAPE_LETTERS[match[0][0]]}"
            f"{command and command[0]} was meant; JSON and Python strings need each backslash doubled"
        )


def has_balanced_brackets(text: str) -> bool:
    return sum(map(text.count, "([{")) == sum(map(text.count, ")]}"))


def get_field(row: dict[str, Any], column: Column) -> Any:
    value = row[column.key]
    for name in column.path:
        if isinstance(value, str) and value.startswith("{"):
            value = parse_structure(value)
        if isinstance(value, RowError):
            raise value
        value = value.get(name) if isinstance(value, dict) else None
    return value


def parse_scalar(value: Any, column: Column) -> str | None:
    """A single value as text. Only a blank is missing: NA and None are answers that people give."""
    if isinstance(value, str):
        return value.strip() or None
    if isinstance(value, list) and len(value) <= 1:
        return parse_scalar(value[0], column) if value else None
    if isinstance(value, list | dict | bytes | RowError):
        raise RowError(f"the column {column} holds a list, an object or bytes where one value is needed")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_text(value: Any, column: Column) -> str:
    """A cell as prompt text. A list gives a line for each item; a table's cells are separated by bars."""
    if isinstance(value, str):
        check_escapes(value, f"column {column}")
        value = parse_saved_value(value) if value.startswith(("[[", "['", '["')) else value
    if isinstance(value, dict):
        return "\n".join(f"{key}: {_format_line(item, column)}" for key, item in value.items())
    if isinstance(value, list):
        return "\n".join(_format_line(item, column) for item in value)
    return parse_scalar(value, column) or ""


def _format_line(value: Any, column: Column) -> str:
    if isinstance(value, dict):
        return format_text(value, column).replace("\n", " | ")
    if isinstance(value, list):
        separator = "\n" if any(isinstance(item, list | dict) for item in value) else " | "
        return separator.join(_format_line(item, column) for item in value)
    return format_text(value, column)


def convert_extra_value(value: Any) -> Any:
    """The value as JSON can store it. A number that readers would round or reject stays text."""
    if isinstance(value, RowError):
        raise value
    if isinstance(value, dict):
        return {str(key): convert_extra_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_extra_value(item) for item in value]
    if isinstance(value, JsonNumber):
        if value.lstrip("-").isdigit():
            return int(value) if len(value) <= 20 and abs(int(value)) < 2**63 else str(value)
        return float(value) if math.isfinite(float(value)) else str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return msgspec.to_builtins(value, enc_hook=str)


type Conversation = tuple[str, tuple[Message, ...]]  # the last user turn, and the turns before it

SAVED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")
_ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user", "assistant": "assistant",
    "gpt": "assistant", "model": "assistant",
}  # fmt: skip
_LLADA2_SYSTEM_SUFFIX = re.compile(r"detailed thinking off(?=<\|role_end\|>)")  # its template adds this
_START = r"(?:\s|<\|startoftext\|>|<\|begin_of_text\|>|<s>|<bos>)*"
_MARKUPS = [
    # (a turn's header, what ends a turn)
    (r"<\|start_header_id\|>(\w+)<\|end_header_id\|>", "<|eot_id|>"),  # Llama 3 and LLaDA
    (r"<\|im_start\|>(system|user|assistant|tool)\b", "<|im_end|>"),  # ChatML
    (r"<role>([A-Z]+)</role>", "<|role_end|>"),  # LLaDA2
]
_SUPPORTED_MARKUPS = [(re.compile(_START + header), re.compile(header), end) for header, end in _MARKUPS]
_UNSUPPORTED_MARKUP = re.compile(
    _START
    + r"(\[INST\]|<start_of_turn>|<\|(?:user|system)\|>|<\uff5c(?:User|begin\u2581of\u2581sentence)\uff5c>)"
)


def _split_last_user_turn(turns: list[tuple[str, str]]) -> Conversation:
    """Assistant turns after the last user turn are a reference reply, and are dropped."""
    if unknown := [role for role, _ in turns if role.lower() not in _ROLES]:
        raise RowError(f"the role {unknown[0][:40]!r} of a chat message is not supported")
    messages = [Message(_ROLES[role.lower()], content.strip()) for role, content in turns]
    while messages and messages[-1].role == "assistant":
        messages.pop()
    if not messages or messages[-1].role != "user":
        raise RowError("the conversation does not end with a user turn")
    return messages[-1].content, tuple(message for message in messages[:-1] if message.content)


def parse_messages(messages: list[Any]) -> Conversation:
    turns = []
    for message in messages:
        if not isinstance(message, dict):
            raise RowError("the question is a list, but not of chat messages")
        content = message.get("content", message.get("value"))
        if isinstance(content, list) and all(
            isinstance(part, dict) and part.get("type") == "text" for part in content
        ):
            content = "".join(part.get("text") or "" for part in content)
        if not isinstance(content, str):
            raise RowError("a chat message in the question holds a picture, or something other than text")
        turns.append((str(message.get("role", message.get("from"))), content))
    question, history = _split_last_user_turn(turns)
    question, inner_history = parse_markup(question)
    return question, history + inner_history


def parse_markup(question: str) -> Conversation:
    """The turns, if the question opens with chat markup. Markup further in is ordinary text."""
    if not question.startswith(("<", "[")):
        return question, ()
    for opening, header, end in _SUPPORTED_MARKUPS:
        if opening.match(question):
            _, *parts = header.split(_LLADA2_SYSTEM_SUFFIX.sub("", question, count=1))
            bodies = (body.rpartition(end)[0] if end in body else body for body in parts[1::2])
            return _split_last_user_turn(list(zip(parts[::2], bodies, strict=True)))
    if markup := _UNSUPPORTED_MARKUP.match(question):
        raise RowError(f"the question has chat markup ({markup[1]}) that d3gen cannot parse; remove it")
    return question, ()
