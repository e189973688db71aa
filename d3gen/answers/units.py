"""Separation of a value from its unit, counted noun, currency or base.

Any trailing words are split off. They are ignored only if `is_ignorable` recognises them as a unit.
"""

import re
import unicodedata
from dataclasses import dataclass
from typing import Literal

from d3gen.answers.expression_parser import FUNCTION_OR_SYMBOL_NAME, TRIGONOMETRIC_FUNCTIONS
from d3gen.answers.normalization import TEXT_MARKER
from d3gen.answers.question import Question


@dataclass(frozen=True)
class Unit:
    tokens: tuple[str, ...]  # as written: ("km", "/", "h")
    names: tuple[str, ...]  # canonical: ("kilometer", "per", "hour")
    # "text" is a sign or \text{}. Bare letters are "spaced" after a number and a space, else "attached".
    style: Literal["text", "parenthesized", "spaced", "attached"] = "text"


_SI_PREFIXES = {
    "": "", "p": "pico", "n": "nano", "µ": "micro", "m": "milli", "c": "centi", "d": "deci", "k": "kilo",
    "M": "mega", "G": "giga", "T": "tera",
}  # fmt: skip
_SI_UNITS = {
    "m": "meter", "g": "gram", "s": "second", "L": "liter", "N": "newton", "J": "joule", "W": "watt",
    "V": "volt", "A": "ampere", "K": "kelvin", "Pa": "pascal", "Hz": "hertz", "mol": "mole", "T": "tesla",
    "H": "henry", "F": "farad", "C": "coulomb", "Wb": "weber", "eV": "electronvolt", "cal": "calorie",
    "Wh": "watthour", "Bq": "becquerel", r"\Omega": "ohm", "bar": "bar", "B": "byte",
    "S": "siemens", "Gy": "gray", "Sv": "sievert",
}  # fmt: skip
_SI_NAME_BY_SYMBOL = {
    alias: prefix_name + name
    for prefix, prefix_name in _SI_PREFIXES.items()
    for symbol, name in _SI_UNITS.items()
    for alias in (prefix + symbol, prefix_name + name, prefix_name + name.replace("ter", "tre"))
    if alias not in ("B", "pm")  # also a billion and a time of day
}
# Aliases, in lower case. Plurals in -s need no entry.
_ALIASES = {
    "dollar": "¤ usd buck", "euro": "€", "pound": "£ lb", "yen": "¥", "rupee": "₹", "cent": "¢",
    "percent": "% pct pc percentage prozent", "hectare": "ha",
    "rpm": "", "psi": "", "mmhg": "", "erg": "", "ppm": "",
    "degree": "° deg", "radian": "rad", "celsius": "", "fahrenheit": "", "unit": "", "cup": "",
    "millimeter": "mm", "centimeter": "cm 厘米", "meter": "m 米", "kilometer": "km 千米", "inch": "in inches",
    "foot": "ft feet", "yard": "yd", "mile": "mi", "angstrom": "å", "gram": "g 克", "kilogram": "kg 千克",
    "ounce": "oz", "ton": "tonne", "milliliter": "ml", "liter": "l", "gallon": "gal", "quart": "qt",
    "second": "s sec", "minute": "min", "hour": "h hr", "day": "", "week": "", "month": "", "year": "yr",
    "hertz": "hz", "kilocalorie": "kcal", "gigabyte": "gb", "terabyte": "tb", "atmosphere": "atm",
    "astronomical": "au",
    "decibel": "db", "mile per hour": "mph", "kilometer per hour": "kph kmh kmph", "per": "/",
    "^2": "square squared sq", "^3": "cubic cubed cu", "am": "", "pm": "", "th": "", "oclock": "",
}  # fmt: skip
_NAME_BY_ALIAS = {other: name for name, others in _ALIASES.items() for other in (name, *others.split())}
_LENGTH_UNIT = re.compile(r"[a-z]*meter|inch|foot|yard|mile|unit")
_SCALES = {
    "dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12,
}  # fmt: skip
NUMBER_WORDS = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
    "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty",
)  # fmt: skip
# Words that may have the form of a noun or occur in the question, and still are no unit.
_NUMERAL = re.compile(
    "(?:"
    + "|".join([*NUMBER_WORDS, *_SCALES])
    + ")(?:th)?s?|(?:thir|for|fif|six|seven|eigh|nine)t(?:y|ieths?)|"
    "[a-z]*illion(?:th)?s?|(?:third|quarter|fourth|fifth|eighth|ninth|twelfth)s?|"
    "(?:lakh|crore|myriad|score)s?|half|halves|"
    r"[bm]ill?[hij]?(?:[oóõ]|ard)\w*|mil(?:le|la|es de)?|mi?o|mrd|[bm]l?n|"
    r"tausend|hundert|тыс\w*|м(?:ил)?л[инр]\w*|"
    r"(?!千[米克瓦卡])\w*[〇一二三四五六七八九十百千万萬亿億兆半십백천만억]\w*|[平立]方|成"
)
_FUNCTION_WORD = re.compile(
    "is|are|was|were|be|has|have|does|do|can|cannot|will|must|may|it|its|this|that|the|as|at|by|if|unless|"
    "or|and|but|not|no|never|to|than|least|most|less|above|below|over|under|except|max(?:imum)?|minimum|about|"
    "approx|almost|maybe|perhaps|always|plus|minus|negative|divided|root|powers?|mod(?:ulo)?|remainder|"
    r"factorials?|doubled?|tripled?|twice|repeat(?:s|ing)|infinity|wrong|incorrect|false|fails|bce?|\w+(?:wards|ly)|"
    r"\w*[以不无無非没多余约約或负負错左舍之]\w*|не\w*|\w*(?:이상|이하)"
)
_PLURAL_NOUN = re.compile(r"\w{2,}[^\Wsiu]s|people|children|(?:wo)?men|teeth|mice|geese|sheep|fish|deer|dice")
_POSTMODIFIER = re.compile(
    "old|long|tall|wide|high|deep|left|remaining|total|each|away|ago|later|north|south|east|west|(?:in|de)crease"
)
# Over one character per token: Unit, Noun, other word, ^exponent, Preposition, postModifier, X for the rest.
_UNIT_PHRASE = re.compile(r"(?:[wM]{0,2}N|w?\^?U\^?)+M?(?:P\^?[wUN]{1,2}\^?)*M?")

_CURRENCY = re.compile(r"([-+]?) ?([¤€£¥₹]) ?(.+)")
_BASE = re.compile(
    rf"\(?(-?[0-9A-F.]+)\)? ?(?:_|\(? ?{TEXT_MARKER}?base) ?[{{(]* ?{TEXT_MARKER}?([0-9]+|[a-z]+) ?[)}}]*"
)
_COMBINING_SCRIPTS = "[\u0900-\u0e7f]"  # Indic scripts and Thai, whose vowel signs are not alphabetic
_TOKEN = re.compile(
    rf"{TEXT_MARKER}?(?:[kMm]?\\Omega|(?<![\\a-zA-Z])(?:[^\W\d_]|(?!\d){_COMBINING_SCRIPTS})+)"
    r"|[%°¢€¤₹/*()]|\^ ?(?:-?[1-4]|\{-?[1-4]\})"
)
_MAX_UNIT_TOKENS = 12


def split_unit(text: str) -> tuple[str, Unit | None]:
    """The formula and its unit. A scale word moves into the formula: `7 million` is 7 * 1000000."""
    if (numeral := _BASE.fullmatch(text)) and re.search("[0-9]|[A-F]{2}", numeral[1]):
        base = numeral[2]
        return numeral[1], Unit((), ("base", str(NUMBER_WORDS.index(base)) if base in NUMBER_WORDS else base))
    currency = []
    if priced := _CURRENCY.fullmatch(text):
        text, currency = priced[1] + priced[3], [priced[2]]
    start = _find_unit_start(text)
    formula, suffix = text[:start].strip(), text[start:]
    tokens = [
        re.sub(f"[{TEXT_MARKER}{{}} ]", "", token) for token in _TOKEN.findall(suffix) if token not in "*()"
    ]
    while tokens and (scale := _SCALES.get(tokens[0].lower().removesuffix("s"))):
        formula, tokens = f"({formula})*{scale}", tokens[1:]
    if not (tokens := currency + tokens):
        return formula, None
    names = " ".join(_get_unit_name(token) or _stem_noun(token) for token in tokens)
    names = names.replace("per cent", "percent").replace("degree coulomb", "degree celsius")
    names = re.sub(
        r"(?:^|(?<=per ))(\^.) (\w+)", r"\2 \1", names.replace("degree farad", "degree fahrenheit")
    )
    names = re.sub(r" (\w+) \^-([1-4])$", r" per \1 ^\2", names).removesuffix(" ^1")  # m s^{-2} is m/s^2
    if tokens[0] == "¤":
        names = names.replace("dollar dollar", "dollar")
    if suffix.startswith("("):
        return formula, Unit(tuple(tokens), tuple(names.split()), "parenthesized")
    if currency or not (suffix[:1].isalpha() or suffix.startswith("\\")) or not suffix.isascii():
        return formula, Unit(tuple(tokens), tuple(names.split()))
    is_spaced = re.fullmatch(r"[-0-9./ ]+ ", text[:start])
    return formula, Unit(tuple(tokens), tuple(names.split()), "spaced" if is_spaced else "attached")


def are_compatible(unit: Unit | None, expected: Unit | None, question: Question) -> bool:
    """Whether an answer's unit agrees with the ground truth's. A sign may be extended: 20° and 20° C."""
    if unit is None or expected is None:
        single = unit or expected
        return single is None or is_ignorable(single, question, is_ground_truth=unit is None)
    shorter, longer = sorted((unit, expected), key=lambda candidate: len(candidate.names))
    return shorter.names == longer.names or (
        shorter.names in (("degree",), ("dollar",), ("percent",), ("th",))
        and longer.names[0] == shorter.names[0]
        and is_ignorable(longer, question, is_ground_truth=longer is expected)
    )


def is_ignorable(unit: Unit, question: Question, is_ground_truth: bool) -> bool:
    """Whether `unit` is certainly a unit or a counted noun, which the other side may omit."""
    if not unit.tokens:  # a base
        return True
    if unit.names[0] == "dollar" and unit.tokens[-1] in ("K", "T", "m", "mm"):  # $5m is five million
        return False
    is_declared = is_ground_truth and unit.style == "parenthesized"
    categories = "".join(_categorize_token(token, question, is_declared) for token in unit.tokens)
    is_rate = unit.names[0] == "per" and _UNIT_PHRASE.fullmatch(categories[1:])
    if not (_UNIT_PHRASE.fullmatch(categories) or unit.names == ("percent",) or is_rate):
        return False
    return unit.style == "text" or is_declared or not _may_be_variables(unit, question, is_ground_truth)


def _may_be_variables(unit: Unit, question: Question, is_ground_truth: bool) -> bool:
    """For letters in math mode: `2mg` and `3 kT` are products as often as they are measurements."""
    first, name = unit.tokens[0], unit.names[0]
    if FUNCTION_OR_SYMBOL_NAME.fullmatch(first) and name not in ("second", "minute"):
        return True
    if (len(first) > 3 and first.isalpha()) or first in ("cm", "mm", "km", "kg", "sq") or "per" in unit.names:
        return False
    if (unit.names[1:2] and unit.names[1][0] == "^" and not _LENGTH_UNIT.fullmatch(name)) or (
        set(first) <= question.variables
    ):
        return True
    if name in map(_get_unit_name, question.words) or re.search(
        rf"\bin {re.escape(first)}[.?)]", question.text
    ):
        return False
    if unit.style == "attached":
        return True
    if first.lower() not in _NAME_BY_ALIAS and first.lower().removesuffix("s") not in _NAME_BY_ALIAS:
        return first not in ("men", "mol") and (is_ground_truth or first != r"\Omega")
    return first == "ms" or (is_ground_truth and (len(first) == 1 or name == "milliliter"))


def _categorize_token(token: str, question: Question, is_declared: bool) -> str:
    word, name = token.lower(), _get_unit_name(token)
    if name == "per" or token in ("a", "an", "of"):
        return "P"
    if (
        word == "squares"
        or (word.endswith("s") and f"many {word}" in question.text)
        or (is_declared and word == "quarters")
    ):
        return "N"
    if (name or token)[0] == "^":
        return "^"
    if name:
        return "U"
    if _NUMERAL.fullmatch(word) or _FUNCTION_WORD.fullmatch(word) or (len(word) == 1 and word.isascii()):
        return "X"
    if _POSTMODIFIER.fullmatch(word):
        return "M"
    if re.fullmatch("[A-Z]{2,}s", token):  # DVDs
        return "N"
    if word.isascii() and not re.search("[aeiouy]", word):  # a product of variables: pqrs
        return "w"
    if is_declared:
        return "w" if FUNCTION_OR_SYMBOL_NAME.fullmatch(word) else "N"
    if not word.isascii() and question.text:
        # The word may be inflected, or written without spaces, so a part of it must occur in the question.
        is_ideographic = unicodedata.east_asian_width(word[-1]) == "W"
        part = word[-1] if is_ideographic else word[: max(3, len(word) - 3)]
        is_noun = part in question.text.lower() if len(word) > 1 else is_ideographic  # or a measure word
        return "N" if is_noun else "w"
    if not word.isascii():
        is_single_letter = len(word) == 1 and unicodedata.east_asian_width(word) != "W"
        is_symbol = is_single_letter or not word.isalpha() or not unicodedata.is_normalized("NFKC", word)
        return "X" if is_symbol or word.startswith(("un", "im")) else "N"
    if question.text:
        is_predicate = re.search(rf"\b(?:is|are|be) {word}\b(?<!s)", question.text)  # "which are impossible?"
        return "N" if not is_predicate and _stem_noun(word) in map(_stem_noun, question.words) else "w"
    return "N" if _PLURAL_NOUN.fullmatch(word) else "w"


def _get_unit_name(token: str) -> str | None:
    if token in _SI_NAME_BY_SYMBOL or (len(token) == 1 and token.isascii()):
        return _SI_NAME_BY_SYMBOL.get(token) or _NAME_BY_ALIAS.get(token)
    word = token.lower()
    singular = word.removesuffix("s") if len(word) > 2 else word
    if name := _NAME_BY_ALIAS.get(word) or _NAME_BY_ALIAS.get(singular):
        return name
    return _SI_NAME_BY_SYMBOL.get(singular) if len(singular) > 2 else None


def _stem_noun(word: str) -> str:
    """`word` without the ending in which its singular and its plural differ."""
    return re.sub("(?<=..)(?:(?:ie|e)?s|[ey])$", "", word.lower()) if len(word) > 2 else word


def _find_unit_start(text: str) -> int:
    """The index at which the longest run of trailing tokens begins that can be a unit."""
    start = position = len(text)
    for token in list(_TOKEN.finditer(text))[: -_MAX_UNIT_TOKENS - 1 : -1]:
        if not re.fullmatch(r"[.-]? *", text[token.end() : position]):
            break
        position = token.start()
        suffix = text[position:]
        if suffix.count("(") == suffix.count(")") and _can_start_unit(text[:position], token[0], suffix):
            start = position
    return start


def _can_start_unit(before: str, token: str, suffix: str) -> bool:
    word = token.removeprefix(TEXT_MARKER)
    if not before.strip(f" {TEXT_MARKER}") or before.rstrip()[-1] in "+-*\u00d7/^_(":
        return False
    if word == "°":  # in sin 20° it belongs to the angle
        return not any(name in before for name in TRIGONOMETRIC_FUNCTIONS)
    if word == "/":  # $5/hour
        return bool(re.fullmatch(rf"/ ?{TEXT_MARKER}?(?:hour|hr|minute|min|day|week|month|year) ?", suffix))
    if word == "(":  # 17 (marbles)
        is_separate = before.endswith(" ") or re.fullmatch(r"\([a-z]{3,}s\)", suffix)
        return bool(is_separate and re.search(r"[0-9}] *$", before) and re.fullmatch(r"\([^()]+\)", suffix))
    if word[0] in "%¢€¤₹*)^":
        return word in "%¢€¤₹"
    if token.startswith(TEXT_MARKER) or not word.isascii():
        is_symbol = word.isascii() and (len(word) == 1 or word == "pi" or word.startswith("sqrt"))
        return bool(_get_unit_name(word)) or not is_symbol
    if re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", before):  # after a variable, letters are more variables
        return False
    return bool(_get_unit_name(word)) or len(word) > 2
