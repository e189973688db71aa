"""Runs of LLaDA and Dream with random weights, through the commands around the engine."""

import json
import shutil

import datasets
import numpy as np
import pytest
from shapes import create_peaked_network
from support import GOLDEN
from typer.testing import CliRunner

from d3gen.cli import build_app
from d3gen.config import validate_settings
from d3gen.errors import InputError
from d3gen.export.exporter import export_run
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.registry import Architecture
from d3gen.models.weights import save_weights
from d3gen.run.job import format_dry_run, load_inputs


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The golden configs with the demo teacher's tokenizer."""
    demo, directories = Checkpoint.open("demo"), {}
    sizes = dict.fromkeys(("vocab_size", "embedding_size"), demo.model_config.vocab_size)
    for family in ("llada", "dream", "sdar_moe"):
        directories[family] = directory = tmp_path_factory.mktemp(family)
        architecture = Architecture.from_config(
            json.loads((GOLDEN / family / "config.json").read_text()) | sizes
        )
        save_weights(create_peaked_network(architecture.model_config).state_dict(), architecture, directory)
        for path in demo.directory.glob("tokenizer*.json"):
            shutil.copy(path, directory)
    return {family: str(directory) for family, directory in directories.items()}


@pytest.fixture(params=["llada", "dream"])
def settings(request, models):
    """A third of the tokens stop an answer, so that it ends before the canvas does."""
    return {
        "model": models[request.param],
        "limit": 2,
        "block_length": 4,
        "gen_length": 16,
        "eos_ids": list(range(100, 400)),
    }


def invoke_cli(*arguments):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def export_dense(run, path):
    export_run(run.directory, "d3llm", path, include_failed=True)
    return [np.array(row["trajectory"]) for row in datasets.load_from_disk(path)]


def test_run_retries_grows_and_keeps_its_canvas_length(generate, settings, tmp_path):
    run = generate(tmp_path / "run", **settings)
    assert sorted((record.idx, record.attempt) for record in run.attempts()) == [
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    ]
    assert all(record.steps == len(record.output_ids + record.tail_ids) for record in run.attempts())
    assert len(list(generate(tmp_path / "run", **settings | {"limit": 3}).attempts())) == 6
    with pytest.raises(InputError, match=r"gen_length is 16 in the run and 32 now \(with full attention"):
        generate(tmp_path / "run", **settings | {"limit": 3, "gen_length": 32})

    assert "step" in invoke_cli("show", run.directory, 0)
    invoke_cli("report", run.directory)
    assert run.manifest.family in (run.directory / "report.html").read_text()


def test_d3llm_export_has_the_whole_canvas_and_one_token_per_row(generate, settings, tmp_path):
    settings |= {"temperatures": [0]}
    run, full_run = (
        generate(tmp_path / "run", **settings),
        generate(tmp_path / "full", **settings, full_canvas=True),
    )
    tables = export_dense(run, tmp_path / "a"), export_dense(full_run, tmp_path / "b")
    for record, full_record, padded, full in zip(run.attempts(), full_run.attempts(), *tables, strict=True):
        assert record.steps < 16 == full_record.steps
        for table in (padded, full):
            assert table.shape == (16, len(record.prompt_ids) + 16)
            assert (table == run.manifest.settings["mask_id"]).sum(1).tolist() == list(range(15, -1, -1))
        assert np.array_equal(padded[: record.steps], full[: record.steps])
        assert set(padded[-1, record.steps - 16 :]) == {record.output_ids[-1]}
        assert full[-1].tolist() == record.prompt_ids + full_record.output_ids + full_record.tail_ids


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llada", {}, "LLaDA, blocks of 32, 32 steps, threshold none, at most 256 tokens"),
        ("llada", {"gen_length": 1024, "threshold": 0.9}, "threshold 0.9, at most 1,024 tokens"),
        ("dream", {"entropy_threshold": "0.5"}, "entropy_threshold 0.5, at most 512 tokens"),
        ("sdar_moe", {"threshold": "None"}, "SDAR-MoE, blocks of 4, 4 steps, threshold none, at most 1,024"),
    ],
)
def test_defaults_follow_the_family(job, models, family, changes, expected):
    values = {"model": models[family], "data": job["data"], "eos_ids": [1]} | changes
    assert expected in format_dry_run(load_inputs(validate_settings(values), weights=False))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llada", {"gen_length": 100}, "multiple of block_length=32"),
        ("llada", {"gen_length": 4096}, "canvas cannot be shortened"),
        ("dream", {"threshold": 0.95}, "set entropy_threshold, not threshold"),
        ("dream", {"engine": "sglang"}, "sglang does not run Dream"),
    ],
)
def test_invalid_settings_are_rejected_before_the_model_loads(job, models, family, changes, message):
    with pytest.raises(InputError, match=message):
        load_inputs(validate_settings(job | {"model": models[family]} | changes))


def test_eval_sweeps_entropy_for_dream(models):
    flags = "--data", "demo:test", "--limit", 1, "--gen-length", 8, "--block-length", 4, "--device", "cpu"
    output = invoke_cli("eval", "--model", models["dream"], "--thresholds", "0,20", *flags, "--json")
    [curve] = json.loads(output)["models"]
    assert curve["setting"] == "entropy_threshold"
    assert [point["tokens_per_forward"] for point in curve["points"]] == [1, 4]
