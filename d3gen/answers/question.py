"""What the text of a question says about how its answers compare."""

import re
from functools import cached_property
from string import ascii_uppercase

_MATH_SPAN = re.compile(r"(?<!\\)\$(?!\d[\d,.]*[ ?] ?[a-zA-Z]{2})[^$]{1,300}\$|\\\(.{1,300}?\\\)")
_PLAIN_VARIABLES = re.compile(
    r"(?<=\d)[a-zA-Z](?= ?[+=]|-\d)|(?<=in terms of )[a-zA-Z]\b(?:,? (?:and )?[a-zA-Z]\b)*"
)
_TEXT_COMMAND = re.compile(r"\\(?:text|mathrm|mbox)\{([^{}]*)\}")
_ORDER_REQUEST = re.compile(
    r"(?i)(?:creasing|scending)(?: \w+)? order|\brespectively|\bordered (?:pair|triple|\w*-?tuple)"
    r"|\bin (?:\w+ ){0,2}(?:order|sequence)\b(?! (?:to|for|that)\b)|\b(?:arrange|sort|rank|order) the"
    r"|(?:least|smallest|greatest|largest|lowest|highest|left|first) (?:first|to \w+(?:st|right))"
    r"|\b(?:followed by|and then|(?:first|next|last) (?:two|three|four|five|\d+) )"
    r"|依次|分别|顺序|从[小大]到[小大]"
)
_SET_REQUEST = re.compile(r"(?i)\b(?:all|solve|solutions?|roots|zeros|possible|set of|separated by)\b")
# Several quantities are requested one after another: two questions, two blanks, or "find ... and ...".
_SEVERAL_REQUESTS = re.compile(
    r"(?is)\?.*\?|___[^_].*___|\([a1]\).*\([b2]\)|\b(?:how|what)\b[^.?]{0,120}\band (?:how|what)\b"
    r"|\b(?:find|what (?:is|are)|compute|determine|calculate|give|state)\b[^.?]{0,120}?(?:,|\band\b)"
)
_OPTION_MARKER = re.compile(r"(?m)^ *\(?([A-Z])[.):] *|(?<!\w)(?:\\text(?:bf)?\{ *)?\(([A-Z])\)(?: *\})?")
# The instruction shares a line with the last option.
_TRAILING_INSTRUCTION = re.compile(r"(?<=\S) [A-Z][a-z']+ [a-z][^\n]*\\boxed[^\n]*")


class Question:
    """Each property is computed on first use: most verdicts need none."""

    def __init__(self, text: str | None) -> None:
        self.text = text or ""

    @cached_property
    def words(self) -> set[str]:
        """The words of the prose. Letters in a formula or attached to a digit are variables, not words."""
        prose = _MATH_SPAN.sub(lambda span: f" {' '.join(_TEXT_COMMAND.findall(span[0]))} ", self.text)
        return set(re.findall(r"(?<![\w\\])[^\W\d_]{2,}", prose))

    @cached_property
    def variables(self) -> set[str]:
        formulas = _TEXT_COMMAND.sub("", " ".join(_MATH_SPAN.findall(self.text)))
        formulas += " " + " ".join(_PLAIN_VARIABLES.findall(self.text)).replace("and", "")
        return set(re.sub(r"\\[a-zA-Z]+|[^a-zA-Z]", "", formulas))

    @cached_property
    def requires_order(self) -> bool:
        """Whether the items of a bare list must be in the order of the ground truth."""
        if re.search(r"(?i)\b(?:any|either|no particular) order|order does(?: not|n't) matter", self.text):
            return False
        return bool(_ORDER_REQUEST.search(self.text)) or (
            not _SET_REQUEST.search(self.text) and bool(_SEVERAL_REQUESTS.search(self.text[-2000:]))
        )

    @cached_property
    def requests_interval(self) -> bool:
        return bool(
            re.search(r"(?i)\b(?:find|what is|determine) the (?:\w+ )?(?:interval|range|domain)\b", self.text)
        )

    @cached_property
    def requests_numeral_or_date(self) -> bool:
        return bool(re.search(r"(?i)\b(?:in roman numerals|(?:what|which) date)\b", self.text))

    @cached_property
    def requests_rounding(self) -> bool:
        return bool(
            re.search(r"(?i)\b(?:round|nearest|approximate|estimate|decimal place|significant)", self.text)
        )

    @cached_property
    def options(self) -> dict[str, str]:
        """The text of each option of the last multiple-choice list, by letter."""
        options: dict[str, str] = {}
        markers = list(_OPTION_MARKER.finditer(self.text))
        for marker, following in zip(markers, [*markers[1:], None], strict=False):
            letter = marker[1] or marker[2]
            if letter == "A":
                options = {}
            if ascii_uppercase.index(letter) == len(options):
                option = self.text[marker.end() : following.start() if following else None]
                option = _TRAILING_INSTRUCTION.sub("", option[:500])
                options[letter] = (
                    option.strip()
                    .partition("\n")[0]
                    .strip("$" if marker[2] and option.count("$") % 2 else "")
                )
        return options if len(options) > 1 else {}
