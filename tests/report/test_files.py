import json
import math

import pytest
from support import get_shared_path

HEADER = "timestamp\trelative_time_s\tpower_total_W\tmax_num_seqs\tnum_gpus\tfolder_name\n"


def write_trace(directory, *rows):
    path = directory / "trace.tsv"
    path.write_text(HEADER + "".join(f"0\t{time}\t{watts}\t8\t1\t{name}\n" for time, watts, name in rows))
    return path


def test_public_power_trace(get_metrics, tmp_path):
    path = get_shared_path("samples/power_trace.tsv")
    metrics = get_metrics(path)
    assert [round(metrics[name]) for name in ("energy_j", "mean_w", "peak_w")] == [345_485, 4877, 5711]
    assert round(metrics["duration_s"], 2) == 70.84
    saved = tmp_path / "from a spreadsheet.txt"
    saved.write_text(path.read_text() + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert get_metrics(saved) == metrics | {"path": str(saved)}
    assert [path.name for path in tmp_path.iterdir()] == [saved.name]


def test_missing_reading_is_not_zero(get_metrics, tmp_path):
    metrics = get_metrics(write_trace(tmp_path, (0, 100, "a"), (1, "", "a"), (2, "nan", "a"), (3, 100, "a")))
    assert (metrics["energy_j"], metrics["missing"]) == (300, 2)


def test_traces_in_one_file_are_separate(get_metrics, tmp_path):
    metrics = get_metrics(write_trace(tmp_path, (0, 100, "a"), (1, 100, "a"), (0, 50, "b"), (4, 50, "b")))
    assert [item["energy_j"] for item in metrics["traces"]] == [100, 200]
    assert (metrics["energy_j"], metrics["duration_s"], metrics["mean_w"]) == (300, 5, 60)


def test_public_trainer_state(get_metrics, run_cli, tmp_path):
    path = get_shared_path("samples/trainer_state.json")
    evaluations = [entry for entry in json.loads(path.read_text())["log_history"] if "eval_loss" in entry]
    best = min(evaluations, key=lambda entry: entry["eval_loss"])
    metrics = get_metrics(path)
    assert (metrics["best_step"], metrics["best_loss"], metrics["best_by"]) == (
        best["step"],
        best["eval_loss"],
        "eval_loss",
    )
    assert {name: len(curve) for name, curve in metrics["curves"].items()} == dict.fromkeys(
        ["loss", "eval_loss", "learning_rate"], 73
    )
    run_cli("report", path)
    assert (tmp_path / "report.html").read_text().count("<svg") == 2


def test_merge_conflict_is_rejected_with_line_number(run_cli, tmp_path):
    message = run_cli("report", get_shared_path("samples/trainer_state_conflicted.json"), status=2).err
    assert "merge conflict, first at line 4: <<<<<<< HEAD" in message
    assert not list(tmp_path.iterdir())


def test_diverged_training_is_reported_from_directory(get_metrics, run_cli, tmp_path):
    losses = enumerate([3.0, 1.0, math.nan, math.inf], 1)
    state = {"log_history": [{"step": step, "loss": loss} for step, loss in losses]}
    (tmp_path / "trainer_state.json").write_text(json.dumps(state))
    assert get_metrics(tmp_path)["best_step"] == 2
    run_cli("report", tmp_path)
    assert "loss is not finite at 2 logged steps, first at 3" in (tmp_path / "report.html").read_text()


def test_sweep_and_evaluation_metrics(get_metrics, result_files):
    bench, evaluation = get_metrics(result_files["bench.json"], result_files["eval.json"])
    assert bench["fastest_batch_size"] == 64
    assert [point["joules_per_token"] for point in bench["sweep"]] == [None, 0.4, 0.5]
    assert evaluation["best_accuracy"] == 91.5


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "give a run directory"),
        (b"[1, 2]", "give a run directory"),
        (b'{"a": 1}', "give a run directory"),
        (b'{"log_history": [\n{"step": 1,', "line 2"),
        (b'{"log_history": []}', "no loss yet"),
        (b'{"log_history": [{"step": 1, "loss": "low"}]}', "log_history[0] needs numbers"),
        (b'{"models": [{"model": "a", "aup": 1, "points": [{"threshold": 1}]}]}', "accuracy"),
        (b'{"sweep": []}', "sweep"),
        ('{"log_history": []}'.encode("utf-16"), "not UTF-8"),
        (HEADER.encode(), "two or more times"),
        (HEADER.replace("\t", ",").encode(), "tab-separated"),
        (HEADER.encode() + b"0\t0\t1,5\t8\t1\ta\n", "line 2"),
        (HEADER.encode() + b"0\t0\t100\t8\t1\ta\n0\t1\t1", "line 3: the row is truncated"),
        (HEADER.encode() + b"0\t5\t100\t8\t1\ta\n0\t1\t100\t8\t1\ta\n", "line 3: relative_time_s decreases"),
    ],
)
def test_invalid_input_is_rejected(run_cli, tmp_path, content, cause):
    (tmp_path / "input").write_bytes(content)
    output = run_cli("report", "input", "--json", status=2)
    assert cause in output.err
    assert not output.out


def test_missing_path_and_plain_directory_are_rejected(run_cli):
    assert "absent" in run_cli("report", "absent", status=2).err
    assert "not a run directory" in run_cli("report", ".", status=2).err


def test_page_replaces_only_report_or_named_page(run_cli, result_files, tmp_path):
    trace, page = result_files["power.tsv"], tmp_path / "report.html"
    before = trace.read_bytes()
    run_cli("report", trace, "--to", trace, status=2)
    assert trace.read_bytes() == before
    page.write_text("my own page")
    run_cli("report", trace, status=2)
    assert page.read_text() == "my own page"
    assert json.loads(run_cli("report", trace, "--to", page, "--json").out)["energy_j"] == 400
    run_cli("report", result_files["eval.json"])
    assert "AUP 312" in page.read_text()
