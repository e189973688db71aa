"""An export is atomic, and never overwrites files that it did not write."""

import json
import resource
import signal
import subprocess
import sys
import time

import datasets
import pytest
from run_directories import create_attempt
from support import d3gen

from d3gen.errors import InputError
from d3gen.export.exporter import export_run


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("format", ["d3llm", "tracerl", "messages", "dparallel", "parquet"])
def test_earlier_export_is_replaced_only_with_overwrite(create_run, create_answer, tmp_path, format):
    run, exports = create_run([create_answer(0), create_answer(1, "wrong")]), tmp_path / "exports"
    export_run(run, format, exports / "out")
    before = read_files(exports)
    with pytest.raises(InputError, match="already exists; give --overwrite"):
        export_run(run, format, exports / "out", include_failed=True)
    assert read_files(exports) == before
    export_run(run, format, exports / "out", include_failed=True, overwrite=True)
    assert read_files(exports).keys() == before.keys()
    assert read_files(exports) != before


@pytest.mark.parametrize(
    ("format", "to", "message"),
    [
        ("parquet", ".", "no part of such an export"),
        ("d3llm", "run", "no part of such an export"),
        ("parquet", "notes", "holds todo.txt"),
        ("parquet", "notes/todo.txt", "is a file"),
        ("messages", "notes", "is a directory"),
        ("messages", "run/trajectories.jsonl", "belongs to the run"),
        ("messages", "run/parts/0002.jsonl", "belongs to the run"),
    ],
)
def test_overwrite_rejects_runs_and_other_directories(
    create_run, create_answer, tmp_path, format, to, message
):
    run = create_run([create_answer(0)])
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "todo.txt").write_text("mine")
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=message):
        export_run(run, format, tmp_path / to, overwrite=True)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("format", ["parquet", "d3llm"])
def test_overwrite_rejects_another_dataset_with_the_same_file_names(
    create_run, create_answer, tmp_path, format
):
    run, directory = create_run([create_answer(0)]), tmp_path / "theirs"
    dataset = datasets.Dataset.from_dict({"text": ["theirs"]})
    if format == "d3llm":
        dataset.save_to_disk(directory)
    else:
        dataset.to_parquet(directory / "data" / "train-00000-of-00001.parquet")
        (directory / "README.md").write_text("Notes on d3gen")
    before = read_files(directory)
    with pytest.raises(InputError, match="not even --overwrite"):
        export_run(run, format, directory, overwrite=True)
    assert read_files(directory) == before


def test_overwrite_rejects_the_runs_problem_file(create_run, create_answer, tmp_path):
    (data := tmp_path / "problems.jsonl").write_text("{}")
    with pytest.raises(InputError, match="would overwrite the input"):
        export_run(create_run([create_answer(0)], data=str(data)), "messages", data, overwrite=True)


def test_empty_directory_needs_no_overwrite(create_run, create_answer, tmp_path):
    (tmp_path / "out").mkdir()
    export_run(create_run([create_answer(0)]), "parquet", tmp_path / "out")
    assert (tmp_path / "out" / "README.md").exists()


def test_empty_export_is_rejected(create_run, create_answer, tmp_path):
    run = create_run([create_answer(0, "wrong", question="<|mask|>")])
    with pytest.raises(InputError, match=r"no correct trajectories.*--include-failed"):
        export_run(run, "messages", tmp_path / "out")
    with pytest.raises(InputError, match="fits the tracerl format: in 1, the prompt"):
        export_run(run, "tracerl", tmp_path / "out", include_failed=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format", ["d3llm", "messages"])
def test_failed_write_preserves_the_earlier_export(create_run, create_answer, tmp_path, format):
    run, exports = create_run([create_answer(idx) for idx in range(20)]), tmp_path / "exports"
    export_run(run, format, exports / "out")
    before = read_files(exports)
    result = d3gen(
        *("export", run, "--format", format, "--to", exports / "out", "--overwrite"),
        status=1,
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
    )
    assert "File too large" in result.stderr
    assert read_files(exports) == before


def test_sigterm_removes_temporary_files(create_run, tmp_path):
    long = {"output_ids": [9] * 1000, "step_map": list(range(1000)), "confidence": [0.5] * 1000}
    run, exports = create_run([create_attempt(idx, **long) for idx in range(100)]), tmp_path / "exports"
    command = [sys.executable, "-m", "d3gen", "export", run, "--format", "d3llm", "--to", exports / "out"]
    with subprocess.Popen(command) as process:
        while not list(exports.glob(".*/new/*.arrow")):
            assert process.poll() is None
            time.sleep(0.002)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not read_files(exports)


def test_command_reports_its_counts_without_importing_torch(create_run, create_answer, tmp_path):
    run = create_run([create_answer(0), create_answer(1, question="<|mask|>")], rows=3)
    arguments = ("export", run, "--format", "tracerl", "--to", tmp_path / "out.json")
    result = d3gen(*arguments, "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    counts = json.loads(result.stdout)
    assert (counts["rows"], sum(counts["left_out"].values()), counts["complete"]) == (1, 1, False)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tokenizers" in imported
    assert "torch" not in imported
    text = d3gen(*arguments, "--overwrite").stdout
    assert "Excluded 1: the prompt" in text
    assert "unfinished" in text
