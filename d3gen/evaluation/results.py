"""The JSON schema of `d3gen eval`, its text form, and AUP. `d3gen report` reads it too: no torch here."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated

import msgspec

from d3gen.records import Reason
from d3gen.utils.formatting import format_table

MAX_ACCURACY_DROP = 5  # AUP ignores points more than this many percentage points below the slowest
AUP_PENALTY = 3


class Point(msgspec.Struct):
    threshold: float
    accuracy: float  # percent
    tokens_per_forward: float  # output tokens over denoising steps, wrong answers included
    tokens_per_second: float
    reasons: dict[Reason, int] = {}
    # The rest is absent from 0.1.0's files. Intervals are 95%, in percent.
    accuracy_interval: tuple[float, float] | None = None
    accuracy_difference: float | None = None  # from the curve's baseline at this threshold, paired by problem
    accuracy_difference_interval: tuple[float, float] | None = None
    pass_at_k: dict[int, float] | None = None  # with several samples
    d3llm_tokens_per_forward: float | None = None  # without the tokenizer's EOS token
    unmasked_per_forward: float | None = None  # with the positions after the stop token


class Curve(msgspec.Struct):
    model: str
    aup: float | None
    points: Annotated[list[Point], msgspec.Meta(min_length=1)]
    d3llm_aup: float | None = None  # of d3llm_tokens_per_forward
    baseline: str | None = None  # its teacher if that was evaluated too, else the first model
    training_problems: int = 0  # evaluated problems that it was trained on
    setting: str = "threshold"  # that the points vary; Dream's is entropy_threshold


class Evaluation(msgspec.Struct):
    data: str
    num_problems: int = msgspec.field(name="problems")
    gen_length: int
    ymax: float  # the best accuracy of all the models; AUP depends on it
    models: list[Curve]


def compute_aup(points: Iterable[tuple[float, float]], ymax: float) -> float:
    """d3LLM's accuracy under parallelism, of (tokens per forward, accuracy in percent) points."""
    if ymax == 0:
        return 0.0
    curve = sorted(points, key=lambda point: (point[0], -point[1]))
    first_speed, first_accuracy = curve[0]
    weighted = [
        (speed, accuracy * min(1, math.exp(-AUP_PENALTY * (1 - accuracy / ymax))))
        for speed, accuracy in curve
        if round(first_accuracy - accuracy, 9) <= MAX_ACCURACY_DROP  # a drop of exactly 5 is kept
    ]
    area = sum((right - left) * (y + z) / 2 for (left, y), (right, z) in pairwise(weighted))
    return first_speed * first_accuracy + area


def _format_point(point: Point, setting: str) -> dict[str, str]:
    cells = {setting: f"{point.threshold:g}", "Accuracy": f"{point.accuracy:.1f}%"}
    if point.accuracy_interval:
        cells["Accuracy"] += " [{:.1f}, {:.1f}]".format(*point.accuracy_interval)
    if interval := point.accuracy_difference_interval:
        cells["Difference"] = "{:+.1f} [{:+.1f}, {:+.1f}]".format(point.accuracy_difference or 0.0, *interval)
    cells |= {f"pass@{k}": f"{value:.1f}%" for k, value in (point.pass_at_k or {}).items() if k > 1}
    failures = [f"{count:,} {name}" for name, count in point.reasons.items() if name != "correct"]
    return cells | {
        "Tokens/forward": f"{point.tokens_per_forward:.2f}",
        "d3LLM's": f"{point.d3llm_tokens_per_forward:.2f}",
        "Unmasked": f"{point.unmasked_per_forward:.2f}",
        "Tokens/s": f"{point.tokens_per_second:,.0f}",
        "Failures": ", ".join(failures) or "none",
    }


def format_evaluation(result: Evaluation) -> str:
    lines = [f"{result.num_problems:,} problems of {result.data}, at most {result.gen_length:,} tokens"]
    for curve in result.models:
        title = f"\n{curve.model}: AUP {curve.aup:.1f} (ymax {result.ymax:.1f}%), "
        title += f"{curve.d3llm_aup:.1f} by d3LLM's count"
        if curve.baseline:
            title += f"; differences from {curve.baseline}"
        if curve.training_problems:
            title += f"; trained on {curve.training_problems:,} of these problems"
        rows = [_format_point(point, curve.setting) for point in curve.points]
        lines += [title, format_table(list(rows[0]), [list(row.values()) for row in rows])]
    lines += [
        "\nIntervals are 95%. Tokens per forward is output tokens over denoising steps. d3LLM's count omits",
        "the EOS token, and Unmasked includes the positions after the stop token.",
        "AUP weighs accuracy against ymax, the best of these models: compare only scores with the same ymax.",
    ]
    return "\n".join(lines)
