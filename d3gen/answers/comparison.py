"""Equivalence of a parsed answer and a parsed ground truth."""

import math
import re
from dataclasses import replace
from functools import cached_property, reduce

from d3gen.answers import symbolic_client
from d3gen.answers.answer_parser import (
    INFINITY,
    MINUS_INFINITY,
    AnswerList,
    AnswerTuple,
    Assignment,
    Choice,
    Equation,
    ParsedAnswer,
    Quantity,
    SetOperation,
    TextAnswer,
    is_constant,
    parse_answer,
)
from d3gen.answers.exact_arithmetic import ExactArithmetic, UnsupportedExpression
from d3gen.answers.expression_parser import (
    Expression,
    collect_symbols,
    convert_to_radians,
    negate,
    rename_symbols,
)
from d3gen.answers.normalization import normalize
from d3gen.answers.question import Question
from d3gen.answers.units import are_compatible

SYMBOLIC_TIMEOUT_SECONDS = 1.0  # of CPU time, so that a busy machine gives the same verdicts

type Items = tuple[ParsedAnswer, ...]


class Comparison:
    """One check. Its limits apply to the whole answer, however many items that has."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self.arithmetic = ExactArithmetic()
        self.remaining_seconds = SYMBOLIC_TIMEOUT_SECONDS

    def matches(self, answer: ParsedAnswer, expected: ParsedAnswer) -> bool:
        """For whole answers, where {5} equals 5 and an option's letter equals its text."""
        answer, expected = _unwrap_singleton(answer), _unwrap_singleton(expected)
        match answer:
            case AnswerList(",", [first, second]) if self.options:  # `12, B`, where option B is 12
                for value, label in ((first, second), (second, first)):
                    if not _get_letter(value) and self.find_options(value) == [letter := _get_letter(label)]:
                        answer = Choice(letter or "", value)
        if isinstance(answer, Choice) and self.contradicts_options(answer):
            return False
        if self.are_equal(answer, expected):
            return True
        if isinstance(answer, AnswerList) and answer.kind == "or":  # 1/2 or 0.5
            return all(self.are_equal(item, expected) for item in answer.items)
        if isinstance(expected, AnswerList) and expected.kind == "or":
            return all(self.are_equal(answer, item) for item in expected.items)
        letter, expected_letter = _get_letter(answer), _get_letter(expected)
        if bool(letter) != bool(expected_letter):
            return self.find_options(expected if letter else answer) == [letter or expected_letter]
        return False

    @cached_property
    def options(self) -> dict[str, ParsedAnswer]:
        return {letter: parse_answer(normalize(text[:200])) for letter, text in self.question.options.items()}

    def find_options(self, value: ParsedAnswer) -> list[str]:
        return [letter for letter, option in self.options.items() if self.are_equal(value, option)]

    def is_selection(self, text: str) -> bool:
        """Whether `text` is the letters of several options, none of which is itself a sequence of letters."""
        options = self.question.options
        return (
            list(text.upper()) == [letter for letter in options if letter in text.upper()]
            and not self.question.requires_order
            and not any(len(option) == len(text) and option.isalpha() for option in options.values())
        )

    def contradicts_options(self, choice: Choice) -> bool:
        """Whether the text is another option's, or another number than the option with that letter has."""
        letters, option = self.find_options(choice.value), self.options.get(choice.letter)
        are_numbers = option is not None and is_constant(option) and is_constant(choice.value)
        return choice.letter not in letters and (bool(letters) or are_numbers)

    def are_equal(self, answer: ParsedAnswer, expected: ParsedAnswer) -> bool:
        if answer == expected:
            return True
        self.arithmetic.add_cost(1)
        match answer, expected:
            case Quantity(), Quantity():
                return self.are_equal_quantities(answer, expected)
            case TextAnswer(text, None), TextAnswer(expected_text, None) if self.is_selection(expected_text):
                return sorted(text) == list(expected_text)  # `DB` for `BD`
            case TextAnswer(text, unit), TextAnswer(expected_text, expected_unit):
                return text == expected_text and are_compatible(unit, expected_unit, self.question)
            case (TextAnswer(text), Quantity(("symbol", name))) | (
                Quantity(("symbol", name)),
                TextAnswer(text),
            ):
                return len(text) == 1 and text == name.lower()
            case Choice(letter, value), Choice(expected_letter, expected_value):
                return letter == expected_letter and self.are_equal(value, expected_value)
            case (Choice(letter, value), other) | (other, Choice(letter, value)):
                if other_letter := _get_letter(other):
                    return letter == other_letter
                return self.are_equal(*((value, other) if other is expected else (other, value)))
            case (TextAnswer(text), AnswerList(kind, items)) | (AnswerList(kind, items), TextAnswer(text)):
                letters = [(_get_letter(item) or "?").lower() for item in items]  # `A, D` for `AD`
                is_selection = list(text) == sorted(set(text)) and not self.question.requires_order
                if kind != "or" and re.fullmatch("[a-h]{2,}", text):
                    return list(text) == (sorted(letters) if is_selection else letters)
            case AnswerTuple(kind, items, role), AnswerTuple() if kind == expected.kind:
                roles = {role, expected.role}
                return roles != {"point", "interval"} and self.are_equal_in_order(items, expected.items)
            case AnswerList(), AnswerList():
                return self.are_equal_lists(answer, expected)
            case Assignment(name, value), Assignment() if name == expected.name:
                return self.are_equal(value, expected.value)
            case Equation(sides), Assignment(_, value) if is_constant(value) and not all(
                map(is_constant, sides)
            ):
                return False  # 2x = 10 has the root of x = 5, but is not solved
            case (Assignment() | Equation(), Assignment() | Equation()) if self.are_equal_equations(
                answer, expected
            ):
                return True
            case Assignment(), Assignment():
                return self.are_equal_functions(answer, expected)
        if (simplified := self.simplify(answer)) is not None:
            return self.are_equal(simplified, expected)
        if (simplified := self.simplify(expected)) is not None:
            return self.are_equal(answer, simplified)
        is_set_operation = isinstance(answer, SetOperation) or isinstance(expected, SetOperation)
        return is_set_operation and self.are_equal_sets(answer, expected)

    def simplify(self, answer: ParsedAnswer) -> ParsedAnswer | None:
        """What an answer also denotes when it is compared with one of another type."""
        match answer:
            case Assignment(_, value):
                return value
            case Equation([*steps, result]) if all(map(is_constant, answer.sides)):  # 8 + 8 + 15 = 31
                steps = [replace(step, literal_operator=None) for step in steps if isinstance(step, Quantity)]
                return result if all(self.are_equal(step, result) for step in steps) else None
            case AnswerList("set" | "," | ";", items) if coordinates := _get_coordinates(items):
                return None if self.question.requests_interval else AnswerTuple("()", coordinates, "point")
            case AnswerTuple("matrix", rows):  # a column vector is a tuple
                column = tuple(
                    row.items[0] for row in rows if isinstance(row, AnswerTuple) and len(row.items) == 1
                )
                return AnswerTuple("()", column, "point") if len(column) == len(rows) else None
        return None

    def are_equal_quantities(self, answer: Quantity, expected: Quantity) -> bool:
        operators = {answer.literal_operator, expected.literal_operator}
        if ("-" in operators or None not in operators) and answer.expression != expected.expression:
            return False  # 20-29 is a range, and 2*6 against 3*4 a pair of dimensions
        if (answer.unit is None) != (expected.unit is None) and any(
            map(_is_pi_in_degrees, (answer, expected))
        ):
            return False  # a multiple of pi without a unit is in radians
        for first in filter(None, (answer, answer.measurement)):
            for second in filter(None, (expected, expected.measurement)):
                if are_compatible(first.unit, second.unit, self.question) and self.are_equal_values(
                    first.expression, second.expression
                ):
                    return True
        return self.is_angle_in_radians(answer, expected, "radian") or self.is_angle_in_radians(
            expected, answer, "degree"
        )

    def is_angle_in_radians(self, degrees: Quantity, radians: Quantity, requested_unit: str) -> bool:
        """Whether `radians` is the angle `degrees`, and the question does not name `requested_unit`."""
        return (
            degrees.unit is not None
            and degrees.unit.names == ("degree",)
            and (radians.unit is None or radians.unit.names == ("radian",))
            and collect_symbols(radians.expression) == {"pi"}
            and requested_unit not in self.question.text.lower()
            and self.are_equal_values(convert_to_radians(degrees.expression), radians.expression)
        )

    def are_equal_lists(self, answer: AnswerList, expected: AnswerList) -> bool:
        items, expected_items = answer.items, expected.items
        coordinates, expected_coordinates = _get_coordinates(items), _get_coordinates(expected_items)
        if coordinates and expected_coordinates:
            is_disjunction = (answer.kind == "or", expected.kind == "or")
            return len(set(is_disjunction)) == 1 and self.are_equal_in_any_order(items, expected_items)
        if _has_names(items) != _has_names(expected_items) and (coordinates or expected_coordinates):
            return self.are_equal_in_order(coordinates or items, expected_coordinates or expected_items)
        if expected.kind == ";":
            return answer.kind in (";", ",") and self.are_equal_in_order(items, expected_items)
        has_tuples = any(isinstance(item, AnswerTuple) for item in expected_items)
        if expected.kind == "," and not has_tuples and self.question.requires_order:
            return self.are_equal_in_order(items, expected_items)
        return self.are_equal_in_any_order(items, expected_items)

    def are_equal_in_order(self, items: Items, expected_items: Items) -> bool:
        return len(items) == len(expected_items) and all(map(self.are_equal, items, expected_items))

    def are_equal_in_any_order(self, items: Items, expected_items: Items) -> bool:
        if len(items) != len(expected_items):
            return False
        unmatched = list(expected_items)
        for item in items:
            candidates = (candidate for candidate in unmatched if self.are_equal(item, candidate))
            if (match := item if item in unmatched else next(candidates, None)) is None:
                return False
            unmatched.remove(match)
        return True

    def are_equal_sets(self, answer: ParsedAnswer, expected: ParsedAnswer) -> bool:
        """Sets of real numbers are compared by membership, and others operand by operand."""
        try:
            endpoints = self.sort_endpoints([*_collect_endpoints(answer), *_collect_endpoints(expected)])
            return _get_regions(answer, endpoints) == _get_regions(expected, endpoints)
        except (UnsupportedExpression, ZeroDivisionError):
            if not (isinstance(answer, SetOperation) and isinstance(expected, SetOperation)):
                return False
            compare = self.are_equal_in_order if answer.kind == "difference" else self.are_equal_in_any_order
            return answer.kind == expected.kind and compare(answer.items, expected.items)

    def sort_endpoints(self, endpoints: list[ParsedAnswer]) -> dict[ParsedAnswer, int]:
        """The index of each endpoint on the real line: even, with the odd indices for the gaps between."""
        indices: dict[ParsedAnswer, int] = {MINUS_INFINITY: 0}
        values = []
        for endpoint in set(endpoints) - {MINUS_INFINITY, INFINITY}:
            if not isinstance(endpoint, Quantity) or endpoint.unit or endpoint.literal_operator:
                raise UnsupportedExpression
            values.append((self.arithmetic.approximate(endpoint.expression), endpoint))
        index, previous = 0, None
        for value, endpoint in sorted(values, key=lambda pair: pair[0]):
            if previous is None or not math.isclose(value, previous[0], rel_tol=1e-9, abs_tol=1e-9):
                index += 2
            elif not self.arithmetic.are_equal(endpoint.expression, previous[1].expression):
                raise UnsupportedExpression  # too close for floating point to order
            indices[endpoint], previous = index, (value, endpoint)
        return indices | {INFINITY: index + 2}

    def are_equal_functions(self, answer: Assignment, expected: Assignment) -> bool:
        """f(t) = 4t and f(x) = 4x define the same function."""
        calls = [
            re.fullmatch(r"(.+)\(([a-df-hj-z](?:,[a-df-hj-z])*)\)", side.name) for side in (answer, expected)
        ]
        if not (
            calls[0] and calls[1] and calls[0][1] == calls[1][1] and len(calls[0][2]) == len(calls[1][2])
        ):
            return False
        bodies = []
        for call, body in zip(filter(None, calls), (answer.value, expected.value), strict=True):
            if not isinstance(body, Quantity) or body.unit:
                return False
            parameters = {name: f"parameter {index}" for index, name in enumerate(call[2].split(","))}
            bodies.append(rename_symbols(body.expression, parameters))
        # Two constants are values at two points: f(a) = 3 does not say that f(b) = 3.
        return "parameter 0" in collect_symbols(bodies[0]) and self.are_equal_values(*bodies)

    def are_equal_equations(self, answer: Assignment | Equation, expected: Assignment | Equation) -> bool:
        first, second = (
            side.equation if isinstance(side, Assignment) else side for side in (answer, expected)
        )
        if first is None or second is None:
            return False
        match *first.sides, None, *second.sides:
            case Quantity(a, None), Quantity(b, None), None, Quantity(c, None), Quantity(d, None):
                left, right = ("add", a, negate(b)), ("add", c, negate(d))
                try:
                    if self.arithmetic.are_proportional(left, right):
                        return True
                except UnsupportedExpression:
                    return self.are_equal_values(left, right) or self.are_equal_values(left, negate(right))
                except ZeroDivisionError:
                    return False
        return self.are_equal_in_any_order(first.sides, second.sides)

    def are_equal_values(self, answer: Expression, expected: Expression) -> bool:
        if answer == expected:
            return True
        try:
            return self.arithmetic.are_equal(answer, expected)
        except ZeroDivisionError:
            return False
        except UnsupportedExpression:
            is_equal, seconds = symbolic_client.check_equality(answer, expected, self.remaining_seconds)
            self.remaining_seconds -= seconds
            return is_equal


def _unwrap_singleton(answer: ParsedAnswer) -> ParsedAnswer:
    match answer:
        case AnswerList("set", [Quantity() as member]):
            return member
    return answer


def _is_pi_in_degrees(quantity: Quantity) -> bool:
    is_in_degrees = quantity.unit is not None and quantity.unit.names == ("degree",)
    return is_in_degrees and "pi" in collect_symbols(quantity.expression)


def _get_letter(answer: ParsedAnswer) -> str | None:
    """The choice letter, in upper case, if `answer` is a single letter."""
    match answer:
        case TextAnswer(letter, None) | Quantity(("symbol", letter), None) if len(letter) == 1:
            return (
                letter.upper()
                if letter.isalpha() and (letter.isupper() or isinstance(answer, TextAnswer))
                else None
            )
    return None


def _has_names(items: Items) -> bool:
    return any(isinstance(item, Assignment) for item in items)


def _get_coordinates(items: Items) -> Items:
    """The values of `x = 6, y = 2` as coordinates; empty for any other list, such as the roots x_1, x_2."""
    values = {item.name: item.value for item in items if isinstance(item, Assignment)}
    if len(values) < len(items) or len({name.partition("_")[0] for name in values}) < 2:
        return ()
    names = "".join(sorted(values))
    is_alphabetical = any(names in sequence for sequence in ("abcdefgh", "mn", "pqrs", "xyz"))
    return tuple(values[name] for name in (sorted(values) if is_alphabetical else values))


def _collect_endpoints(answer: ParsedAnswer) -> list[ParsedAnswer]:
    match answer:
        case SetOperation(_, items):
            return [endpoint for item in items for endpoint in _collect_endpoints(item)]
        case AnswerList("set" | "," | "or", items):
            return list(items)
        case AnswerTuple("()" | "[]" | "(]" | "[)", [_, _] as items, None | "interval"):
            return list(items)
    raise UnsupportedExpression


def _get_regions(answer: ParsedAnswer, indices: dict[ParsedAnswer, int]) -> set[int]:
    """The indices of the endpoints and gaps that a set contains."""
    match answer:
        case SetOperation(kind, items):
            return reduce(getattr(set, kind), (_get_regions(item, indices) for item in items))
        case AnswerList(_, items):
            return {indices[item] for item in items}
        case AnswerTuple(brackets, [low, high]) if indices[low] < indices[high]:
            return set(range(indices[low] + (brackets[0] == "("), indices[high] + (brackets[1] == "]")))
    raise UnsupportedExpression
