"""A transformers trainer_state.json."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from d3gen.errors import InputError
from d3gen.report.components import Chart, Section, Series, Tile

# With several evaluation sets, Trainer logs eval_NAME_loss for each.
_PLOTTED = re.compile(r"loss|learning_rate|eval(_.+)?_loss")


class TrainerState(msgspec.Struct):
    log_history: list[dict[str, Any]]
    global_step: int | None = None
    max_steps: int | None = None
    epoch: float | None = None
    best_model_checkpoint: str | None = None


@dataclass(frozen=True)
class TrainingReport:
    path: Path
    state: TrainerState
    curves: dict[str, dict[int, float]]  # quantity -> step -> value, in order of step

    def find_best(self) -> tuple[str | None, int | None, float | None]:
        """The lowest evaluation loss; the lowest training loss if nothing was evaluated."""
        for name in sorted(self._get_loss_names(), key=lambda name: (name == "loss", name != "eval_loss")):
            if finite := [(loss, step) for step, loss in self.curves[name].items() if math.isfinite(loss)]:
                loss, step = min(finite)
                return name, step, loss
        return None, None, None

    def get_metrics(self) -> dict[str, Any]:
        best_by, best_step, best_loss = self.find_best()
        return {
            "kind": "training",
            "steps": self.state.global_step,
            "best_step": best_step,
            "best_loss": best_loss,
            "best_by": best_by,
            "best_model_checkpoint": self.state.best_model_checkpoint,
            "curves": {name: list(curve.items()) for name, curve in self.curves.items()},
        }

    def build_section(self) -> Section:
        best_by, best_step, best_loss = self.find_best()
        state = self.state
        tiles = [
            Tile("Best step", best_step, f"lowest {best_by}: {best_loss:.4g}" if best_by else ""),
            Tile("Steps", state.global_step, f"of {state.max_steps:,}" if state.max_steps else ""),
            Tile("Epochs", state.epoch),
        ]
        warnings = []
        for name in self._get_loss_names():
            *_, (step, loss) = self.curves[name].items()
            tiles.append(
                Tile(f"Last {name}", f"{loss:.4g}" if math.isfinite(loss) else None, f"step {step:,}")
            )
            if steps := [step for step, loss in self.curves[name].items() if not math.isfinite(loss)]:
                warnings.append(
                    f"{name} is not finite at {len(steps):,} logged steps, first at {steps[0]:,}."
                )
        return Section(
            "Training",
            str(self.path),
            subtitle=f"Trainer's best checkpoint: {best}" if (best := state.best_model_checkpoint) else "",
            warnings=warnings,
            tiles=tiles,
            charts=[
                Chart(
                    "Loss",
                    "step",
                    [*map(self._build_series, self._get_loss_names())],
                    from_zero=False,
                    mark_x=best_step,
                ),
                Chart("Learning rate", "step", [self._build_series("learning_rate")]),
            ],
        )

    def _get_loss_names(self) -> list[str]:
        return sorted(
            (name for name in self.curves if name != "learning_rate"), key=lambda name: name != "loss"
        )

    def _build_series(self, name: str) -> Series:
        curve = self.curves.get(name, {})
        return Series(name, list(curve), list(curve.values()))


def read_training(path: Path, content: dict[str, Any]) -> TrainingReport:
    state = msgspec.convert(content, TrainerState)
    curves: dict[str, dict[int, float]] = {}
    for index, entry in enumerate(state.log_history):
        for name in filter(_PLOTTED.fullmatch, entry):
            try:
                value = math.nan if entry[name] is None else float(entry[name])
                curves.setdefault(name, {})[int(entry["step"])] = value
            except (KeyError, TypeError, ValueError, OverflowError):
                raise InputError(f"{path}: log_history[{index}] needs numbers for step and {name}") from None
    if not curves:
        raise InputError(f"{path}: log_history holds no loss yet; train for at least logging_steps steps")
    return TrainingReport(path, state, {name: dict(sorted(curve.items())) for name, curve in curves.items()})
