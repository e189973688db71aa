"""Normalization of the notations that LaTeX, Unicode and plain text have for the same symbol."""

import re
import unicodedata
from collections.abc import Callable, Iterator

from d3gen.answers.extraction import find_closing_brace

TEXT_MARKER = (
    "¶"  # precedes each word in text mode, to distinguish the unit in 6\text{m} from the variable in 6m
)
VECTOR_MARKER = "⇀"  # precedes a bold letter
CROSS = "\N{MULTIPLICATION SIGN}"  # kept apart from "*", since it may be a cross product
GREEK_LETTERS = {
    letter: name.capitalize() if letter.isupper() else name
    for letter in map(chr, [*range(0x391, 0x3A2), *range(0x3A3, 0x3AA), *range(0x3B1, 0x3CA)])
    for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
}

# Each sign, and the other ways to write it. A name stands for the LaTeX command.
_SIGNS = {
    "": r"left right big Big bigg Bigg bigl bigr Bigl Bigr biggl biggr "
    r"displaystyle textstyle rm bf \! \( \) \[ \]",
    " ": r"quad qquad enspace thinspace \, \; \: ~",
    r"\frac": "dfrac tfrac cfrac",
    r"\binom": "dbinom tbinom",
    r"\overline": "bar",
    r"\epsilon ": "varepsilon",
    r"\hbar ": "hslash ℏ ħ",
    r"\mu ": "µ",
    r"\Omega ": "\N{OHM SIGN}",
    r"\forall ": "∀",
    "°C": "℃",
    "°F": "℉",
    "¶Å": "AA \N{ANGSTROM SIGN}",
    " or ": "lor vee 或者 或 または 또는",
    " and ": "land 和 且",
    ",": "、",
    "-": "\N{MINUS SIGN} \N{EN DASH}",
    "*": "cdot ast · ⋅",
    CROSS: "times",
    "/": "div ÷",
    "^": "**",
    "±": "pm +/-",
    "<": "lt",
    ">": "gt",
    "≤": "le leq leqslant <= ⩽",
    "≥": "ge geq geqslant >= ⩾",
    "≠": "ne neq",
    "≈": "approx simeq ≃",
    "∈": "in",
    "∞": "infty",
    "⊔": "cup \N{UNION}",
    "∩": "cap",
    "⧷": "setminus smallsetminus backslash \N{SET MINUS}",
    "⟨": "langle",
    "⟩": "rangle",
    "[": "lbrack",
    "]": "rbrack",
    "⦃": r"lbrace \{",
    "⦄": r"rbrace \}",
    "⦃⦄": "emptyset varnothing ∅",
    "|": "vert lvert rvert mid",
    ":": "colon",
    "°": "degree textdegree º",
    "%": r"\%",
    "¤": r"\$ textdollar",
    "€": "euro",
    "£": "pounds",
    "₹": "rupee Rs.",
    r"\mathbb{R}": "\N{DOUBLE-STRUCK CAPITAL R}",
    r"\\": r"\\",  # a row break, listed so that its second half never starts a command
}
_SIGN_BY_ALIAS = {
    f"\\{other}" if other.isascii() and other.isalpha() else other: sign
    for sign, others in _SIGNS.items()
    for other in others.split()
} | {"\\ ": " ", **{letter: f"\\{name} " for letter, name in GREEK_LETTERS.items()}}
_SIGN = re.compile("|".join([r"\\[a-zA-Z]+", *map(re.escape, sorted(_SIGN_BY_ALIAS, key=len, reverse=True))]))
_FONT = re.compile(
    r"\\(?:(?P<text>text(?:bf|it|rm|sf|tt|normal|up)?|mbox|mathrm)"
    r"|(?P<bold>mathbf|boldsymbol|bm)|math(?:it|sf|tt)|operatorname|underline) ?\{"
)


def _apply_nfkc(characters: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", characters[0]).replace("\N{MINUS SIGN}", "-")


def _expand_fraction(character: re.Match[str]) -> str:
    return r"\frac{" + _apply_nfkc(character).replace("\N{FRACTION SLASH}", "}{") + "}"


_GROUPED = r"(?<![0-9.])[1-9][0-9]{0,2}(?:%s[0-9]{3})+(?![0-9])"
_REWRITES: list[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]] = [
    (re.compile(r"\s+"), " "),
    (re.compile("[⁰¹²³⁴-⁹⁻]+"), lambda superscript: f"^{{{_apply_nfkc(superscript)}}}"),
    (re.compile("[₀-₉]+"), lambda subscript: f"_{{{_apply_nfkc(subscript)}}}"),
    (re.compile("[¼-¾⅐-⅞]"), _expand_fraction),
    (re.compile(r"(?:\{\})?\^ ?(?:\\circ|°|\{ ?(?:\\circ|°|o) ?\})"), "°"),
    (re.compile(rf"(?<=[0-9])\^?(\{{)? ?{TEXT_MARKER}?(?:st|nd|rd|th)\b(?(1) ?\}})"), f" {TEXT_MARKER}th"),
    (re.compile(rf"([aApP])\. ?{TEXT_MARKER}?[mM]\b\.?"), r"\1m"),
    (
        re.compile(
            rf"(?<=[0-9]) *\\frac\{{ ?({TEXT_MARKER}[a-zA-Z]+) ?\}}"
            rf"\{{ ?({TEXT_MARKER}[a-zA-Z]+(?:\^[23])?) ?\}}"
        ),
        r" \1/\2",
    ),
    (re.compile(r"(?:^|(?<=\{))([^{}]+)\\over(?![a-z])([^{}]+)(?=\}|$)"), r"\\frac{\1}{\2}"),
    (re.compile(r"(?<=\\\\)\[[0-9.]+ ?(?:pt|em|ex|mm)\]|\\color\{\w+\}|\\hspace\{[^{}]*\}"), " "),
    (re.compile(rf"([_^]) ?\{{ ?{VECTOR_MARKER}?(\w) ?\}}(?![0-9.])"), r"\1\2"),
    (re.compile(_GROUPED % " " + "(?!/)"), lambda number: number[0].replace(" ", "")),
    (re.compile(r"\{,\}"), ","),
    (re.compile(rf"\\mu *(?:{TEXT_MARKER}|(?=\\Omega))"), f"{TEXT_MARKER}µ"),
    (re.compile(rf"(?<={TEXT_MARKER}[kMm]) +(?=\\Omega)"), ""),
    (re.compile(rf" {TEXT_MARKER}?(?:или|oder|ou) "), " or "),
    (re.compile(rf"{TEXT_MARKER}?(?<![\w\\])(?:[Ii]nf|[Ii]nfinity)\b"), "∞"),
    (re.compile(rf"^([0-9.]+) +{TEXT_MARKER}?to +([0-9.]+)$"), r"\1-\2"),
    (re.compile(rf"^ ?(?:\\sim(?= ?[0-9])|{TEXT_MARKER}?[约約])"), "≈"),
    (re.compile(r"(?<=\)) ?\\equiv(?![a-z]|.*mod)"), "="),  # f(x) \equiv 0
    (re.compile(r"(?<=[)\]]) ?U ?(?=[(\[])"), "⊔"),
    (re.compile(rf"(?<=[a-zA-Z])['-]{TEXT_MARKER}?(?=clock|shirt)"), ""),
    (
        re.compile(
            rf"^ ?(?:{TEXT_MARKER}?(?:the|final) )*{TEXT_MARKER}?answer ?(?::|{TEXT_MARKER}?is\b:?)",
            re.IGNORECASE,
        ),
        "",
    ),
    (re.compile(r"(?:(?<!\.)\.|(?<!\\)\\) ?$"), ""),
]
_FULL_WIDTH = re.compile("[\uff01-\uff5e]+")
_MARKED_THOUSANDS = re.compile(_GROUPED % r"(?:\{,\}|,\\! ?)")
_COMMA_THOUSANDS = re.compile("(?<![0-9],)" + _GROUPED % "," + "(?!,[0-9])")
_INSIGNIFICANT_SPACE = re.compile(r"(?<![0-9]) | (?![0-9])")


def normalize(text: str) -> str:
    text = _FULL_WIDTH.sub(_apply_nfkc, text)
    text = re.sub(r"^\*\*(.+)\*\*$", r"\1", text)  # Markdown's bold
    text = _MARKED_THOUSANDS.sub(lambda number: re.sub("[^0-9]", "", number[0]), text)
    text = _SIGN.sub(lambda sign: _SIGN_BY_ALIAS.get(sign[0], sign[0]), text)
    text = text.replace("$", "¤" if text.count("$") % 2 else "")  # in pairs they only delimit mathematics
    text = _remove_fonts(text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    # 1,234 is a number, but (1,234) is a pair.
    outside = set(iterate_top_level(text, "([⦃⟨", ")]⦄⟩")) if "," in text else ()
    return _COMMA_THOUSANDS.sub(
        lambda number: number[0].replace(",", "") if number.start() in outside else number[0], text
    ).strip()


def compact_text(text: str) -> str:
    """Normalized text without markers and insignificant spaces. The space in `2 1/4` is significant."""
    return _INSIGNIFICANT_SPACE.sub("", text.replace(TEXT_MARKER, "").replace(VECTOR_MARKER, ""))


def _remove_fonts(text: str) -> str:
    while (font := _FONT.search(text)) and (end := find_closing_brace(text, font.end())) is not None:
        content = text[font.end() : end]
        if font["text"]:
            content = re.sub(rf"(?<![\w\\{TEXT_MARKER}])(?=[^\W\d_])", TEXT_MARKER, content)
        elif (
            font["bold"] and re.fullmatch(r"\\?[a-zA-Z]+", content) and (len(content) == 1 or "\\" in content)
        ):
            content = VECTOR_MARKER + content
        content = f"{{{content}}}" if text[: font.start()].endswith("_") else f" {content}"
        text = text[: font.start()] + content + text[end + 1 :]
    return text


def iterate_top_level(text: str, openers: str = "([⦃⟨{", closers: str = ")]⦄⟩}") -> Iterator[int]:
    """The indices outside all brackets. Any closer ends any opener, as in the interval [0, 1)."""
    depth = 0
    for index, character in enumerate(text):
        depth -= character in closers
        if depth == 0:
            yield index
        depth += character in openers


def split_top_level(text: str, separator: str) -> tuple[list[str], list[str]]:
    """The parts between the matches of a pattern that lie outside all brackets, and those matches."""
    matches = list(re.finditer(separator, text))
    outside = set(iterate_top_level(text)) if matches else ()
    matches = [match for match in matches if match.start() in outside]
    starts, ends = (
        [0, *(match.end() for match in matches)],
        [*(match.start() for match in matches), len(text)],
    )
    return [text[start:end].strip() for start, end in zip(starts, ends, strict=True)], [
        match[0] for match in matches
    ]
