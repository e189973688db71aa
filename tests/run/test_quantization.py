import json

import pytest
from support import d3gen, read_jsonl

from d3gen import Engine, InputError
from d3gen.config import Settings, load_settings


def test_int8_reaches_the_worker_is_recorded_and_is_fixed_on_resume(tmp_path):
    arguments = "generate", "--model", "demo", "--data", "demo", "--limit", 6, "--gen-length", 128
    d3gen(*arguments, "--out", tmp_path, "--quantization", "int8")
    settings = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert settings["quantization"] == "int8"

    record = read_jsonl(tmp_path / "trajectories.jsonl")[0]
    decoding = Settings.model_validate(settings).to_decoding()
    quantized, unquantized = (
        Engine.load("demo", "cpu", quantization=quantization).generate([record["prompt_ids"]], decoding)[0]
        for quantization in ("int8", None)
    )
    assert record["output_ids"] == quantized.output_ids
    assert record["confidence"] != pytest.approx(unquantized.confidence, abs=1e-3)

    assert "quantization" in d3gen(*arguments, "--out", tmp_path, status=2).stderr


def test_int8_is_rejected_with_sglang():
    with pytest.raises(InputError, match="quantization needs --engine native"):
        load_settings(None, {"model": "demo", "data": "demo", "engine": "sglang", "quantization": "int8"})


def test_deterministic_is_rejected_on_a_cpu_before_the_run_is_created(tmp_path):
    arguments = "generate", "--model", "demo", "--data", "demo", "--limit", 1, "--device", "cpu"
    assert "Triton" in d3gen(*arguments, "--deterministic", "--out", tmp_path, status=2).stderr
    assert not (tmp_path / "run.json").exists()
