"""The parser from normalized text to an expression tree. It parses all of the text or raises ParseError."""

import re
from typing import Any

from d3gen.answers.normalization import CROSS, GREEK_LETTERS, TEXT_MARKER, VECTOR_MARKER

# (operation, *operands). The leaves are ("integer", digits) and ("symbol", name). An "opaque" node, such as a
# call of an unknown function or a product that may not commute, equals only an identical node.
type Expression = tuple[Any, ...]

CONSTANTS = frozenset({"pi", "e", "i"})
TRIGONOMETRIC_FUNCTIONS = ("sin", "cos", "tan", "cot", "sec", "csc")
FUNCTIONS = (
    *("sinh", "cosh", "tanh", "ln", "log", "exp"),
    *TRIGONOMETRIC_FUNCTIONS,
    *(f"arc{name}" for name in TRIGONOMETRIC_FUNCTIONS),
)
SYMBOL_COMMANDS = "|".join([*GREEK_LETTERS.values(), "var(?:phi|theta|rho|pi|sigma|kappa)", "hbar", "ell"])

_PLAIN_NAMES = "|".join([*FUNCTIONS, "sqrt", "pi"])  # also recognised without a backslash
FUNCTION_OR_SYMBOL_NAME = re.compile(f"(?:{_PLAIN_NAMES}).?|{SYMBOL_COMMANDS}")
_ACCENTS = ("vec", "hat", "tilde", "overline", "overrightarrow")
_TOKEN = re.compile(
    rf"""
      (?P<repeating> [0-9]*\.[0-9]* \ ? \\(?:overline|dot) \ ? (?:\{{[0-9]+\}}|[0-9]) )
      # 2e-1 is left to Euler's number; 2e-01, 2.0e-1, 1e-1 and 2e-7 are what programs print.
    | (?P<scientific> (?:[0-9]*\.[0-9]+|1)e[-+]?[0-9]+ | [0-9.]+(?:E[-+]?|e|e[-+](?!1\b))[0-9]+ )
    | (?P<decimal> [0-9]*\.[0-9]+ | [0-9]+ )
    | \\(?P<command> [a-zA-Z]+ )
    | (?P<name> {_PLAIN_NAMES} | (?<![a-zA-Z])(?=[a-zA-Z]{{3}})(?:{SYMBOL_COMMANDS})(?![a-zA-Z]) )
    | \S
    """,
    re.VERBOSE,
)
_CLOSING_TOKENS = {"(": ")", "[": "]", "{": "}", "|": "|", "lfloor": "rfloor", "lceil": "rceil"}
_BRACKET_OPERATIONS = {"|": "abs", "lfloor": "floor", "lceil": "ceiling"}
_SYMBOL = re.compile(f"[a-zA-Z]|{SYMBOL_COMMANDS}")
# Matched against tokens with a space after each: 2 1/4, 2\frac{1}{4}, 2\frac1{4}, 2\frac14.
_MIXED_NUMBER = re.compile(
    r"([0-9]+) (?:([0-9]+) / ([0-9]+) |frac (?:\{ ([0-9]+) \} |([0-9]) ?)(?:\{ ([0-9]+) \} |([0-9]) ))"
)
_NUMBER = re.compile(r"\.?[0-9]")
# Notation that looks like arithmetic and is not.
_NOT_ARITHMETIC = re.compile(
    r"(?:\}\{|/\(?) *d *[a-zA-Z\\]|(?<![a-zA-Z\\])d[xyzt](?![a-zA-Z])"  # a derivative or a differential
    r"|(?<![a-zA-Z\\])[dD][a-zA-Z]\b *(?:\}\{|/\(?|(?=d[a-z\\]))[0-9 ]*[dD][a-zA-Z\\]"  # 2dV/3dr, Dv/Dt
    r"|(?<![a-zA-Z\\])([a-zA-Z])\1"  # a doubled letter: ii, XX
    r"|\.[0-9]+\([0-9]+\)"  # a repeating decimal or an uncertainty: 0.1(6)
    r"|[0-9]/[0-9]+/[0-9]|(?<![0-9.])0[0-9]/|/0[0-9]"  # a date
    r"|\\[a-zA-Z](?![a-zA-Z])"
)


class ParseError(ValueError):
    """The text is not a formula, or has more than one interpretation."""


def make_integer(value: int | str) -> Expression:
    return ("integer", str(int(value)))


def negate(expression: Expression) -> Expression:
    return ("multiply", make_integer(-1), expression)


def collect_symbols(expression: Expression) -> set[str]:
    if expression[0] in ("integer", "symbol", "label"):
        return {expression[1]} if expression[0] == "symbol" else set()
    return set().union(*map(collect_symbols, expression[1:]))


def collect_variables(expression: Expression) -> set[str]:
    return collect_symbols(expression) - CONSTANTS


def rename_symbols(expression: Expression, names: dict[str, str]) -> Expression:
    if expression[0] in ("integer", "symbol", "label"):
        return (
            ("symbol", names.get(expression[1], expression[1])) if expression[0] == "symbol" else expression
        )
    return (expression[0], *(rename_symbols(operand, names) for operand in expression[1:]))


def is_word(letters: str) -> bool:
    """Whether a run of letters is a word (`east`), not a product (`xy`, `abc`, `pi`, `sinx`)."""
    letters = re.sub(f"^(?:{_PLAIN_NAMES})(?=.?$)", "", letters)
    codes = sorted(map(ord, letters))
    is_consecutive = letters.islower() and codes == list(range(codes[0], codes[0] + len(codes)))
    return len(letters) > 2 and not is_consecutive


def parse_expression(text: str) -> Expression:
    outside_subscripts = re.sub(r"_\{[^{}]*\}", "", text)
    for marker, letters in re.findall(rf"(?<![\\a-zA-Z])({TEXT_MARKER}?)([a-zA-Z]+)", outside_subscripts):
        if is_word(letters) and (marker or (len(letters) > 3 and not _SYMBOL.fullmatch(letters))):
            raise ParseError(text)
    if _NOT_ARITHMETIC.search(outside_subscripts.replace(TEXT_MARKER, "")):
        raise ParseError(text)
    parser = _Parser(text.replace(TEXT_MARKER, ""))
    expression = parser.parse_sum()
    parser.expect("")
    return expression


def _parse_number(token: str) -> Expression:
    if scientific := re.fullmatch("([0-9.]+)[eE](.+)", token):
        power = ("power", make_integer(10), make_integer(scientific[2]))
        return ("multiply", _parse_number(scientific[1]), power)
    if not (parts := re.fullmatch(r"([0-9]*)\.?([0-9]*)(?: ?\\[a-z]+ ?\{?([0-9]+)\}?)?", token)):
        raise ParseError(token)
    integer_digits, fraction_digits, period = parts.groups()
    value, scale = int(integer_digits + fraction_digits or 0), 10 ** len(fraction_digits)
    if period:
        nines = 10 ** len(period) - 1
        value, scale = value * nines + int(period), scale * nines
    return make_integer(value) if scale == 1 else ("divide", make_integer(value), make_integer(scale))


class _Parser:
    """Recursive descent, from the lowest precedence to the highest."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.vectors = set(re.findall(rf"{VECTOR_MARKER}\\?([a-zA-Z]+)", text))
        tokens = _TOKEN.finditer(text.replace(VECTOR_MARKER, ""))
        self.tokens = [token["command"] or token[0] for token in tokens][::-1]  # the next token is the last
        self.open_bar_count = 0

    def peek(self, distance: int = 0) -> str:
        return self.tokens[-1 - distance] if distance < len(self.tokens) else ""

    def consume(self) -> str:
        return self.tokens.pop() if self.tokens else ""

    def accept(self, token: str) -> bool:
        if is_next := self.peek() == token:
            self.consume()
        return is_next

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise ParseError(f"expected {token!r}")

    def parse_sum(self) -> Expression:
        terms = [self.parse_product()]
        while self.peek() in ("+", "-"):
            terms.append(self.parse_product())
        return terms[0] if len(terms) == 1 else ("add", *terms)

    def parse_product(self) -> Expression:
        product = self.parse_signed()
        while (operator := self.peek()) in ("*", CROSS, "/"):
            self.consume()
            if operator == "/":  # one factor only, so that the ambiguous 1/2x is a ParseError
                divisor = negate(self.parse_power()) if self.accept("-") else self.parse_power()
                product = ("divide", product, divisor)
                continue
            factors = [product, self.parse_signed()]
            is_cross_product = operator == CROSS and all(collect_symbols(node) - {"pi"} for node in factors)
            product = ("opaque", ("label", CROSS), *factors) if is_cross_product else self.multiply(factors)
        return product

    def multiply(self, factors: list[Expression]) -> Expression:
        """Capital and bold letters may be matrices, so the factors that contain them keep their order."""
        has_transpose = any(factor[0] == "power" and factor[2] == ("symbol", "T") for factor in factors)
        names = [
            {name for name in collect_symbols(factor) if has_transpose or self.may_be_matrix(name)}
            for factor in factors
        ]
        ordered = [factor for factor, matrices in zip(factors, names, strict=True) if matrices]
        if len(ordered) > 1 and len(set().union(*names)) > 1:
            factors = [*(factor for factor in factors if factor not in ordered), ("opaque", *ordered)]
        return factors[0] if len(factors) == 1 else ("multiply", *factors)

    def may_be_matrix(self, name: str) -> bool:
        name = name.partition("_")[0]
        return name.isupper() or name in self.vectors or name.startswith(_ACCENTS)

    def parse_signed(self) -> Expression:
        self.accept("+")
        return negate(self.parse_signed()) if self.accept("-") else self.parse_implicit_product()

    def parse_implicit_product(self, stop_tokens: tuple[str, ...] = ()) -> Expression:
        factors = [self.parse_mixed_number() or self.parse_power()]
        while self.peek() not in stop_tokens and self.is_factor_next(factors[-1]):
            factors.append(self.parse_power())
        return factors[0] if len(factors) == 1 else self.multiply(factors)

    def is_factor_next(self, previous: Expression) -> bool:
        token = self.peek()
        if _NUMBER.match(token):  # 2^n 3^m is a product; `2 3` and `x2` are not
            return self.peek(1) == "^" and previous[0] not in ("integer", "symbol")
        if token == "|":
            return not self.open_bar_count
        if token == "{" and previous[0] == "integer" and self.peek(1).isdecimal():  # 2{3} is typeset as 23
            return False
        starts_factor = token in (*_CLOSING_TOKENS, *FUNCTIONS, *_ACCENTS, "frac", "binom", "sqrt", "√")
        return starts_factor or bool(_SYMBOL.fullmatch(token))

    def parse_mixed_number(self) -> Expression | None:
        if not (mixed := _MIXED_NUMBER.match(" ".join(self.tokens[:-9:-1]) + " ")):
            return None
        del self.tokens[-mixed[0].count(" ") :]
        integer, numerator, denominator = (make_integer(digits) for digits in mixed.groups() if digits)
        return ("add", integer, ("divide", numerator, denominator))

    def parse_power(self) -> Expression:
        name = self.peek() if _SYMBOL.fullmatch(self.peek()) else None
        base = self.parse_atom()
        if name and self.is_call_next(name):
            base, name = ("opaque", ("label", self.peek()), base, self.parse_atom()), None
        if self.accept("!"):
            base = ("factorial", base)
        if self.accept("°"):
            base = convert_to_radians(base)
        if not self.accept("^"):
            return base
        power = ("power", base, self.parse_exponent())
        if name and name not in CONSTANTS and self.is_call_next(name):  # f^{-1}(2)
            return ("opaque", ("label", self.peek()), power, self.parse_atom())
        return power

    def is_call_next(self, name: str) -> bool:
        """Whether the bracket after the symbol `name` holds an argument, as in F(5), and not a factor."""
        if self.peek() not in ("(", "["):
            return False
        if name in ("pi", "i"):
            return bool(re.fullmatch(r"\\?pi ?\([0-9]+\)", self.text))  # the prime-counting function
        depth, is_sum = 0, False
        for index, token in enumerate(reversed(self.tokens)):
            depth += (token in "([{") - (token in ")]}")
            is_sum |= depth == 1 and index > 1 and token in "+-"
            if depth == 0:
                break
        # A factor needs brackets only if it is a sum. A symbol that also occurs without them is a variable.
        pattern = rf"(?<!\\){name}" if len(name) == 1 else name
        uses = re.findall(rf"{pattern}(?:[_^](?:\w|\{{[^{{}}]*\}}))* ?([(\[]?)", self.text)
        is_conventional_variable = (
            name.islower() and len(name) == 1 and name not in "fghpuy" and len(uses) == 1
        )
        # A sequence or a signal at a shifted index: a(n+1), x(t-1). In k(n-1) the letter is a count.
        if name not in "dkm" and re.fullmatch(r"\([nt][-+][0-9]+\)", "".join(self.tokens[:-6:-1])):
            is_conventional_variable = False
        return not (is_sum and ("" in uses or is_conventional_variable))

    def parse_exponent(self) -> Expression:
        return negate(self.parse_atom()) if self.accept("-") else self.parse_atom()

    def parse_argument(self) -> Expression:
        r"""The argument of a LaTeX command: without braces, one digit, as in \frac12."""
        if len(digits := self.peek()) > 1 and digits.isdecimal():
            self.tokens[-1:] = [digits[1:], digits[0]]
        return self.parse_atom()

    def parse_label(self) -> str:
        """A subscript or the argument of an accent, which is part of a name and is not evaluated."""
        if not self.accept("{"):
            if len(digits := self.peek()) > 1 and digits.isdecimal():
                raise ParseError(f"ambiguous subscript {digits!r}")
            return self.consume()
        tokens, depth = [], 1
        while depth := depth + (self.peek() == "{") - (self.peek() == "}"):
            if not self.tokens:
                raise ParseError("expected '}'")
            tokens.append(self.consume())
        self.consume()
        return "".join(tokens)

    def parse_atom(self) -> Expression:
        token = self.consume()
        if _NUMBER.match(token):
            return _parse_number(token)
        if token in _CLOSING_TOKENS:
            self.open_bar_count += token == "|"
            inner = self.parse_sum()
            self.open_bar_count -= token == "|"
            self.expect(_CLOSING_TOKENS[token])
            if token == "[" and inner[0] in ("symbol", "divide"):  # [x] also denotes the floor
                return ("opaque", ("label", "["), inner)
            return (_BRACKET_OPERATIONS[token], inner) if token in _BRACKET_OPERATIONS else inner
        if token in ("frac", "binom"):
            return ("divide" if token == "frac" else "binomial", self.parse_argument(), self.parse_argument())
        if token in ("sqrt", "√"):
            degree = make_integer(2)
            if self.accept("["):
                degree = self.parse_sum()
                self.expect("]")
            return ("root", self.parse_atom(), degree)
        if token in FUNCTIONS:
            return self.parse_function(token)
        if token in _ACCENTS:
            token = f"{token} {self.parse_label()}"
        elif token in ("Delta", "delta") and _SYMBOL.fullmatch(self.peek()):  # an increment
            token = f"{token} {self.consume()}"
        elif not _SYMBOL.fullmatch(token):
            raise ParseError(f"unexpected {token!r}")
        return ("symbol", f"{token}_{self.parse_label()}" if self.accept("_") else token)

    def parse_function(self, name: str) -> Expression:
        base = [self.parse_argument() if self.accept("_") else make_integer(10)] if name == "log" else []
        exponent = self.parse_exponent() if self.accept("^") else None
        operand = self.parse_atom() if self.peek() in ("(", "{") else self.parse_implicit_product(FUNCTIONS)
        if exponent == negate(make_integer(1)):
            if name not in TRIGONOMETRIC_FUNCTIONS:
                raise ParseError(f"the inverse of {name} is not supported")
            return (f"arc{name}", operand)
        call = ("power", ("symbol", "e"), operand) if name == "exp" else (name, operand, *base)
        return ("power", call, exponent) if exponent else call


def convert_to_radians(degrees: Expression) -> Expression:
    return ("divide", ("multiply", degrees, ("symbol", "pi")), make_integer(180))
