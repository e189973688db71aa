"""The parser from normalized text to a structured answer: a quantity, text, a tuple, a set or an equation."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from d3gen.answers.expression_parser import (
    SYMBOL_COMMANDS,
    Expression,
    ParseError,
    collect_symbols,
    collect_variables,
    is_word,
    make_integer,
    parse_expression,
)
from d3gen.answers.normalization import (
    CROSS,
    TEXT_MARKER,
    VECTOR_MARKER,
    compact_text,
    iterate_top_level,
    split_top_level,
)
from d3gen.answers.units import NUMBER_WORDS, Unit, split_unit


@dataclass(frozen=True)
class Quantity:
    expression: Expression
    unit: Unit | None = None
    measurement: "Quantity | None" = None  # the other interpretation of `2 m`, which is also a product
    literal_operator: str | None = None  # of `20-29` or `2*6`, which need not be meant as arithmetic


@dataclass(frozen=True)
class TextAnswer:
    """Words, or any other text that is not parsed and so matches only an equal string."""

    text: str
    unit: Unit | None = None


@dataclass(frozen=True)
class Choice:
    """An option's letter with its text: `(D) 36`."""

    letter: str
    value: "ParsedAnswer"


@dataclass(frozen=True)
class AnswerTuple:
    kind: str  # the brackets of a tuple or interval, ":", "matrix", "row", or a chain of signs such as "<≤"
    items: tuple["ParsedAnswer", ...]
    role: Literal["point", "interval"] | None = None  # None where the notation allows both, as (2, 7) does


@dataclass(frozen=True)
class AnswerList:
    kind: Literal["set", ",", "or", ";"]  # in braces, or else the separator
    items: tuple["ParsedAnswer", ...]


@dataclass(frozen=True)
class SetOperation:
    kind: Literal["union", "intersection", "difference"]
    items: tuple["ParsedAnswer", ...]


@dataclass(frozen=True)
class Equation:
    sides: tuple["ParsedAnswer", ...]


@dataclass(frozen=True)
class Assignment:
    """`x = 5`, or `x > 5` with the interval as its value."""

    name: str
    value: "ParsedAnswer"
    equation: Equation | None = None  # the same statement, if its sides are formulas


ParsedAnswer = (
    Quantity | TextAnswer | Choice | AnswerTuple | AnswerList | SetOperation | Equation | Assignment
)

INFINITY, MINUS_INFINITY = TextAnswer("∞"), TextAnswer("-∞")
_REALS = AnswerTuple("()", (MINUS_INFINITY, INFINITY), "interval")
_IDIOMS: dict[str, ParsedAnswer] = {
    **dict.fromkeys(["∞", "+∞"], INFINITY),
    **dict.fromkeys([r"\mathbb{r}", r"\mathbbr", "allrealnumbers", "allreals"], _REALS),
    **dict.fromkeys(["⦃⦄", "emptyset"], AnswerList("set", ())),
    **{word: Quantity(make_integer(number)) for number, word in enumerate(NUMBER_WORDS)},
    **{word: TextAnswer(word) for word in ("no", "up", "on")},  # too short to distinguish from a product
}
_CONJUNCTION = rf"{TEXT_MARKER}?(?<![a-zA-Z\\])(?:and|or)(?![a-zA-Z])"
_SUBSCRIPT = r"(?:_(?:\w|\\[a-z]+|\{[^{}]+\}))?"
_LETTER = rf"(?:[a-zA-Z]|\\(?:{SYMBOL_COMMANDS})){_SUBSCRIPT}"
_NAME = re.compile(
    rf"(?:\\Delta)?{_LETTER}'*(?:(?:\^\{{-1\}})?\([\w,]+\){_SUBSCRIPT})?"  # x, a_n, f(x)
    rf"|(?:m?\\angle)[A-Z]+|\|?[A-Z]{{2,3}}\|?{_SUBSCRIPT}|\\(?:overline|vec)\{{\w+\}}"  # names in geometry
    rf"|[a-z]{{4,}}_[a-z]{{2}}"  # an operator with its operands: proj_w v
    r"|\\m(?:ax|in)[a-zA-Z](?:\([a-z]\))?|P\([^()]+\)"  # an extremum, a probability
)
_MATRIX = re.compile(
    r"(?P<factor>[^&]*?)[(\[]? ?\\begin\{(?:[pb]?matrix|smallmatrix|array\} ?\{[lcr ]+)\}"
    r"(?P<rows>.*?)(?:\\\\ ?)?\\end\{\w+\} ?[)\]]?"
)
_SYSTEM = re.compile(
    r"(?:\\begin\{cases\}|⦃ ?\\begin\{(?:aligned|matrix|array\} ?\{[lcr ]+)\}|\\begin\{aligned\})"
    r"(?P<rows>.*?)(?:\\\\ ?)?\\end\{\w+\}"
)
_CHOICE = re.compile(r"(?:\(([A-J])\)(?![a-z(])[.:]?|([A-J])(?:\)|\.(?=[0-9])|[.:](?= |[^\w.]))) *(.+)")
# After a choice letter: a second choice, or a statement about the first.
_NOT_OPTION_TEXT = re.compile(
    r"^(?:[,;+*/^=<>]|(?:or|and|is|not|\w+illion)\b|[A-J]$)"
    r"|(?<![\w(])\(?[A-J]\)|(?:[,;]|\b(?:or|and)) *[A-J](?:[.:]|$)"
    r"|\b(?:wrong|incorrect)\b"
)
_LITERAL_ARITHMETIC = re.compile(rf"-?[0-9.]+%?([-+*{CROSS}])[0-9.]+(?:\1[0-9.]+)*")


def parse_answer(text: str) -> ParsedAnswer:
    text = text.strip()
    if idiom := _IDIOMS.get(compact_text(text).lower()):
        return idiom
    if (system := _SYSTEM.fullmatch(text)) and not re.search("&(?! ?[=<>≤≥])", system["rows"]):
        text = " and ".join(row.strip(" ,.;") for row in system["rows"].replace("&", "").split("\\\\"))
    text = re.sub(f"^{TEXT_MARKER}?(?:(?:[Oo]ption|[Cc]hoice) +|故?选项? *)", "", text)
    if choice := _parse_choice(text):
        return choice
    if len(groups := split_top_level(text, ";")[0]) > 1:
        return AnswerList(";", tuple(map(parse_answer, groups)))
    parts, separators = split_top_level(text, rf", *(?:{_CONJUNCTION})?|{_CONJUNCTION}")
    items = tuple(_parse_item(signed) for part in parts for signed in _expand_plus_minus(part))
    if len(items) == 1:
        return items[0]
    conjunctions = {separator.strip(f", {TEXT_MARKER}") for separator in separators}
    return _combine_conditions(items, conjunctions) or AnswerList(
        "or" if conjunctions == {"or"} else ",", items
    )


def is_constant(answer: ParsedAnswer) -> bool:
    return isinstance(answer, Quantity) and not collect_variables((answer.measurement or answer).expression)


def _parse_choice(text: str) -> ParsedAnswer | None:
    letters = compact_text(text)
    if letter := re.fullmatch(r"[(\[]?([A-Z])[)\]]|\(([a-e])\)", letters):
        return TextAnswer((letter[1] or letter[2]).lower())
    if re.fullmatch(r"(?:\([A-J]\)){2,}", letters):
        return AnswerList(",", tuple(map(TextAnswer, letters[1::3].lower())))
    choice = _CHOICE.fullmatch(re.sub(rf"^(\(?)[{TEXT_MARKER}{VECTOR_MARKER}]", r"\1", text))
    if choice and not _NOT_OPTION_TEXT.search(choice[3].replace(TEXT_MARKER, "")):
        return Choice(choice[1] or choice[2], parse_answer(choice[3]))
    if choice := re.fullmatch(
        rf"(-?[0-9.]+|\\frac[0-9{{}}]+) +\({TEXT_MARKER}([A-E])\)", text
    ):  # 36 \text{ (D)}
        return Choice(choice[2], parse_answer(choice[1]))
    return None


def _expand_plus_minus(text: str) -> list[str]:
    """Two ± may be linked or independent, so only a single one is expanded. A set expands its own."""
    if text.count("±") != 1 or "⦃" in text:
        return [text]
    return [text.replace("±", sign) for sign in "+-"]


def _combine_conditions(items: tuple[ParsedAnswer, ...], conjunctions: set[str]) -> ParsedAnswer | None:
    """`x < 1 or x = 4` is a union, and `x > 1 and x < 4` an intersection."""
    conditions = [item for item in items if isinstance(item, Assignment)]
    if len(conditions) < len(items) or len({condition.name for condition in conditions}) > 1:
        return None
    values = [condition.value for condition in conditions]
    point_count = sum(isinstance(value, Quantity) for value in values)
    sets = tuple(AnswerList("set", (value,)) if isinstance(value, Quantity) else value for value in values)
    if point_count == len(values) or any(
        condition.equation for condition in conditions if condition.value in sets
    ):
        return None
    if "or" in conjunctions and "and" not in conjunctions:
        return Assignment(conditions[0].name, SetOperation("union", sets))
    has_exclusion = any(isinstance(value, SetOperation) and value.kind == "difference" for value in values)
    if not point_count and (conjunctions == {"and"} or (has_exclusion and "or" not in conjunctions)):
        return Assignment(conditions[0].name, SetOperation("intersection", sets))
    return None


def _parse_item(text: str) -> ParsedAnswer:
    if idiom := _IDIOMS.get(compact_text(text).lower()):
        return idiom
    text = re.sub(r"([0-9})]|pi) *≈ ?-?[0-9.]+$", r"\1", text)  # a rounded value after the exact one
    sides, signs = split_top_level(text, "[=<>≤≥≠∈]")
    if signs:
        return _parse_relation(sides, "".join(signs))
    operands, operators = split_top_level(text, "[⊔∩⧷]|-(?= ?⦃)")
    if operators:
        if len(set(operators)) > 1:  # no precedence is conventional
            return TextAnswer(compact_text(text))
        kinds: dict[str, Literal["union", "intersection"]] = {"⊔": "union", "∩": "intersection"}
        return SetOperation(kinds.get(operators[0], "difference"), tuple(map(_parse_item, operands)))
    if len(parts := split_top_level(text, ":")[0]) > 1:  # a ratio or a time of day
        return AnswerTuple(":", tuple(map(_parse_item, parts)))
    if matrix := _MATRIX.fullmatch(text):
        return _parse_matrix(matrix["factor"].strip(), matrix["rows"]) or _parse_scalar(text)
    return _parse_choice(text) or _parse_bracketed(text) or _parse_scalar(text)


def _parse_bracketed(text: str) -> ParsedAnswer | None:
    if len(text) < 3 or text[0] not in "([{⦃⟨" or list(iterate_top_level(text)) != [0, len(text) - 1]:
        return None
    brackets, inner = text[0] + text[-1], text[1:-1].strip()
    if brackets == "⦃⦄":
        return _parse_set(inner)
    if brackets == "{}":
        return parse_answer(inner)
    parts, separators = split_top_level(inner, "[,;]")
    if len(set(separators)) == 1:
        items = tuple(map(_parse_item, parts))
        return AnswerTuple("()", items, "point") if brackets == "⟨⟩" else AnswerTuple(brackets, items)
    is_grouping = brackets == "()" and (re.search("[⊔∩⧷]", inner) or re.fullmatch("[ivx]{2,}", inner))
    return _parse_item(inner) if is_grouping else None


def _parse_set(inner: str) -> ParsedAnswer | None:
    if not (builder := re.fullmatch(rf"({_LETTER}) ?(?:∈ ?\\mathbb\{{R\}} ?)?[|:](.+)", inner)):
        parts = split_top_level(inner, ",")[0]
        return AnswerList(
            "set", tuple(_parse_item(item) for part in parts for item in _expand_plus_minus(part))
        )
    condition = parse_answer(builder[2])
    return condition if isinstance(condition, Assignment) and condition.name == builder[1] else None


def _parse_matrix(factor: str, rows: str) -> ParsedAnswer | None:
    entries = [[_parse_scalar(entry.strip()) for entry in row.split("&")] for row in rows.split("\\\\")]
    if factor:
        scale = _parse_scalar(f"{factor.rstrip('*' + CROSS)}{{1.0}}")
        if not isinstance(scale, Quantity) or scale.expression[0] == "add":
            return None
        for row in entries:
            for column, entry in enumerate(row):
                if not isinstance(entry, Quantity):
                    return None
                row[column] = Quantity(("multiply", scale.expression, entry.expression), entry.unit)
    return AnswerTuple("matrix", tuple(AnswerTuple("row", tuple(row)) for row in entries))


def _parse_name(text: str) -> str | None:
    r"""The canonical form of a name, in which d_{\max} and d_{\text{max}} are equal, or None."""
    name = compact_text(text)
    return re.sub(r"\\(?=m(?:ax|in))", "", name) if _NAME.fullmatch(name) else None


def _parse_relation(sides: list[str], signs: str) -> ParsedAnswer:
    if set(signs) == {"="}:
        return _parse_equation(sides)
    if set(signs) <= set(">≥"):
        sides, signs = sides[::-1], signs[::-1].replace(">", "<").replace("≥", "≤")
    items = tuple(map(_parse_item, sides))
    opener, closer = "[" if signs[0] == "≤" else "(", "]" if signs[-1] == "≤" else ")"
    match signs, list(map(_parse_name, sides)):
        case "∈", [str(name), _]:
            domain = items[1]
            return Assignment(
                name, replace(domain, role="interval") if isinstance(domain, AnswerTuple) else domain
            )
        case "≠", [str(name), None]:
            return Assignment(name, SetOperation("difference", (_REALS, AnswerList("set", items[1:]))))
        case "<" | "≤", [str(name), None]:
            return Assignment(name, AnswerTuple("(" + closer, (MINUS_INFINITY, items[1]), "interval"))
        case "<" | "≤", [None, str(name)]:
            return Assignment(name, AnswerTuple(opener + ")", (items[0], INFINITY), "interval"))
        case "<<" | "<≤" | "≤<" | "≤≤", [_, str(name), _]:
            return Assignment(name, AnswerTuple(opener + closer, (items[0], items[2]), "interval"))
    return AnswerTuple(signs, items)


def _parse_equation(sides: list[str]) -> ParsedAnswer:
    equation = Equation(tuple(map(_parse_item, sides)))
    if re.fullmatch(rf"\({_LETTER}(?:,{_LETTER})+\)", compact_text(sides[0])):  # (x, y) = (4, -1)
        names = compact_text(sides[0])[1:-1].split(",")
        match equation.sides:
            case [_, AnswerTuple("()", values)] if len(values) == len(names):
                return AnswerList(",", tuple(map(Assignment, names, values)))
    for end, values in ((0, equation.sides[1:]), (-1, equation.sides[:-1])):
        name, subject = _parse_name(sides[end]) or "", equation.sides[end]
        if not name and not (
            isinstance(subject, TextAnswer) and (name := compact_text(sides[end])).isalpha()
        ):
            continue
        match subject, values:
            case Quantity(("symbol", symbol)), [Quantity(expression) as value]:
                is_solved = symbol not in collect_symbols(expression)  # unlike x = 2x - 5
                return Assignment(name, value, equation) if is_solved else equation
        return Assignment(name, values[0] if len(values) == 1 else Equation(values))
    return equation


def _parse_scalar(text: str) -> ParsedAnswer:
    letters = text.replace(TEXT_MARKER, "").strip()
    if re.fullmatch(r"[^\W\d_]{2,}(?:[ '-]+[^\W\d_]+)*", letters):
        words = re.split("[ '-]+", letters)
        # A run of capitals is a Roman numeral, a segment or several choices, and never a product.
        if TEXT_MARKER in text or any(map(is_word, words)) or re.fullmatch("[A-Z]+|[ivx]+", letters):
            return TextAnswer(letters.casefold().replace(" ", ""))
    formula, unit = split_unit(text)
    if unit and unit.names[0] == "base" and re.search("[A-F]", formula):  # these letters are digits
        return TextAnswer(formula.lower(), unit)
    quantity = None
    with suppress(ParseError):
        literal = _LITERAL_ARITHMETIC.fullmatch(compact_text(formula))
        quantity = Quantity(parse_expression(formula), unit, literal_operator=literal and literal[1])
    if unit and unit.style != "text":
        with suppress(ParseError):
            return Quantity(parse_expression(text), measurement=quantity)
    return quantity or TextAnswer(
        re.sub(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}", lambda word: word[0].lower(), compact_text(text))
    )
