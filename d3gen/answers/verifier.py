"""Verification of a response: the interface that the worker uses, and the built-in math verifier."""

import hashlib
import re
from typing import Any, Protocol

import msgspec

from d3gen.answers.answer_parser import parse_answer
from d3gen.answers.comparison import Comparison
from d3gen.answers.extraction import detect_answer_format, extract_answer, split_alternatives
from d3gen.answers.normalization import TEXT_MARKER, compact_text, normalize
from d3gen.answers.question import Question
from d3gen.records import Finish, Reason, Verdict, VerifierIdentity

MAX_ANSWER_LENGTH = 2000  # characters; a longer answer matches only its copy. MATH-500's longest has 53.

_PLACEHOLDER = re.compile(r"(?i)(?:[.?_<>\[\]{}¤]|\\[lc]?dots|\\_|\\square|your|final|answer|here)*")
_APPROXIMATION = re.compile(
    rf"^([^0-9=≈]*(?:_\w ?|(?<=[a-zA-Z]\()[0-9.]+\) ?)?)≈|^{TEXT_MARKER}?(?:about|approximately) "
)
_FUNCTION_DEFINITION = re.compile(r"[a-zA-Z](?:\(([a-z](?:,[a-z])*)\)|_([a-z]))=")
# Matched against compact text. It admits the usual domains only: "for all even x" is a restriction.
_QUANTIFIER = (
    r"(?:,?\(?(?:for(?:all|every|any|each)?|\\forall)|[,(](?={0}∈))"
    r"(?P<domain>(?:positive|non-?negative)?(?:reals?|integers?|natural)?(?:numbers?)?{0}"
    r"(?:(?:∈|in)\\mathbb\{{?[RQZN]\}}?(?:[_^]\{{?(?:[+*]|>0)\}}?)?|>0|≥[01])?)\)?$"
)
# The free constant of a family of functions. "A positive constant" is a restriction.
_FREE_CONSTANT = (
    r",?\(?(?:where|for(?:some|any)?)(?:real|arbitrary)?(?:constant|number)?(?![{0}])[a-dkC]"
    r"(?:isan?y?(?:real|arbitrary)*(?:constant|number)|∈\\mathbb\{{?R\}}?)?\)?$"
)
_NUMERAL_OR_DATE = re.compile("[ivxlcdm]{2,}|[0-9]+/[0-9]+")  # also a product or a fraction
_EULER_NUMBER = re.compile(r"(?<![a-zA-Z0-9])e(?![a-zA-Z])|(?<=[0-9])e(?![-+]?[0-9]|[a-zA-Z])")


class VerificationInput(msgspec.Struct, frozen=True):
    ground_truth: str | None
    question: str = ""  # the text of the prompt
    row: bytes | None = None  # the whole input row as JSON, for a custom verifier


class Verifier(Protocol):
    """`verify` is called from up to `num_threads` threads at once."""

    identity: VerifierIdentity | None  # None for the built-in verifier
    num_threads: int

    def verify(self, response: str, task: VerificationInput) -> Verdict: ...

    def close(self) -> None: ...


class MathVerifier:
    identity: VerifierIdentity | None = None
    num_threads = 4  # a slow symbolic check must not block the others

    def verify(self, response: str, task: VerificationInput) -> Verdict:
        if task.ground_truth is None:
            return Verdict("unverified", extract_answer(response, detect_answer_format(task.question)))
        return check_answer(response, task.ground_truth, question=task.question)

    def close(self) -> None:
        """The symbolic server is shared, and exits with this process."""


def verify_attempt(verifier: Verifier, response: str, task: VerificationInput, finish: Finish) -> Verdict:
    if finish == "eos":
        return verifier.verify(response, task)
    if finish == "length":
        return Verdict("truncated", extract_answer(response, detect_answer_format(task.question)))
    return Verdict(finish, None)


def compute_verdict_fields(
    verifier: Verifier, response: str, task: VerificationInput, finish: Finish
) -> dict[str, Any]:
    """Verify an attempt, and return the fields of its record that hold the result."""
    verdict = verify_attempt(verifier, response, task, finish)
    return {
        "reason": verdict.reason,
        "is_correct": verdict.correct,
        "llm_answer": verdict.answer,
        "error": verdict.error or msgspec.UNSET,
        "verifier_digest": compute_verifier_digest(verifier.identity, task.row),
    }


def compute_verifier_digest(identity: VerifierIdentity | None, row: bytes | None) -> str | msgspec.UnsetType:
    """A stored verdict is outdated once this changes."""
    if identity is None:
        return msgspec.UNSET
    return hashlib.blake2b(identity.digest.encode() + (row or b""), digest_size=8).hexdigest()


def check_answer(
    response: str, gold: str, *, question: str | None = None, truncated: bool = False
) -> Verdict:
    """Verify the final answer of `response` against `gold`, which may be bare or contain a box.

    `question` is the text of the prompt. It gives the answer format, the options of a multiple-choice
    problem, whether a list is ordered, and which nouns are units. A response that reached the length limit
    is `truncated`, whatever it contains. Thread-safe: a slow check blocks only its caller.
    """
    answer = extract_answer(response, detect_answer_format(question) if question else None)
    if truncated:
        return Verdict("truncated", answer)
    if answer is None:
        return Verdict("no_answer", None)
    reason: Reason = "wrong"
    for alternative in split_alternatives(gold):
        result = _compare_texts(
            answer, extract_answer(alternative) or alternative.strip(), Question(question)
        )
        if result == "correct":
            return Verdict(result, answer)
        reason = result if reason == "wrong" else reason
    return Verdict(reason, answer)


def _compare_texts(answer: str, expected: str, question: Question) -> Reason:
    if max(len(answer), len(expected)) > MAX_ANSWER_LENGTH:
        return "correct" if answer == expected else "timeout"
    answer, expected = normalize(answer), normalize(expected)
    if _PLACEHOLDER.fullmatch(compact_text(answer)):
        return "no_answer"
    if compact_text(answer) == compact_text(expected):
        return "correct"
    if _NUMERAL_OR_DATE.fullmatch(compact_text(expected)) and question.requests_numeral_or_date:
        return "correct" if compact_text(answer).lower() == compact_text(expected).lower() else "wrong"
    try:
        answer, expected = _remove_qualifiers(answer, expected, question)
        return (
            "correct"
            if Comparison(question).matches(parse_answer(answer), parse_answer(expected))
            else "wrong"
        )
    except (OverflowError, RecursionError, TimeoutError):
        return "timeout"


def _remove_qualifiers(answer: str, expected: str, question: Question) -> tuple[str, str]:
    """Resolve the notation whose meaning depends on the other side."""
    texts = [answer, expected]
    # An approximate answer is a hedge, unless the expected value is rounded too.
    if _APPROXIMATION.match(expected) or (_APPROXIMATION.match(answer) and question.requests_rounding):
        texts = [_APPROXIMATION.sub(lambda sign: f"{sign[1]}=" if sign[1] else "", text) for text in texts]
    if any(map(_EULER_NUMBER.search, texts)):  # 2e-2 against 2(e-1) is not scientific notation
        texts = [re.sub(r"(?<=[0-9])e(?=[-+][1-9])", "e ", text) for text in texts]
    (answer, domain), (expected, expected_domain) = map(_split_quantifier, texts)
    if domain and expected_domain and domain != expected_domain:
        return texts[0], texts[1]
    return answer, expected


def _split_quantifier(text: str) -> tuple[str, str]:
    """`f(x) = x for all x > 0` as the definition and its domain, which is empty if there is no quantifier."""
    characters = compact_text(text)
    if not (definition := _FUNCTION_DEFINITION.match(characters)):
        return text, ""
    variable = definition[1] or definition[2]
    characters = re.sub(_FREE_CONSTANT.format(variable), "", characters)
    quantifier = re.search(_QUANTIFIER.format(variable), characters)
    if (length := quantifier.start() if quantifier else len(characters)) == len(compact_text(text)):
        return text, ""
    end = next(index for index in range(len(text) + 1) if len(compact_text(text[:index]).rstrip()) >= length)
    return text[:end], quantifier["domain"].replace(variable, "") if quantifier else ""
