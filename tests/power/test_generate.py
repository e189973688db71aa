import json
from pathlib import Path

import pytest
from support import d3gen, read_jsonl

GPUS = [{"uuid": f"GPU-{n}", "watts": 100 * (n + 1)} for n in range(4)]


def run_generate(run_directory, limit, workers):
    """`workers` holds each one's GPUs."""
    standin = {
        "PYTHONPATH": str(Path(__file__).parent / "standin"),
        "NVML_STANDIN": json.dumps(GPUS),
        "NVML_STANDIN_WORKERS": json.dumps(workers),
    }
    job = ["--model", "demo", "--data", "demo", "--out", run_directory, "--device", "cpu", "--gen-length", 8]
    d3gen("generate", *job, "--limit", limit, "--workers", len(workers), "--batch-size", 2, env=standin)
    return json.loads((run_directory / "summary.json").read_text())


def read_counter_ranges(path):
    """For each of a worker's GPUs, the counter's first and last reading."""
    _, first, *_, last = read_jsonl(path)
    return list(zip(first[2], last[2], strict=True))


def test_run_counts_shared_gpu_once_and_excludes_downtime(tmp_path):
    run_generate(tmp_path, 8, [["3", "1"], ["1"]])
    summary = run_generate(tmp_path, 12, [["3"]])

    (exclusive, shared), (shared_again,), (resumed,) = map(
        read_counter_ranges, sorted((tmp_path / "power").iterdir())
    )
    overlap = max(0, min(shared[1], shared_again[1]) - max(shared[0], shared_again[0]))
    joules = sum(last - first for first, last in (exclusive, shared, shared_again, resumed)) - overlap
    assert summary["energy_j"] == pytest.approx(joules, rel=0.05)
    assert summary["joules_per_token"] == pytest.approx(summary["energy_j"] / summary["tokens"])
    assert (summary["energy"]["source"], summary["energy"]["gpus"]) == ("counter", 2)

    run, trace = json.loads(
        d3gen("report", tmp_path, tmp_path / "power.tsv", "--json", "--to", tmp_path).stdout
    )
    assert run["energy_j"] == summary["energy_j"]
    assert trace["energy_j"] == pytest.approx(joules, rel=0.15)  # its grid clips each launch's ends
    assert trace["peak_w"] == 600
    assert "+max_num_seqs+2+" in trace["traces"][0]["folder_name"]
    page = (tmp_path / "report.html").read_text()
    assert "by the energy counter" in page
    assert "Power, W" in page
    assert "Tokens are shown as ids" not in page
