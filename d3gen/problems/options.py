"""Multiple-choice options: parsing them, lettering them, and finding the option that a ground truth names."""

import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from d3gen.answers import check_answer
from d3gen.answers.extraction import join_alternatives
from d3gen.problems import fields
from d3gen.problems.columns import Column
from d3gen.problems.source import RowError, Source

_LABEL = r"(?:\(\s*{0}\s*\)|{0}\s?[).:\uff09\uff0e\u3001\uff1a])"
_LABELS = [re.compile(r"(?i)(?:^|(?<=[\s,;|]))" + _LABEL.format(letter)) for letter in ascii_uppercase]
_LETTER_MARKUP = re.compile(r"(?i)\\(?:text|math)[a-z]*|\b(?:option|choice|and)\b|[\s${}().,;:\\]")
_LABELLED_VALUE = re.compile(r"\(?([A-Za-z])\s?[).:]\s*(.+)", re.DOTALL)
_INDEX = re.compile(r"([0-9]{1,2})(?:\.0+)?")
_NUMBER = re.compile(r"-?[0-9]{1,15}(?:\.[0-9]+)?")


class Choice(NamedTuple):
    answer: str  # as typed
    letters: dict[str, str]  # the option that it names by each convention: {"index0": "C", "index1": "B"}
    values: dict[str, str]  # by letter: option values that the ground truth also accepts


def read_options(row: dict[str, Any], columns: Sequence[Column]) -> list[str]:
    """The options without their labels, from one column or from a column for each."""
    values = [fields.get_field(row, column) for column in columns]
    items = _split_options(values)
    for text in (item for item in (*values, *items) if isinstance(item, str)):
        fields.check_escapes(text, f"column {columns[0]}")
    options = [fields.parse_scalar(item, columns[0]) or "" for item in items]
    while options and not options[-1]:
        options.pop()
    if options and not (2 <= len(options) <= len(ascii_uppercase) and all(options)):
        raise RowError(f"the column {columns[0]} must hold 2 to 26 options, none of them empty")
    labels = [label.match(option) for label, option in zip(_LABELS, options, strict=False)]
    if all(labels):
        return [label.string[label.end() :].strip() or label.string for label in labels if label]
    return options


def _split_options(values: list[Any]) -> list[Any]:
    if len(values) != 1:
        return values
    value = fields.parse_saved_value(values[0])
    if isinstance(value, dict) and "text" in value:  # ARC: {"text": [...], "label": [...]}
        value = value["text"]
    elif isinstance(value, dict):
        keys = sorted(value, key=lambda key: (len(str(key)), str(key)))
        if "".join(map(str, keys)).upper() != ascii_uppercase[: len(keys)]:
            raise RowError(f"the keys of the options must be A, B, ...; got {', '.join(map(str, keys))[:80]}")
        value = [value[key] for key in keys]
    if isinstance(value, list):
        return [item.get("text", item.get("content")) if isinstance(item, dict) else item for item in value]
    return _split_text(value.strip()) if isinstance(value, str) and value.strip() else []


def _split_text(text: str) -> list[str]:
    """At consecutive labels, else at the first separator that leaves all brackets balanced."""
    starts: list[int] = []
    for pattern in _LABELS if _LABELS[0].match(text) else ():
        if not (label := pattern.search(text, starts[-1] + 2 if starts else 0)):
            break
        starts.append(label.start())
    if len(starts) > 1:
        ends = [*starts[1:], len(text)]
        return [text[start:end].strip().rstrip(",;|") for start, end in zip(starts, ends, strict=True)]
    for separator in ("\n", " | ", ";", ", ", "|"):
        items = text.split(separator)
        if len(items) > 1 and all(item.strip() and fields.has_balanced_brackets(item) for item in items):
            return items
    raise RowError(f"cannot split {text[:40]!r} into options; save them as a list, or letter them")


def format_options(options: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False))


def lists_options(question: str, options: Sequence[str]) -> bool:
    """Whether the question already holds every option, after its letter."""
    pairs = zip(ascii_uppercase, options, strict=False)
    return all(re.search(rf"\b{letter}\W{{1,12}}{re.escape(option)}", question) for letter, option in pairs)


def match_choice(answer: str, options: Sequence[str], source: Source) -> Choice:
    letters = _find_letters(answer, options)
    if convention := source.answer_option:
        if convention not in letters:
            raise RowError(f"the answer {answer[:40]!r} names no option by --answer-option {convention}")
        letters = {convention: letters[convention]}
    # A template may omit the letters. A value that is itself a letter would name another option.
    values = {
        letter: option
        for letter, option in zip(ascii_uppercase, options, strict=False)
        if (source.prompt_template or letter == letters.get("value")) and not re.fullmatch("[A-Za-z]", option)
    }
    return Choice(answer, letters, values)


def _find_letters(answer: str, options: Sequence[str]) -> dict[str, str]:
    letters = ascii_uppercase[: len(options)]
    candidates = {}
    bare = _LETTER_MARKUP.sub("", answer)
    bare = bare.upper() if len(bare) == 1 else bare
    if bare and set(bare) <= set(letters) and list(bare) == sorted(set(bare)):
        candidates["letter"] = ", ".join(bare)
    if index := _INDEX.fullmatch(answer):
        bases = (base for base in (0, 1) if 0 <= int(index[1]) - base < len(options))
        candidates |= {f"index{base}": letters[int(index[1]) - base] for base in bases}
    keys = [_normalize_value(option) for option in options]
    if (key := _normalize_value(answer)) in keys:
        candidates["value"] = letters[keys.index(key)]
    if candidates:
        return candidates
    if labelled := _LABELLED_VALUE.fullmatch(answer):
        pair = labelled[1].upper(), _normalize_value(labelled[2])
        if pair in zip(letters, keys, strict=True):
            return {"letter": pair[0]}
    for letter, option in zip(letters, options, strict=True):
        if check_answer(f"\\boxed{{{answer}}}", option).correct:
            return {"value": letter}
    raise RowError(f"the answer {answer[:40]!r} is not the letter, the index or the value of an option")


def _normalize_value(text: str) -> str | float:
    text = "".join(text.replace("$", "").split())
    return float(text) if _NUMBER.fullmatch(text) else text


def infer_conventions(choices: Iterable[Choice]) -> set[str]:
    """The conventions that explain every ground truth of a source. Letters may be mixed with any other."""
    distinct = {frozenset(choice.letters) for choice in choices}
    conventions, non_letters = {"letter", "value", "index0", "index1"}, distinct - {frozenset({"letter"})}
    return conventions.intersection(*distinct) or conventions.intersection(*non_letters)


def resolve_choice(choice: Choice, conventions: set[str]) -> str:
    """An answer that only a letter or a value explains needs no convention; an index always does."""
    letters = {letter for convention, letter in choice.letters.items() if convention in conventions}
    if not letters and choice.letters.keys() <= {"letter", "value"}:
        letters = set(choice.letters.values())
    if len(letters) != 1:
        meanings = ", ".join(f"{letter} as {convention}" for convention, letter in choice.letters.items())
        raise RowError(
            f"the answer {choice.answer[:40]!r} is ambiguous: it names option {meanings}, and the other "
            "rows do not distinguish values from indices; set --answer-option letter|value|index0|index1"
        )
    [letter] = letters
    return join_alternatives([letter, choice.values[letter]] if letter in choice.values else [letter])
