"""From a cell to a ground truth that the verifier can match."""

import re
from collections.abc import Callable, Collection
from typing import Any

from d3gen.answers import check_answer
from d3gen.answers.extraction import extract_answer, find_closing_brace, join_alternatives
from d3gen.problems import fields
from d3gen.problems.columns import Column
from d3gen.problems.source import RowError
from d3gen.records import Problem

_GSM8K_ENDING = re.compile(r"(?:^|\s)####(?!#)(.*)")
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| (\w)(?=\.?\$))")
_NEGATED_BOX = re.compile(r"\b[Nn]ot \$?\\boxed")
_ANSWER_STATEMENT = re.compile(
    r"(?i)(?:\b(?:the|final|correct|our) answers? (?:is|are)\b|(?:^|\bfinal |(?<=[.*] ))\**answer\**(?=:)"
    r"|答案[是为]|故选)[:\uff1a*\s]*((?:(?!\.\s|。)[^\n])+)",
    re.MULTILINE,
)
_PROSE = re.compile(r"\n|(?<![\\\w])[^\W\d]{2,}\s|\s[^\W\d]{2,}")
_WORD = re.compile(r"(?<![\\\w{])[^\W\d]{2,}")
_WORKED_STEPS = re.compile(r"[.!?]\s+[A-Z]|\n|=[^=]*\.$")
MAX_ANSWER_WORDS = 6  # several sentences, or a calculation, with more words than this are a worked solution
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\v\f\x0e-\x1f]")
_BRACE = re.compile(r"\\.|([{}])")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL|SPILL)!)")
_PLACEHOLDER = re.compile(
    r"(?i)(?:\\text\{)?[\[(<]?(?:proof(?: problem| omitted)?|prove[dn]?|q\.?e\.?d"
    r"|not[ _]?(?:found|available|provided|given)"
    r"|no[ _]answer|not applicable|answers (?:may|will) vary"
    r"|n/a|null|nan|unknown|missing|omitted|todo|tb[ad]|see (?:the )?\w+|[-\u2013\u2014?.…]+"
    r"|\\(?:black)?square|略|证明\w{0,3}|详?见解[析答])[\])>]?\.?\}?"
)
_ASKS_FOR_SEVERAL = re.compile(
    r"(?i)\b(?:(?:find|determine|give|enter|compute|for) (?:all|every)|what are|list|commas?"
    r"|roots|solutions|values|zeros|integers|coordinates)\b"
)
_ASKS_FOR_EXAMPLE = re.compile(
    r"(?i)\b(?:name|give|find|write|state|provide|enter) (?:an?|any|one)\b|example"
)
_DIGIT = re.compile(r"\d")

# Groups: prefix, integer part, fraction, unit.
_COMMA_NUMBER = re.compile(r"([^\d,(\[{]*)(\d+|\d{1,3}(?:[. \u00a0\u202f]\d{3})+),(\d+)([^\d,)\]]*)")
_DOTTED_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:\.\d{3})+")
_DECIMAL_POINT_OR_LIST = re.compile(r"\d\.(?!\d{3}(?!\d))\d|^[^(\[{]*\d(?:, |,-)")
_LATEX_DECIMAL_COMMA = re.compile(r"(?<=\d)\{,\}(?!\d{3}(?!\d))(?=\d)")


class MissingGroundTruthError(RowError):
    """The cell is filled, but with no answer. `--allow-missing-gold` accepts the row."""


class GroundTruthParser:
    def __init__(self, answer_list: str | None, record_rule: Callable[[str], None]) -> None:
        self._answer_list = answer_list
        self._record_rule = record_rule

    def parse(self, value: Any, column: Column, question: str, is_solution: bool) -> str | None:
        """None if the cell is empty. A solution column must mark its answer, unless it holds nothing else."""
        if isinstance(value, str) and fields.SAVED_LIST.match(value):
            value = fields.parse_saved_value(value)
            if isinstance(value, list):
                self._record_rule("a ground truth that is a list saved as text is parsed")
        if not isinstance(value, list):
            return self._parse_scalar(value, column, question, is_solution)
        items = (self._parse_scalar(item, column, question, is_solution) for item in value)
        answers = list(dict.fromkeys(filter(None, items)))
        if len(value) > 1:
            self._record_rule("a list of several ground truths is accepted")
        return self._join_answers(answers, question) if answers else None

    def _join_answers(self, answers: list[str], question: str) -> str:
        is_multi_select = not self._answer_list and all(re.fullmatch("[A-Z]", answer) for answer in answers)
        if self._answer_list == "all" or is_multi_select:
            return ", ".join(answers)
        if len(answers) > 1 and not (self._answer_list or _ASKS_FOR_EXAMPLE.search(question)):
            first, *others = list(filter(_DIGIT.search, answers)) or answers
            if not all(is_equivalent(other, first) for other in others):
                raise RowError(
                    f"the answer is a list of different values ({', '.join(answers)[:80]}), which may be "
                    "alternatives or the parts of one answer; set --answer-list any|all"
                )
        return join_alternatives(answers)

    def _parse_scalar(self, value: Any, column: Column, question: str, is_solution: bool) -> str | None:
        if (text := fields.parse_scalar(value, column)) is None:
            return None
        if text.isdigit():
            return text
        if isinstance(value, str):  # an error before the final answer does not reach it
            fields.check_escapes(value[max(0, value.rfind("\\boxed"), value.rfind("####")) :], "ground truth")
        if "####" in text and (ending := _GSM8K_ENDING.search(text, max(text.rfind("\n"), 0))):
            text, is_solution = ending[1].strip(), False
            if text.isdigit() or not text:
                return text or None
        if "\\boxed" in text or "\\fbox" in text:
            text = self._extract_boxes(text, column, question, is_solution)
        elif stated := _extract_stated_answer(text):
            self._record_rule("the final answer of a worked solution is its ground truth")
            text = stated
        elif _PROSE.search(text) if is_solution else _is_worked_solution(text):
            raise MissingGroundTruthError(f"the column {column} has no \\boxed{{}}, #### or 'The answer is'")
        if "{,}" in text and _LATEX_DECIMAL_COMMA.search(text):
            self._record_rule("decimal commas in ground truths become points")
            text = _LATEX_DECIMAL_COMMA.sub(".", text)
        _validate_answer(text, column, question)
        return text

    def _extract_boxes(self, text: str, column: Column, question: str, is_solution: bool) -> str:
        text = _NEGATED_BOX.sub("", text)
        if not (answer := extract_answer(text)):
            error_type = MissingGroundTruthError if is_solution else RowError
            raise error_type(f"the last box in the column {column} is empty, or has an unclosed brace")
        *earlier, last = _list_boxes(text) or [answer]
        has_unboxed_alternative = not earlier and last in answer.split(
            " or "
        )  # the box is the author's choice
        if has_unboxed_alternative or (earlier and all(is_equivalent(box, last) for box in earlier)):
            return last
        if answer != last:
            self._record_rule("a ground truth takes every box of a solution's last sentence")
        for box in dict.fromkeys(earlier):
            is_notation = not box or "\\phantom" in box or f"\\boxed{{{box}}}" in question
            if not (is_notation or box in answer or is_equivalent(box, answer)):
                raise RowError(
                    f"the column {column} has different boxes in different sentences ({box[:40]!r} and "
                    f"{answer[:40]!r}); put the whole answer in one box"
                )
        return answer


def is_equivalent(first: str, second: str) -> bool:
    return check_answer(f"\\boxed{{{first}}}", second).correct


def _list_boxes(text: str) -> list[str]:
    boxes, end = [], 0
    while box := _BOX.search(text, end):
        if (end := box.end() if box[1] else find_closing_brace(text, box.end()) or 0) == 0:
            break
        boxes.append(box[1] or text[box.end() : end].strip())
    return boxes


def _extract_stated_answer(text: str) -> str | None:
    if "</answer>" in text:
        return extract_answer(text, "answer_tag")
    statements = _ANSWER_STATEMENT.findall(text)
    return statements[-1].strip("* \t").removesuffix(".").strip("* ") if statements else None


def _is_worked_solution(text: str) -> bool:
    return bool(_WORKED_STEPS.search(text)) and len(_WORD.findall(text)) > MAX_ANSWER_WORDS


def _validate_answer(text: str, column: Column, question: str) -> None:
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise RowError(f"the ground truth is the spreadsheet error {text}")
    if control := _CONTROL_CHARACTER.search(text):
        raise RowError(f"the answer {text[:40]!r} has {control[0]!r}, perhaps from an unescaped backslash")
    if _PLACEHOLDER.fullmatch(text.strip("$")) and f". {text}\n" not in question + "\n":  # unless an option
        raise MissingGroundTruthError(f"the column {column} holds the placeholder {text!r}")
    depth = 0
    for brace in _BRACE.findall(text):
        if (depth := depth + (brace == "{") - (brace == "}")) < 0:
            break
    if depth:
        raise RowError(f"the answer {text[:40]!r} has an {'unclosed' if depth > 0 else 'unopened'} brace")


def may_have_decimal_comma(answer: str) -> bool:
    """Whether `answer` has the form of `2,5`, and is no number with grouped thousands."""
    number = _COMMA_NUMBER.fullmatch(answer)
    return bool(number and not (len(number[3]) == 3 and re.fullmatch(r"[1-9]\d{0,2}", number[2])))


def asks_for_list(problem: Problem) -> bool:
    return bool(_ASKS_FOR_SEVERAL.search(problem.question))


def uses_decimal_points(ground_truths: Collection[str]) -> bool:
    """Whether some ground truth has a decimal point, or a comma that can only separate a list."""
    return any(map(_DECIMAL_POINT_OR_LIST.search, ground_truths))


def convert_decimal_comma(ground_truth: str) -> str:
    """`1.234,5 kg` to `1234.5 kg`, for a source that has decimal commas."""
    if number := _COMMA_NUMBER.fullmatch(ground_truth):
        return f"{number[1]}{re.sub(r'\D', '', number[2])}.{number[3]}{number[4]}"
    return ground_truth.replace(".", "") if _DOTTED_THOUSANDS.fullmatch(ground_truth) else ground_truth
