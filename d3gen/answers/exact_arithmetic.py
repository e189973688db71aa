"""Exact arithmetic on rationals, their roots, i, pi, e and variables.

A value is a quotient of polynomials. Roots are kept as powers of primes with exponents between 0 and 1,
and i as (-1)^(1/2). Products of these are linearly independent over the rationals, so a polynomial has
one form, and two values are equal if and only if their cross products are.
"""

import math
from collections import Counter
from fractions import Fraction

from d3gen.answers.expression_parser import CONSTANTS, Expression

type Monomial = frozenset[tuple[int | str, Fraction | int]]  # (prime, -1 or symbol; its exponent)
type Polynomial = dict[Monomial, Fraction]  # no coefficient is 0
type Quotient = tuple[Polynomial, Polynomial]

MAX_BITS = 50_000  # of one number: enough for 2^49999 and 4000!
MAX_COST = 30_000  # products of two terms in one check, a long number counting as several
_MAX_TRIAL_DIVISOR = 10_000


class UnsupportedExpression(Exception):
    """Exact arithmetic cannot evaluate it: a logarithm, a nested root, a variable exponent."""


def _make_constant(value: Fraction | int) -> Polynomial:
    return {frozenset(): Fraction(value)} if value else {}


_ONE = _make_constant(1)


def _add_polynomials(left: Polynomial, right: Polynomial) -> Polynomial:
    sums = left | {monomial: left.get(monomial, 0) + factor for monomial, factor in right.items()}
    return {monomial: factor for monomial, factor in sums.items() if factor}


def _to_rational(value: Quotient) -> Fraction:
    numerator, denominator = value
    if any(numerator) or any(denominator):
        raise UnsupportedExpression
    return numerator.get(frozenset(), 0) / denominator[frozenset()]


def _count_bits(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())


class ExactArithmetic:
    """Raises OverflowError past its limits, and ZeroDivisionError for a formula with no value."""

    def __init__(self) -> None:
        self.cost = 0

    def are_equal(self, left: Expression, right: Expression) -> bool:
        (a, b), (c, d) = self.evaluate(left), self.evaluate(right)
        return self.multiply(a, d) == self.multiply(c, b)

    def approximate(self, expression: Expression) -> float:
        """The value of a real constant, in floating point."""
        bases: dict[int | str, float] = {"pi": math.pi, "e": math.e}
        parts = []
        for polynomial in self.evaluate(expression):
            if any(
                base == -1 or _select_variables(monomial) for monomial in polynomial for base, _ in monomial
            ):
                raise UnsupportedExpression
            terms = (
                factor
                * math.prod(float(bases.get(base, base)) ** float(exponent) for base, exponent in monomial)
                for monomial, factor in polynomial.items()
            )
            parts.append(math.fsum(terms))
        return parts[0] / parts[1]

    def are_proportional(self, left: Expression, right: Expression) -> bool:
        """Whether `left = 0` and `right = 0` are one equation, up to a constant factor."""
        first, second = self.evaluate(left)[0], self.evaluate(right)[0]
        variables = next(filter(None, map(_select_variables, first)), None)
        if variables is None:
            return False
        first_factor, second_factor = (
            {
                monomial - variables: factor
                for monomial, factor in side.items()
                if _select_variables(monomial) == variables
            }
            for side in (first, second)
        )
        return bool(second_factor) and self.multiply(first, second_factor) == self.multiply(
            second, first_factor
        )

    def evaluate(self, expression: Expression) -> Quotient:
        self.add_cost(1)
        match expression:
            case ("opaque", *_):
                return {frozenset([(repr(expression), 1)]): Fraction(1)}, _ONE
            case ("integer", digits):
                return _make_constant(int(digits)), _ONE
            case ("symbol", name):
                return {frozenset([(-1, Fraction(1, 2)) if name == "i" else (name, 1)]): Fraction(1)}, _ONE
        operation, operands = expression[0], [self.evaluate(operand) for operand in expression[1:]]
        a, b = operands[0]
        match operation:
            case "add":
                for c, d in operands[1:]:
                    a, b = _add_polynomials(self.multiply(a, d), self.multiply(c, b)), self.multiply(b, d)
                return a, b
            case "multiply":
                for c, d in operands[1:]:
                    a, b = self.multiply(a, c), self.multiply(b, d)
                return a, b
            case "divide":
                c, d = self.raise_to_power(operands[1], Fraction(-1))
                return self.multiply(a, c), self.multiply(b, d)
            case "power":
                return self.raise_to_power(operands[0], _to_rational(operands[1]))
            case "root":
                return self.raise_to_power(operands[0], 1 / _to_rational(operands[1]))
            case "abs" | "floor" | "ceiling":
                number = _to_rational(operands[0])
                results = {
                    "abs": abs(number),
                    "floor": Fraction(number // 1),
                    "ceiling": Fraction(-(-number // 1)),
                }
                return _make_constant(results[operation]), _ONE
            case "factorial" | "binomial":
                return _make_constant(self.count_arrangements(*map(_to_rational, operands))), _ONE
        raise UnsupportedExpression

    def add_cost(self, cost: int, bits: int = 0) -> None:
        self.cost += cost + (bits // 1000) ** 2
        if self.cost > MAX_COST or bits > MAX_BITS:
            raise OverflowError(f"exact arithmetic exceeds {MAX_COST=} or {MAX_BITS=}")

    def multiply(self, left: Polynomial, right: Polynomial) -> Polynomial:
        if left == _ONE or right == _ONE:
            return right if left == _ONE else left
        product: Polynomial = {}
        for first, first_factor in left.items():
            for second, second_factor in right.items():
                exponents, factor = dict(first), first_factor * second_factor
                self.add_cost(1 + len(first) + len(second), _count_bits(factor))
                for base, exponent in second:
                    exponents[base] = exponents.get(base, 0) + exponent
                    if isinstance(base, int) and exponents[base] >= 1:
                        exponents[base] -= 1
                        factor *= base
                monomial = frozenset(entry for entry in exponents.items() if entry[1])
                product[monomial] = product.get(monomial, 0) + factor
        return {monomial: factor for monomial, factor in product.items() if factor}

    def raise_to_power(self, base: Quotient, exponent: Fraction) -> Quotient:
        if exponent <= 0 and not base[0]:
            raise ZeroDivisionError
        if exponent < 0:
            base, exponent = (base[1], base[0]), -exponent
        if exponent.denominator > 1:
            base = self.take_root(_to_rational(base), exponent.denominator)
        self.add_cost(exponent.numerator.bit_length())
        a, b = _ONE, _ONE
        for bit in f"{exponent.numerator:b}":
            a, b = self.multiply(a, a), self.multiply(b, b)
            if bit == "1":
                a, b = self.multiply(a, base[0]), self.multiply(b, base[1])
        return a, b

    def take_root(self, number: Fraction, degree: int) -> Quotient:
        """An odd root of a negative number is the real root."""
        if number < 0 and degree % 2 == 0 and degree > 2:
            raise UnsupportedExpression
        if number == 0:
            return {}, _ONE
        primes = self.factorize(abs(number.numerator))
        primes.subtract(self.factorize(number.denominator))
        factor = Fraction(-1 if number < 0 and degree > 2 else 1)
        roots = [(-1, Fraction(1, 2))] if number < 0 and degree == 2 else []
        for prime, count in primes.items():
            factor *= Fraction(prime) ** (count // degree)
            if count % degree:
                roots.append((prime, Fraction(count % degree, degree)))
        return {frozenset(roots): factor}, _ONE

    def factorize(self, number: int) -> Counter[int]:
        primes: Counter[int] = Counter()
        if number > _MAX_TRIAL_DIVISOR**2:
            raise UnsupportedExpression
        self.add_cost(math.isqrt(number) // 20)
        for divisor in range(2, math.isqrt(number) + 1):
            while number % divisor == 0:
                primes[divisor] += 1
                number //= divisor
        if number > 1:
            primes[number] += 1
        return primes

    def count_arrangements(self, *numbers: Fraction) -> int:
        """n! for one number, n choose k for two."""
        if any(number < 0 or number.denominator > 1 for number in numbers):
            raise UnsupportedExpression
        n, *k = map(int, numbers)
        factors = max(0, min(k[0], n - k[0])) if k else n
        self.add_cost(1, factors * n.bit_length())
        return math.comb(n, *k) if k else math.factorial(n)


def _select_variables(monomial: Monomial) -> Monomial:
    return frozenset(entry for entry in monomial if isinstance(entry[0], str) and entry[0] not in CONSTANTS)
