"""The commands of docs/recipe.md, killed midway and resumed on another number of workers."""

import json
import re
import subprocess
import sys
import time

import psutil
import pyarrow.parquet as pq
import pytest
from support import ROOT, d3gen, read_jsonl

from d3gen import generate


def test_recipe_gives_the_same_export_after_a_kill(tmp_path, monkeypatch):
    commands = re.findall(r"(?m)^d3gen (.*)", (ROOT / "docs" / "recipe.md").read_text())
    generate_arguments, export_arguments = map(str.split, commands)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    run_directory = tmp_path / "runs" / "recipe"

    command = [sys.executable, "-m", "d3gen", *generate_arguments, "--workers", "1", "--batch-size", "2"]
    with subprocess.Popen(command) as launcher:
        while sum(part.read_bytes().count(b"\n") for part in run_directory.glob("parts/*")) < 30:
            assert launcher.poll() is None
            time.sleep(0.02)
        workers = psutil.Process(launcher.pid).children()
        launcher.kill()
    psutil.wait_procs(workers, 5)
    assert not (run_directory / "trajectories.jsonl").exists()
    d3gen(*generate_arguments, "--workers", 2, "--batch-size", 8)
    d3gen(*export_arguments)

    rows = pq.read_table(tmp_path / "runs" / "recipe-dataset" / "data").drop_columns("extra").to_pylist()
    undisturbed = generate("examples/recipe.yaml", out="runs/undisturbed", workers=1)
    expected_rows = undisturbed.to_dataset(select="shortest").remove_columns("extra").to_list()
    for row in expected_rows:
        row |= {name: pytest.approx(row[name], abs=1e-3) for name in ("confidence", "tail_confidence")}
    assert rows == expected_rows

    kept = read_jsonl(run_directory / "trajectories.jsonl")
    assert len(rows) < len(kept) == 60
    assert {row["id"]: len(row["output_ids"]) for row in rows} == {
        record["id"]: min(len(other["output_ids"]) for other in kept if other["id"] == record["id"])
        for record in kept
    }
    assert {row["source"] for row in rows} == {"demo", "extra"}
    held_out = (ROOT / "examples" / "held_out.csv").read_text()
    assert not [row for row in rows if row["question"] in held_out]
    assert len(json.loads((run_directory / "run.json").read_text())["input"]["excluded"]) >= 2
    card = (tmp_path / "runs" / "recipe-dataset" / "README.md").read_text()
    for text in ("by source", "by column level", "Pass rates", "matches a test set", "duplicate question"):
        assert text in card
    assert str(tmp_path) not in card
