"""No command replaces a file that it did not write."""

import shutil
import sys

import pytest
from support import ROOT

from d3gen.cli import main
from d3gen.errors import InputError
from d3gen.run.storage.output_paths import check_json_output, check_output_path

COMMANDS = {
    "eval": "eval --model demo --data demo:test --limit 1 --to",
    "bench": "bench --shape cpu --to",
    "report": "report run --to",
    "export": "export run --format messages --overwrite --to",
    "generate": "generate --model demo --data demo --out",
    "merge": "merge run --out",
}
PROTECTED_PATHS = [
    "run/run.json", "run/summary.json", "run/trajectories.jsonl", "run/power.tsv", "run/unverified.jsonl",
    "run/parts/0001-7fbf7748-000.jsonl", "run/parts/new.jsonl", "run/speed/../run.lock", "link.json",
    "student/trainer_state.json", "model/config.json",
]  # fmt: skip


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests" / "run" / "format_1", tmp_path / "run")
    for name in ("student/distill.json", "model/model.safetensors", "model/config.json", "notes.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"mine": 1}')
    (tmp_path / "link.json").symlink_to(tmp_path / "run" / "summary.json")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)


@pytest.fixture
def assert_rejected(tmp_path, monkeypatch, capsys):
    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def assert_rejected(command, path, message):
        before = read_files()
        monkeypatch.setattr(sys, "argv", ["d3gen", *COMMANDS[command].split(), path])
        with pytest.raises(SystemExit) as raised:
            main()
        assert raised.value.code == 2
        assert message in capsys.readouterr().err
        assert read_files() == before

    return assert_rejected


@pytest.mark.parametrize("command", COMMANDS)
def test_files_of_runs_students_and_models_are_protected(assert_rejected, command):
    for path in PROTECTED_PATHS:
        assert_rejected(command, path, "belongs to the")


@pytest.mark.parametrize("command", ["eval", "bench", "report"])
def test_unrelated_file_is_protected(assert_rejected, command):
    assert_rejected(command, "notes.json", "exists and is not")


def test_own_earlier_result_and_empty_file_are_replaceable(tmp_path):
    for content in ('{"ymax": 1}', ""):
        (path := tmp_path / "run" / "eval.json").write_text(content)
        assert check_json_output(path, "eval", "ymax") == path


def test_run_entry_that_links_elsewhere_is_protected(tmp_path):
    (tmp_path / "run" / "parts").rename(tmp_path / "scratch")
    (tmp_path / "run" / "parts").symlink_to(tmp_path / "scratch")
    with pytest.raises(InputError, match="belongs to the run"):
        check_output_path(tmp_path / "run" / "parts" / "new.jsonl")
