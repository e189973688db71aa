import json

from support import GOLDEN
from typer.testing import CliRunner

from d3gen.cli import build_app


def test_training_reports_the_step_time_and_peak_memory():
    arguments = [
        "--training",
        "--shape",
        str(GOLDEN / "llada2" / "config.json"),
        "--batch-sizes",
        "1,2",
        "--json",
    ]
    result = CliRunner().invoke(
        build_app(("bench",)), ["bench", "--device", "cpu", *arguments], catch_exceptions=False
    )
    one, two = json.loads(result.stdout)["training"]
    assert 1.5 < two["tflops"] * two["step_seconds"] / (one["tflops"] * one["step_seconds"]) < 2.5
    assert one["tokens"] < two["tokens"] and 0 < one["peak_memory_bytes"] <= two["peak_memory_bytes"]
