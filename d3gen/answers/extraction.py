"""Extraction of the final answer from a response, in the format that the prompt requests."""

import re
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

import msgspec

type AnswerFormat = Literal["boxed", "answer_tag", "hashes", "answer_line", "answer_sentence"]

_ANSWER_WORD = r"(?i:answer|result|response|答案)"
_FORMAT_WORD = r"(?i:\b(?:form|format\w*|line|after|with|as|write|prefix\w*|using)\b)"
# In order of precedence: `<answer>\boxed{}</answer>` requests a box.
_FORMAT_REQUESTS: dict[AnswerFormat, re.Pattern[str]] = {
    # A box alone is no request: problems also draw one as a blank to fill in.
    "boxed": re.compile(rf"{_ANSWER_WORD}[^.?]{{0,80}}\\boxed|\\boxed[^.?]{{0,40}}{_ANSWER_WORD}"),
    "answer_tag": re.compile(r"</answer>|(?<!#### )<answer>\W{0,3}(?:tag|block)"),
    # `#### Problem` at the start of a line is a Markdown heading.
    "hashes": re.compile(r"(?m)[^#\n]####(?!#)|^#### ?(?:[<\[{(]|\$?-?[\d,.]+ *$|(?i:answer) *$)"),
    # A bare `Answer:` after the question is a completion cue, and "as your answer: ..." is prose.
    "answer_line": re.compile(
        r"""["'`“*](?i:(?:final )?answer)\** ?:|(?i:answer): ?(?:\$ANSWER|\$Answer|<\w[\w ]*>|\[\w[\w ]*\])"""
        rf"|{_FORMAT_WORD}:?\s+(?:Final |FINAL )?(?:Answer|ANSWER):"
    ),
    "answer_sentence": re.compile(r"""["'`“](?i:(?:(?:therefore|so),? )?the (?:\w+ )?answer is)"""),
}
# Each request contains one of these, in lower case. Searching for them first keeps large inputs fast.
_FORMAT_KEYWORDS: dict[AnswerFormat, tuple[str, ...]] = {
    "boxed": ("\\boxed",),
    "answer_tag": ("answer>",),
    "hashes": ("####",),
    "answer_line": ("answer:", "answer :", "answer*"),
    "answer_sentence": ("answer is",),
}
# The answer follows the last match.
_MARKERS: dict[AnswerFormat, re.Pattern[str]] = {
    "answer_tag": re.compile(r"<answer>"),
    "hashes": re.compile(r"(?<!#)####(?!#)"),
    "answer_line": re.compile(r"(?i)\banswer\** ?[:\uff1a](?:\*\*(?=\s))?"),
    "answer_sentence": re.compile(r"(?i)\banswer is\b:?"),
}

_BOX = r"\\(?:boxed|fbox|framebox)"
_BOX_COMMAND = re.compile(_BOX)
_BOX_WITHOUT_BRACES = re.compile(_BOX + r" (\w)(?=\.?\$)")  # as in a few of MATH's solutions
_BRACE_TOKEN = re.compile(rf"(?P<box>{_BOX}\s*\{{)|\\.|[{{}}]")
_CONTEXT_LENGTH = 200  # characters on each side of a box that are searched for the rest of its expression

_OPERATOR = r"[+/^_±\u00d7·÷\u2212]|\\(?:cdot|times|div|pm|mp)(?![a-z])"
_FACTOR = (
    r"[π√]|\\(?:sqrt|[dt]?frac|ln|log|exp|(?:arc)?(?:sin|cos|tan)|[lr](?:floor|ceil)"
    r"|binom"
    r"|pi|alpha|beta|gamma|delta|theta|lambda|rho|sigma|tau|phi|omega|hbar)(?![a-z])"
)
_SPACING = r"(?:\\[,;! ]| )*"
_MATH_OPENER, _MATH_CLOSER = r"(?:\$|\\\()?", r"(?:\$|\\\))?"
_SIGN_WORD = r"(?:not|negative|minus) "
_OPERATOR_BEFORE = re.compile(
    rf"(?:(?:{_OPERATOR}|{_FACTOR}|≠|\\neq?|(?:(?<![a-zA-Z]{{2}})\S|\\[a-z]+) *-|\w-|[\d)] *\*"
    rf"|\\(?:log_|sqrt)(?:\w|\{{\w+\}})"
    rf"|\}}\{{(?:\d+\}})?|\d\\,|\$\d+ ?:|[(\[]-?[\d.]+,){_SPACING}(?:\\left)?[{{(]*"
    rf"|-\$?|\d\.?|(?<![\w\\])[a-z]|\|(?! )|\b{_SIGN_WORD}+{_MATH_OPENER})$"
)
_OPERATOR_AFTER = re.compile(
    rf"(?:\\right)?[)}}]*{_SPACING}(?!\^ ?\{{?\\circ|/ ?(?:\\text|[a-z]{{2}}))"
    rf"(?:{_OPERATOR}|[-*] *(?:[\d\\(]|[a-z](?=\$|\\\)))|{_FACTOR}|[ixyz]\^|, ?-?\d+[$)\]]|: ?\d+(?=\$|\\\)))"
    r"|[)}]* *[!a-zA-Z](?=\$|\\\))|\\,[ixyz]\b|\.?\d|[a-zA-Z](?![a-zA-Z])|\([a-z\d][-+^]"
    r"|(?:\$|\\\)) ?(?:π|[+/\u00d7] ?\d)"
)
_QUALIFIER_AFTER = re.compile(
    r"(?:\$|\\\)|\\text\{|\\?[ ,])*"
    r"((?:thousand|[mb]illion|trillion|or (?:more|less)|squared|cubed|and a half)\b|[万亿])"
)
# An unboxed value that is offered beside the box: `\boxed{3} or 4`, `the answer is 4 or \boxed{3}`.
_VALUE = r"(?:[a-z] ?= ?)?(-?\d+(?:[./]\d+)?|[A-E]|(?:(?<=\$)|(?<=\\\())[^$%=\n]{1,40}?(?=\$|\\\)))"
_ALTERNATIVE_AFTER = re.compile(
    rf"{_MATH_CLOSER}[ ,(]*(?:\\text\{{ ?)?(?:or(?: maybe| perhaps| possibly)?\b|或)[ }}]*"
    rf"{_MATH_OPENER}{_VALUE}{_MATH_CLOSER}(?: ?\)|[.,。](?!\d)| depending| *(?:\n|$))"
)
_ALTERNATIVE_BEFORE = re.compile(
    rf"(?i:answer is|either) {_MATH_OPENER}{_VALUE}{_MATH_CLOSER},? or {_MATH_OPENER}$"
)
_EXPRESSION_BOUNDARY = re.compile(
    rf"(?<!\\)\$|\\[()\[\]]|[=\n]|(?<!\d):(?! ?\d)|\.\s|(?<![\d\\]),(?! ?-?\d)"
    rf"|(?<![\\\w])(?!{_SIGN_WORD})[^\W\d]{{2,}}"
)
_LABEL = re.compile(r"(?<![\w\\^+-])\\?[a-zA-Z]+(?:_\w|_\{\w+\})? ?= ?$")
# Between two boxes, any of these means that the second replaces the first.
_CORRECTION = re.compile(r"(?i)</?\w+>|\b(?:rather(?! than)|actually|correct\w*|wait|sorry|mean)\b")
_SENTENCE_END = re.compile(r"(?<!\n\d)[.!?](?=[\s$\\*])|。")
_ADDITION = re.compile(
    r"(?i)\W*(?:(?:or|also|another|the other|alternatively|maybe|perhaps)\b|and\W+\w{1,3} ?=|另|或)"
)
_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}")
_CONCLUSION = re.compile(r"(?i)\b(?:answer|so|thus|hence|therefore)\b|答案|所以|因此")


class _Box(NamedTuple):
    start: int
    end: int
    content: str


def detect_answer_format(prompt: str) -> AnswerFormat | None:
    """The answer format that the text of a prompt requests, or None if it requests none."""
    text = prompt.lower()
    if "answer" in text or "####" in text or "\\boxed" in text:
        for name, request in _FORMAT_REQUESTS.items():
            if any(keyword in text for keyword in _FORMAT_KEYWORDS[name]) and request.search(prompt):
                return name
    return None


def extract_answer(response: str, answer_format: AnswerFormat | None = None) -> str | None:
    """The final answer, or None if it is missing, unclosed or empty.

    A box is read in every format, where it follows the format's last marker or there is no marker.
    """
    marker = _MARKERS.get(answer_format or "boxed")
    if marker is None or not (matches := list(marker.finditer(response))):
        return _extract_boxed_answer(response)
    remainder = response[matches[-1].end() :]
    if _BOX_COMMAND.search(remainder):
        return _extract_boxed_answer(remainder)
    if answer_format == "answer_tag":
        content, closing_tag, _ = remainder.partition("</answer>")
        if len(matches) > 1 and content.strip():  # <answer>3</answer> or <answer>4</answer>
            previous, _, gap = response[matches[-2].end() : matches[-1].start()].partition("</answer>")
            content = f"{previous} {gap.strip()} {content}" if gap.strip() in ("or", "and", ",") else content
        return content.strip() or None if closing_tag else None
    remainder = remainder.strip()
    display_math = re.match(r"(?s)\\\[.*?\\\]|\$\$.*?\$\$", remainder)
    line = display_math[0] if display_math else remainder.partition("\n")[0]
    return line.strip().removesuffix(".").strip("* ") or None


def find_closing_brace(text: str, start: int) -> int | None:
    """The index of the brace that closes the group whose content begins at `start`. Escapes are skipped."""
    depth = 1
    for token in _BRACE_TOKEN.finditer(text, start):
        depth += (token[0] == "{" or bool(token["box"])) - (token[0] == "}")
        if depth == 0:
            return token.start()
    return None


def _extract_boxed_answer(text: str) -> str | None:
    """The boxes of the last statement that has any. A broken last box has no fallback to an earlier one."""
    text = _BOX_WITHOUT_BRACES.sub(r"\\boxed{\1}", text)
    boxes = _find_outermost_boxes(text)
    if not boxes or not boxes[-1].content or _BOX_COMMAND.search(text, boxes[-1].end):
        return None
    last, *earlier = _iterate_last_statement(text, [box for box in boxes if box.content])
    labels = {_find_label(text, box) for box in (last, *earlier)} - {""}
    if len(labels) < 2 and all(box.content == last.content for box in earlier):
        return _expand_to_expression(text, last)
    parts = []
    for box, previous in zip([last, *earlier], [*earlier, None], strict=True):
        parts.append((_find_label(text, box) if len(labels) > 1 else "") + _expand_to_expression(text, box))
        if previous:
            gap = text[previous.end : box.start]
            parts.append(" = " if gap.strip() == "=" else " or " if re.search(r"\bor\b", gap) else ", ")
    answer = "".join(reversed(parts))
    opener, closer = _get_text_before(text, earlier[-1])[-2:], text[last.end : last.end + 1]
    is_tuple = opener.endswith(("(", "[")) and opener[0] != "\\" and closer in (")", "]")
    return f"{opener[-1]}{answer}{closer}" if is_tuple else answer


def _find_outermost_boxes(text: str) -> list[_Box]:
    """The closed boxes that no closed box contains, in order. Inner boxes become plain groups."""
    spans: list[tuple[re.Match[str], int]] = []
    open_groups: list[re.Match[str]] = []
    first_box = _BOX_COMMAND.search(text)
    for token in _BRACE_TOKEN.finditer(text, first_box.start() if first_box else len(text)):
        if token["box"] or token[0] == "{":
            open_groups.append(token)
        elif token[0] == "}" and open_groups and (opening := open_groups.pop())["box"]:
            while spans and spans[-1][0].start() > opening.start():
                spans.pop()
            spans.append((opening, token.start()))
    return [
        _Box(opening.start(), end + 1, _BOX_COMMAND.sub("", text[opening.end() : end]).strip())
        for opening, end in spans
    ]


def _iterate_last_statement(text: str, boxes: list[_Box]) -> Iterator[_Box]:
    """From the last box backwards, the boxes of one sentence or of one list."""
    yield (following := boxes[-1])
    for box in reversed(boxes[:-1]):
        if not _continues_statement(_get_text_before(text, box), text[box.end : following.start]):
            return
        yield (following := box)


def _continues_statement(before: str, gap: str) -> bool:
    """Whether the box after `gap` adds to the box between `before` and `gap`, instead of replacing it."""
    if _CORRECTION.search(gap):
        return False
    *earlier, sentence = _SENTENCE_END.split(gap)
    is_conclusion = _CONCLUSION.search(gap)
    starts_paragraph = "\n" in gap and (len(_WORD.findall(gap)) > 2 or is_conclusion)
    if not starts_paragraph and (not earlier or (len(earlier) == 1 and _ADDITION.match(sentence))):
        return True
    # Parallel sentences enumerate: "The first root is 2. The second root is 5." "No, ..." corrects.
    first, second = (re.sub(r"[\W_]", "", each) for each in (_SENTENCE_END.split(before)[-1], sentence))
    return (
        not (is_conclusion or re.match(r"\W*[A-Z][a-z]+,", sentence))
        and len(earlier) <= 1
        and len(gap) <= _CONTEXT_LENGTH
        and bool(first and second)
        and (len(first) == len(second) == 1 or SequenceMatcher(None, first, second).ratio() > 0.5)
    )


def _get_text_before(text: str, box: _Box) -> str:
    return text[max(0, box.start - _CONTEXT_LENGTH) : box.start].rpartition("\n")[2]


def _find_label(text: str, box: _Box) -> str:
    label = _LABEL.search(_get_text_before(text, box)[-24:])
    return label[0] if label else ""


def _expand_to_expression(text: str, box: _Box) -> str:
    r"""The box's content, or the whole expression if the box is an operand: `-\boxed{4}` is `-{4}`."""
    before, after = _get_text_before(text, box), text[box.end : box.end + _CONTEXT_LENGTH]
    if not (_OPERATOR_BEFORE.search(before[-24:]) or _OPERATOR_AFTER.match(after)):
        alternative = _ALTERNATIVE_AFTER.match(after) or _ALTERNATIVE_BEFORE.search(before[-40:])
        # A decimal beside a formula is its rounded value.
        if (
            alternative
            and not _BOX_COMMAND.search(alternative[1])
            and ("." not in alternative[1] or re.fullmatch(r"-?[\d.]+", box.content))
        ):
            return f"{box.content} or {alternative[1]}"
        qualifier = _QUALIFIER_AFTER.match(after)
        return rf"{box.content} \text{{ {qualifier[1]}}}" if qualifier else box.content
    before = _EXPRESSION_BOUNDARY.split(re.sub(r"(?:\$|\\\()$", "", before))[-1]
    after = _EXPRESSION_BOUNDARY.split(re.sub(r"^(?:\$|\\\))(?= ?[π+/\u00d7])", "", after))[0]
    expression = f"{before}{{{box.content}}}{after}"
    return _BOX_COMMAND.sub("", expression).strip()


def join_alternatives(alternatives: list[str]) -> str:
    """One ground truth that accepts any of `alternatives`: a JSON array of strings, if there are several."""
    return alternatives[0] if len(alternatives) == 1 else msgspec.json.encode(alternatives).decode()


def split_alternatives(ground_truth: str) -> list[str]:
    """The inverse of `join_alternatives`."""
    if ground_truth.startswith('["'):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(ground_truth, type=list[str])
    return [ground_truth]
