"""One trajectory in the terminal. All text goes through rich's Text, which reads no markup."""

import colorsys
from collections.abc import Sequence

from rich.color import Color
from rich.style import Style
from rich.text import Text

from d3gen.errors import InputError
from d3gen.records import Attempt
from d3gen.report.tokens import Token
from d3gen.run.metrics.summary import safe_divide
from d3gen.utils.formatting import escape_controls, format_number

MASK = "\N{LIGHT SHADE}"
LEGEND_WIDTH = 16
MAX_LISTED_EDITS = 12


def select_attempt(attempts: Sequence[Attempt], sample: int | None, attempt: int | None) -> Attempt:
    """Of one problem's attempts, the requested one: by default the first kept, else the last made."""
    matches = [a for a in attempts if sample in (None, a.sample) and attempt in (None, a.attempt)]
    if not matches:
        raise InputError(f"id {attempts[0].id} has no such attempt; it has {_format_attempts(attempts)}")
    return next((match for match in matches if match.is_correct), matches[-1])


def render_trajectory(
    attempt: Attempt, tokens: Sequence[Token], steps: int, others: Sequence[Attempt]
) -> Text:
    """The trajectory after `steps` denoising steps."""
    text = Text()

    def append_field(label: str, value: str, style: str = "") -> None:
        text.append(f"{label:<10}", "dim").append(escape_controls(value), style).append("\n")

    def get_step_style(step: float) -> Style:
        """Black on a pale colour from blue to orange, which reads on light and dark terminals alike."""
        hue = (225 - 200 * min(step / max(attempt.steps - 1, 1), 1)) / 360
        red, green, blue = (255 * part for part in colorsys.hls_to_rgb(hue, 0.75, 0.8))
        return Style(color=Color.from_rgb(0, 0, 0), bgcolor=Color.from_rgb(red, green, blue))

    length = len(attempt.output_ids)
    key = f"sample {attempt.sample}, attempt {attempt.attempt}, temperature {attempt.temperature:g}"
    append_field("id", f"{attempt.id} ({key})")
    append_field("question", attempt.question)
    append_field("verdict", attempt.reason, "bold green" if attempt.is_correct else "bold red")
    if attempt.error:
        append_field("error", attempt.error)
    append_field("answer", attempt.llm_answer or "none")
    append_field("expected", attempt.gt_answer or "none")
    rate = format_number(safe_divide(length, attempt.steps))
    append_field("tokens", f"{length} in {attempt.steps} denoising steps: {rate} per forward")
    text.append("\n")
    for token in tokens[:length]:
        if (shown := token.get_text_after(steps)) is None:
            text.append(MASK, "dim")
        else:
            edited = any(edit.step < steps for edit in token.edits)
            text.append(shown, get_step_style(token.step) + Style(underline=edited))
    text.append("\n\n").append(f"{'step':<10}", "dim").append("0 ")
    last = max(attempt.steps - 1, 0)
    for cell in range(LEGEND_WIDTH):
        text.append(" ", get_step_style(last * cell / (LEGEND_WIDTH - 1)))
    text.append(f" {last}\n")
    edits = sorted(
        (edit.step, position, f'"{edit.old}" to "{edit.new}"'.replace("\n", "\\n"))
        for position, token in enumerate(tokens[:length])
        for edit in token.edits
        if edit.step < steps
    )
    if len(edits) > MAX_LISTED_EDITS:
        append_field("edits", f"{len(edits):,}, of which these are the last; --step shows earlier ones")
    for step, position, change in edits[-MAX_LISTED_EDITS:]:
        append_field("edit", f"step {step}, position {position}: {change}")
    if others:
        append_field("also", _format_attempts(others))
    text.rstrip()
    return text


def _format_attempts(attempts: Sequence[Attempt]) -> str:
    return ", ".join(f"--sample {a.sample} --attempt {a.attempt} ({a.reason})" for a in attempts)
