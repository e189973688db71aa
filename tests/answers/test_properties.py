"""Seeded property tests of the extractor and the comparison."""

import random
from fractions import Fraction

import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from d3gen.answers import check_answer, extract_answer, symbolic_client

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
balanced = st.recursive(
    st.sampled_from(["1", "x", r"\{", r"\}", r"\\", "a b", "é"]),
    lambda inner: st.lists(inner | inner.map("{{{}}}".format), min_size=1, max_size=3).map("".join),
    max_leaves=8,
)
noise = st.lists(st.sampled_from(["{", "}", r"\boxed{", "$", "3", "\n"])).map("".join)


def is_accepted(answer, expected):
    return check_answer(rf"\boxed{{{answer}}}", expected).correct


@seeded
@given(noise, balanced, st.text("{$. 1\n"))
def test_last_box_is_extracted_from_any_context(before, content, after):
    assert extract_answer(rf"{before} text. \boxed{{{content}}}. {after}") == content


@seeded
@given(balanced)
def test_truncated_box_is_no_answer(content):
    for length in range(len(content) + 1):
        assert extract_answer(rf"\boxed{{1}} and \boxed{{{content[:length]}") is None


def generate_notations(number):
    sign, numerator, denominator = "-" * (number < 0), abs(number.numerator), number.denominator
    yield from (f"{sign}{numerator}/{denominator}", rf"\dfrac{{{sign}{3 * numerator}}}{{{3 * denominator}}}")
    yield rf"{sign}{numerator // denominator}\frac{{{numerator % denominator}}}{{{denominator}}}"
    yield rf"{sign}\sqrt{{{numerator**2}}} \cdot {denominator}^{{-1}}"
    if 1000 % denominator == 0:
        yield f"{sign}{numerator // denominator:,}.{numerator % denominator * 1000 // denominator:03d}"


@seeded
@given(st.fractions(-50, 50, max_denominator=40), st.sampled_from([0, Fraction(1, 8), -1]))
def test_numbers_match_if_and_only_if_equal(number, offset):
    for answer in generate_notations(number + offset):
        for expected in generate_notations(number):
            assert is_accepted(answer, expected) == (offset == 0), (answer, expected)


@seeded
@given(st.lists(st.integers(-3, 3), min_size=2, max_size=4), st.data())
def test_tuples_are_ordered_and_lists_are_not(items, data):
    others = data.draw(st.permutations(items) | st.lists(st.integers(-3, 3), min_size=2, max_size=4))
    answer, expected = (", ".join(map(str, side)) for side in (others, items))
    assert is_accepted(f"({answer})", f"({expected})") == (others == items)
    assert (
        is_accepted(answer, expected)
        == is_accepted(rf"\{{{answer}\}}", expected)
        == (sorted(others) == sorted(items))
    )


def test_exact_arithmetic_agrees_with_sympy(monkeypatch):
    monkeypatch.delattr(symbolic_client, "check_equality")  # none of this may need math-verify
    x, y = sympy.symbols("x y")
    atoms = [
        x,
        y,
        sympy.pi,
        sympy.I,
        sympy.sqrt(2),
        sympy.sqrt(6),
        sympy.cbrt(4),
        sympy.Rational(-2, 3),
        sympy.S(5),
    ]
    rng = random.Random(0)
    for _ in range(100):
        a, b, c, d = rng.sample(atoms, 4)
        formula = (a + b) ** 2 * (c - d) / (a + d)
        answer, expected, other = map(sympy.latex, (formula, sympy.expand(formula), formula + c / 10**20))
        assert is_accepted(answer, expected), (answer, expected)
        assert not is_accepted(other, expected), (other, expected)


TOKENS = r"""
0 1 23 . , ; : + - * / ^ _ = < \ge \ne \in ( ) [ ] { } \{ \} | ! % ° \$ $ & \\ x e i m f E π ½ ² ٣ ¶
\frac \sqrt \binom \sin \log \pm \cup \infty \overline \text{cm} \text{or} million \mathbb{R} \setminus
\begin{pmatrix} \end{pmatrix} \over \approx
"""


def test_malformed_input_never_raises(monkeypatch):
    monkeypatch.setattr(symbolic_client, "check_equality", lambda *request: (False, 0.0))
    rng = random.Random(0)
    for _ in range(5000):
        answer, other = (
            rng.choice(["", " "]).join(rng.choices(TOKENS.split(), k=rng.randint(1, 7))) for _ in "ab"
        )
        assert not is_accepted(answer, "987654")
        assert check_answer(rf"\boxed{{{answer}}}", other).reason in (
            "correct",
            "wrong",
            "no_answer",
            "timeout",
        )
