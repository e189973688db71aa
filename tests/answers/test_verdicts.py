"""The verifier's verdicts on written cases, on the public benchmark and on public ground truths."""

import re
from operator import itemgetter
from pathlib import Path

import pytest
from support import get_shared_path, read_jsonl

from d3gen.answers import check_answer


def is_accepted(answer, expected):
    return check_answer(f"So the answer is $\\boxed{{{answer}}}$.", expected).correct


def read_written_cases():
    _, *sections = re.split(
        r"\n\[(\w+)\]\n", Path(__file__).with_name("cases.txt").read_text(encoding="utf-8")
    )
    return dict(zip(sections[::2], sections[1::2], strict=True))


@pytest.mark.parametrize("kind", read_written_cases())
def test_written_cases(kind):
    cases = [re.split("  (==|!=)  ", line) for line in read_written_cases()[kind].splitlines()]
    assert [case for case in cases if is_accepted(case[0], case[2]) != (case[1] == "==")] == []


@pytest.mark.parametrize(
    ("response", "reason", "answer"),
    [
        (r"\boxed{7}", "correct", "7"),
        (r"\boxed{7} or rather \boxed{8}", "wrong", "8"),
        ("The answer is 7.", "no_answer", None),
        (r"\boxed{7} or rather \boxed{7", "no_answer", None),
        (r"\boxed{7} goes within \boxed{}.", "no_answer", None),
        (r"\boxed{\ldots}", "no_answer", r"\ldots"),
        (r"\boxed{\text{<your answer>}}", "no_answer", r"\text{<your answer>}"),
        (r"\boxed{9^{9^{9}}}", "timeout", "9^{9^{9}}"),
    ],
)
def test_reasons(response, reason, answer):
    verdict = check_answer(response, "7")
    assert (verdict.reason, verdict.answer, verdict.correct) == (reason, answer, reason == "correct")


def test_truncated_response_is_rejected():
    verdict = check_answer(r"\boxed{7}", "7", truncated=True)
    assert (verdict.reason, verdict.answer, verdict.correct) == ("truncated", "7", False)


@pytest.mark.parametrize(
    ("opening", "closing"),
    [("a_{", "}"), (r"2\frac{", "}{3}"), ("2=(1,", ")"), (r"\{x:", r"\}"), ("1:(1,", ")")],
)
def test_nesting_does_not_cause_exponential_time(opening, closing):
    assert not is_accepted(opening * 60 + "5" + closing * 60, "7")


def test_empty_ground_truth_accepts_nothing():
    assert not any(
        is_accepted(answer, expected)
        for answer in ("", " ", r"\,", "0", r"\text{}")
        for expected in ("", " ")
    )


@pytest.mark.parametrize(
    "case", read_jsonl(Path(__file__).with_name("responses.jsonl")), ids=itemgetter("kind")
)
def test_responses(case):
    verdict = check_answer(case["response"], case["gold"], question=case.get("question"))
    assert verdict.correct == case["correct"]


@pytest.mark.parametrize("name", ["answer_cases.jsonl", "answer_slow_cases.jsonl"])
def test_benchmark(name):
    rows = read_jsonl(get_shared_path(f"data/{name}"))
    assert [row for row in rows if check_answer(row["response"], row["gold"]).correct != row["correct"]] == []


@pytest.fixture(scope="module")
def ground_truths():
    math = {row["answer"] for row in read_jsonl(get_shared_path("data/math500_test.jsonl"))}
    gsm8k = {row["answer"].split("#### ")[1] for row in read_jsonl(get_shared_path("data/gsm8k_test.jsonl"))}
    return sorted(math | gsm8k)


def generate_notations(expected):
    yield from (
        expected,
        f" {expected}.",
        f"${expected}$",
        rf"\displaystyle {expected}",
        rf"\mathbf{{{expected}}}",
    )
    yield expected.replace(r"\frac", r"\dfrac").replace("pmatrix", "bmatrix").replace(r"^\circ", "°")
    yield expected.replace(r"\left", "").replace(r"\right", "").replace(r"\pi", "pi").replace(r"\$", "")
    yield re.sub(r"\\sqrt\{(\d+)\}", r" sqrt(\1)", expected)
    yield re.sub(
        r"^(-?)\\d?frac\{(\d+)\}\{(\d+)\}$", lambda m: f"{m[1]}{int(m[2]) * 2}/{int(m[3]) * 2}", expected
    )
    if re.fullmatch(r"-?[\d,]*\d{3}|-?\d+", expected):
        number = int(expected.replace(",", ""))
        yield from (
            f"{number:,}",
            f"{number}.00",
            f"x = {number}",
            rf"\${number}",
            rf"{number} \text{{ cups}}",
        )


def generate_perturbations(expected):
    for digit in re.finditer(r"\d", expected):
        yield f"{expected[: digit.start()]}{(int(digit[0]) + 1) % 10}{expected[digit.end() :]}"
    for sign in re.finditer("[-+]", expected):
        yield f"{expected[: sign.start()]}{'+' if sign[0] == '-' else '-'}{expected[sign.end() :]}"
    yield from (
        f"{expected}, 77777",
        f"{expected} + 10^{{-30}}",
        rf"\text{{not }} {expected}",
        rf"{expected} \text{{ or more}}",
    )
    if expected != "0" and not expected.endswith("= 0"):
        yield from (rf"{expected} \text{{ million}}", f"{expected}k")


def test_public_ground_truths_accept_equivalent_spellings(ground_truths):
    assert [
        (answer, expected)
        for expected in ground_truths
        for answer in generate_notations(expected)
        if not is_accepted(answer, expected)
    ] == []


def test_public_ground_truths_reject_perturbations(ground_truths):
    assert [
        (answer, expected)
        for expected in ground_truths
        for answer in generate_perturbations(expected)
        if is_accepted(answer, expected)
    ] == []
