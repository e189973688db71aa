"""Text for terminals and pages: escaped control characters, numbers and tables."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress

MISSING = "\N{EN DASH}"
# C0 and C1 controls except tab and newline, and the bidirectional overrides.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Escape the control characters that a terminal would interpret."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def format_number(value: float | None, unit: str = "") -> str:
    """An integer from 100 up, else three significant digits."""
    return MISSING if value is None else f"{value:{',.0f' if abs(value) >= 100 else '.3g'}} {unit}".strip()


def format_percent(fraction: float | None) -> str:
    """Only 0 and 1 themselves round to 0.0% and 100.0%."""
    if fraction is None:
        return MISSING
    return "<0.1%" if 0 < fraction < 0.0005 else ">99.9%" if 0.9995 <= fraction < 1 else f"{fraction:.1%}"


def format_bytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02d} min" if hours else f"{minutes} min {seconds:02d} s"


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """The first column is left-aligned, and the others right-aligned."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in [header, *rows]]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells)


def print_message(message: str) -> None:
    """To stderr. A closed stream does not stop the caller."""
    with suppress(OSError):
        print(f"d3gen: {escape_controls(message)}", file=sys.stderr, flush=True)
