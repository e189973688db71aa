"""The JSON of `d3gen eval`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from d3gen.evaluation.results import Curve
from d3gen.report.components import Cell, Chart, FractionBar, Section, Series, Table, Tile
from d3gen.utils.formatting import format_number


class _EvaluationFile(msgspec.Struct):
    models: Annotated[list[Curve], msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class EvaluationReport:
    path: Path
    models: list[Curve]

    @property
    def best_accuracy(self) -> float:
        return max(point.accuracy for model in self.models for point in model.points)

    def get_metrics(self) -> dict[str, Any]:
        return {"kind": "evaluation", "best_accuracy": self.best_accuracy, "models": self.models}

    def build_section(self) -> Section:
        rows: list[list[Cell]] = [
            [
                model.model,
                f"{point.threshold:g}",
                FractionBar(point.accuracy / 100, "good"),
                point.tokens_per_forward,
                point.tokens_per_second,
            ]
            for model in self.models
            for point in model.points
        ]
        note = (
            "Tokens per forward is output tokens over denoising steps. AUP, accuracy under parallelism, "
            f"weighs accuracy against the best of these models, {self.best_accuracy:.1f}%."
        )
        columns = ["Model", "Threshold", "Accuracy", "Tokens per forward", "Tokens/s"]
        return Section(
            "Evaluation",
            str(self.path),
            tiles=[
                Tile(
                    m.model,
                    f"AUP {format_number(m.aup)}",
                    f"best accuracy {max(p.accuracy for p in m.points):.1f}%",
                )
                for m in self.models
            ],
            charts=[self._build_chart("tokens_per_forward"), self._build_chart("tokens_per_second")],
            tables=[Table("By threshold", columns, rows, note)],
        )

    def _build_chart(self, metric: str) -> Chart:
        series = []
        for model in self.models:
            x, y = zip(*sorted((getattr(p, metric), p.accuracy) for p in model.points), strict=True)
            series.append(Series(model.model, x, y, "points"))
        return Chart("Accuracy, %", metric.replace("_", " "), series, from_zero=False)


def read_evaluation(path: Path, content: dict[str, Any]) -> EvaluationReport:
    return EvaluationReport(path, msgspec.convert(content, _EvaluationFile).models)
