"""`d3gen.generate`, and a run as tables and in a notebook."""

import html
import pickle
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas as pd
import psutil
import pytest
from run_directories import create_attempt, write_run
from support import ROOT, read_jsonl

import d3gen
from d3gen.commands import show

ROWS = [{"question": f"What is {number} + 1?", "answer": f"00{number + 1}"} for number in range(3)]
STORED_RUN = ROOT / "tests" / "run" / "format_1"


def test_documented_example_runs_off_the_main_thread_and_leaves_nothing(tmp_path, monkeypatch):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)

    def get_process_state():
        return set(psutil.Process().children(recursive=True)), list(map(signal.getsignal, signal.Signals))

    namespace, initial_state = {"__name__": "__main__"}, get_process_state()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(exec, example, namespace).result()
    assert get_process_state() == initial_state

    run, frame = namespace["run"], namespace["frame"]
    assert isinstance(run, d3gen.Run)
    assert list(frame["id"]) == [row["id"] for row in read_jsonl(run.directory / "trajectories.jsonl")]
    assert (
        4 < len(namespace["dataset"]) == frame["id"].nunique() and frame["pass_rate"].between(0.25, 1).all()
    )

    saved_inputs = list(run.directory.glob("run.inputs/*/*"))
    with pytest.raises(d3gen.InputError):
        d3gen.generate(run.directory, data=ROWS, seed=1)
    assert list(run.directory.glob("run.inputs/*/*")) == saved_inputs != []


@pytest.mark.parametrize(
    "data",
    [
        ROWS,
        iter(ROWS),
        [row | {"level": np.int64(1)} for row in ROWS],
        pd.DataFrame(ROWS),
        datasets.Dataset.from_list([{"question": "Unselected", "answer": "0"}, *ROWS]).select([1, 2, 3]),
        datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)),
        [datasets.Dataset.from_list(ROWS[:1]), {"data": ROWS[1:], "name": "rest"}],
    ],
    ids=["dicts", "iterator", "numpy", "frame", "dataset", "splits", "sources"],
)
def test_in_memory_data_is_read_as_given(tmp_path, capsys, data):
    assert d3gen.generate(model="demo", data=data, out=tmp_path / "run", dry_run=True) is None
    preview = capsys.readouterr().out
    assert re.search(r"Problems +3\b", preview) and "What is 0 + 1?" in preview and "001" in preview
    assert not (tmp_path / "run").exists()


def test_reading_a_dataset_starts_no_helper_process():
    script = f"""
import d3gen, datasets, psutil, sys
d3gen.generate(model="demo", data=datasets.Dataset.from_list({ROWS}), dry_run=True)
sys.exit(len(psutil.Process().children()))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": ROWS, "sampels": 2}, "the nearest known one is 'samples'"),
        ({"data": [*ROWS, {"question": object()}]}, "row 3 .* type object"),
        ({"data": {"question": ["Why?"], "answer": ["1"]}}, "cannot be this dict"),
        ({"data": []}, "at least one source"),
        ({"data": ROWS, "out": None}, "out is not set"),
    ],
)
def test_bad_arguments_raise_and_leave_no_directory(tmp_path, settings, message):
    with pytest.raises(d3gen.InputError, match=message):
        d3gen.generate(**{"model": "demo", "out": tmp_path / "run"} | settings)
    assert not list(tmp_path.iterdir())


def test_tables_are_typed_even_when_empty(tmp_path):
    attempts = [
        create_attempt(0, id="007", extra={"level": [1]}),
        create_attempt(1, "wrong", extra={"level": 2}),
    ]
    run = d3gen.Run(write_run(tmp_path, attempts))
    frame, dataset = run.to_pandas(include_failed=True), run.to_dataset()
    assert frame[["id", "extra"]].values.tolist() == [["007", {"level": [1]}], ["1", {"level": 2}]]
    assert (frame["is_correct"].dtype, frame["steps"].dtype, frame["step_map"][0].dtype) == (bool, "i8", "i4")
    assert (len(dataset), dataset[0]["extra"]) == (1, {"level": [1]})
    empty = run.to_dataset(max_pass_rate=0.5)
    assert (len(empty), empty.features) == (0, dataset.features)
    with pytest.raises(d3gen.InputError, match="nearest known one is 'select'"):
        run.to_pandas(selct="shortest")


def test_notebook_display_is_the_escaped_text_of_show(capsys):
    record = next(d3gen.Run(STORED_RUN).kept())
    show.run_command(STORED_RUN, record.id)
    markup = record._repr_html_()
    assert html.unescape(re.sub("<[^>]*>", "", markup)) == capsys.readouterr().out
    assert len(set(re.findall("background-color: #[0-9a-f]+", markup))) > 3
    assert pickle.loads(pickle.dumps(record)) == record
    record.question = "<script>"
    assert "<script>" not in record._repr_html_()
