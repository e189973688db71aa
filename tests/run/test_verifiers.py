"""A custom verifier in generate, verify and eval."""

import json
import shutil

import pytest
from support import d3gen, read_jsonl

from d3gen.demo.problems import generate_problems
from d3gen.errors import InputError
from d3gen.run.operations.merge import merge_runs
from d3gen.run.reading import Run

SOURCE = """
import os, pathlib, time

pathlib.Path(__file__).with_suffix(".imported").touch()

def verify(response, row):
    behavior = row["meta"]["behavior"]
    if behavior == "crash":
        os.kill(os.getpid(), 9)
    if behavior == "hang":
        time.sleep(600)
    return {"accept": True, "reject": False}[behavior]

def accept_all(response, row):
    return True
"""
BEHAVIORS = ["accept", "reject", "raise", "crash", "hang", "accept"]


def write_problems(path, behaviors):
    """The rows have no ground truth."""
    questions = [question for question, _ in generate_problems("test")]
    rows = ({"question": q, "meta": {"behavior": b}} for q, b in zip(questions, behaviors, strict=False))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def checks(tmp_path):
    (tmp_path / "checks.py").write_text(SOURCE)
    return tmp_path / "checks.py"


@pytest.fixture
def settings(tmp_path, checks):
    return {
        "data": write_problems(tmp_path / "rows.jsonl", ["accept", "reject"]),
        "verifier": f"{checks}:verify",
    }


def get_reasons(run):
    return [record.reason for record in run.attempts()]


def test_each_failure_costs_one_attempt_and_the_run_directory_executes_nothing(tmp_path, checks, run_cli):
    directory, data = tmp_path / "run", write_problems(tmp_path / "rows.jsonl", BEHAVIORS)
    flags = "--model", "demo", "--data", data, "--out", directory, "--device", "cpu", "--gen-length", 128
    result = d3gen("generate", *flags, "--verifier", f"{checks}:verify", "--verifier-timeout", 1, "--json")
    summary, run = json.loads(result.stdout), Run(directory)
    assert (summary["kept"], summary["graded"], summary["complete"]) == (2, 6, True)
    assert get_reasons(run) == ["correct", *["wrong"] * 2, *["error"] * 4, *["timeout"] * 2, "correct"]
    assert [record.error for record in run.attempts()][3:9:2] == [
        "KeyError: 'raise' (checks.py, line 12)",
        "its process was killed (Killed)",
        "no result within 1 s",
    ]
    assert run.manifest.verifier.name == "checks.py:verify"

    checks.with_suffix(".imported").unlink()
    manifest = json.loads((directory / "run.json").read_text())
    assert "verifier" not in manifest["settings"]
    manifest["settings"]["verifier"] = manifest["verifier"]["name"] = f"{checks}:verify"
    (directory / "run.json").write_text(json.dumps(manifest))
    assert "--verifier" in d3gen("generate", directory, status=2).stderr
    assert "--verifier" in run_cli("verify", directory, status=2).err
    for command in ("status", "merge", "report"):
        run_cli(command, directory)
    assert not checks.with_suffix(".imported").exists()


def test_resume_requires_same_verifier_until_verify_changes_it(generate, settings, checks, tmp_path, run_cli):
    directory, other = tmp_path / "run", settings | {"verifier": f"{checks}:accept_all"}
    assert get_reasons(generate(directory, **settings)) == ["correct", "wrong", "wrong"]
    with pytest.raises(InputError, match=r"its verifier is checks\.py:verify"):
        generate(directory, **other)
    shutil.copytree(directory, tmp_path / "copy")
    result = json.loads(run_cli("verify", directory, "--verifier", other["verifier"], "--json").out)
    assert result["changes"] == {"wrong -> correct": 2}
    assert get_reasons(generate(directory, **other)) == ["correct", "correct"]
    with pytest.raises(InputError, match="verifier is"):
        merge_runs([directory, tmp_path / "copy"], tmp_path / "merged")
    run_cli("verify", directory, "--verifier", "math")
    assert (Run(directory).manifest.verifier, get_reasons(Run(directory))) == (None, ["unverified"] * 2)


def test_verify_gives_input_rows_to_a_run_that_had_no_verifier(generate, settings, tmp_path, run_cli):
    directory = generate(tmp_path / "run", data=settings["data"], allow_missing_gold=True).directory
    run_cli("verify", directory, "--verifier", settings["verifier"])
    assert [row["idx"] for row in read_jsonl(directory / "trajectories.jsonl")] == [0]
    assert not (directory / "unverified.jsonl").exists()
    (tmp_path / "rows.jsonl").unlink()
    assert "needs the rows" in run_cli("verify", directory, "--verifier", settings["verifier"], status=2).err


def test_changed_row_is_verified_again(generate, settings, tmp_path):
    generate(tmp_path / "run", **settings)
    write_problems(tmp_path / "rows.jsonl", ["accept", "accept"])
    assert get_reasons(generate(tmp_path / "run", **settings)) == ["correct", "correct"]


@pytest.mark.parametrize(("row_count", "message"), [(2, "every response"), (200, "32 consecutive")])
def test_broken_verifier_stops_the_run_and_can_be_replaced(generate, tmp_path, row_count, message):
    settings = {"data": write_problems(tmp_path / "rows.jsonl", ["accept"] * row_count), "batch_size": 16}
    with pytest.raises(InputError, match=f"{message}.*ZeroDivisionError"):
        generate(tmp_path / "run", **settings, verifier=lambda response, row: 1 / 0)
    assert len(Run(tmp_path / "run").entries) < 50
    if row_count == 2:
        run = generate(tmp_path / "run", **settings, verifier=lambda response, row: "boxed" in response)
        assert get_reasons(run) == ["correct", "correct"]


def test_eval_uses_the_verifier(settings, run_cli):
    flags = "--data", settings["data"], "--verifier", settings["verifier"], "--thresholds", 0.95, "--json"
    [model] = json.loads(
        run_cli("eval", "--model", "demo", "--device", "cpu", "--gen-length", 128, *flags).out
    )["models"]
    assert model["points"][0]["reasons"] == {"correct": 1, "wrong": 1}
