"""`d3gen generate --engine sglang`, as a user runs it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from support import d3gen, read_jsonl

from d3gen.demo.problems import generate_problems

PROBLEMS = 24


def read_records(directory):
    records = [record for part in (directory / "parts").glob("*.jsonl") for record in read_jsonl(part)]
    return sorted(records, key=lambda record: (record["idx"], record["attempt"]))


def count_records(directory):
    return sum(part.read_bytes().count(b"\n") for part in (directory / "parts").glob("*.jsonl"))


def test_killed_run_resumes_and_gives_the_native_records(tmp_path):
    # Every other ground truth is wrong, so that those problems are tried again at a temperature.
    rows = [
        {"question": question, "answer": "-1" if row % 2 else answer}
        for row, (question, answer) in enumerate(generate_problems("test")[:PROBLEMS])
    ]
    data, run_directory = tmp_path / "data.jsonl", tmp_path / "sglang"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = ["generate", "--model", "demo", "--data", data, "--device", "cpu", "--batch-size", 4]
    job += ["--temperatures", "0,1.2", "--gen-length", 96, "--seed", 3]
    d3gen(*job, "--out", tmp_path / "native")
    expected = read_records(tmp_path / "native")
    assert {record["temperature"] for record in expected} == {0, 1.2}

    job += ["--engine", "sglang", "--out", run_directory]
    with (
        tempfile.TemporaryDirectory() as temporary_directory
    ):  # tmp_path is too long for the name of a socket
        command = [sys.executable, "-m", "d3gen", *map(str, job)]
        with subprocess.Popen(command, env=os.environ | {"TMPDIR": temporary_directory}) as launcher:
            while count_records(run_directory) < 8:
                assert launcher.poll() is None
                time.sleep(0.05)
            processes = psutil.Process(launcher.pid).children(recursive=True)
            names = [process.name() for process in processes]
            launcher.kill()
        assert "sglang::scheduler" in names
        assert not [
            process for process in psutil.wait_procs(processes, 10)[1] if process.status() != "zombie"
        ]
        assert not list(Path(temporary_directory).glob("d3gen-sglang-*"))
    assert count_records(run_directory) < len(expected)

    summary = json.loads(d3gen(*job, "--tensor-parallel", 2, "--json", timeout=900).stdout)
    assert summary["complete"]
    for record in expected:
        for name in ("confidence", "tail_confidence"):
            record[name] = pytest.approx(record[name], abs=1e-3)
    assert read_records(run_directory) == expected
