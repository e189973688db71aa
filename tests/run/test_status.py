import json
import os
import select
import time
from contextlib import closing, redirect_stderr

import numpy as np
import pytest
from run_directories import create_attempt, write_run
from support import d3gen

from d3gen.run.metrics.display import ProgressDisplay, format_progress
from d3gen.run.metrics.progress import Progress
from d3gen.run.metrics.throughput import ThroughputSample, compute_throughput_series, read_throughput
from d3gen.run.operations.status import read_status
from d3gen.run.reading import Run
from d3gen.run.storage.lock import lock_run_directory
from d3gen.run.storage.parts import JsonlWriter


def write_throughput(directory, name, start, seconds, steps_per_s, last=False):
    writer = JsonlWriter(directory / "speed" / name)
    for second in range(seconds + 1):
        steps = second * steps_per_s
        writer.append(
            ThroughputSample(start + second, 2 * steps, steps, second, 4, 0, 4, last and second == seconds)
        )
    writer.close()


@pytest.fixture
def partial_run(tmp_path):
    """Of 100 problems, 6 were right in 10 steps, and 4 wrong in 40 and await a retry."""
    records = [create_attempt(idx, steps=10) for idx in range(6)]
    return write_run(
        tmp_path, records + [create_attempt(idx, "wrong", steps=40) for idx in range(6, 10)], rows=100
    )


def test_live_status_shows_workers_and_eta_with_retries(partial_run):
    write_throughput(partial_run, "0001-a-000.jsonl", time.time() - 10, 10, steps_per_s=6)
    write_throughput(partial_run, "0001-a-001.jsonl", time.time() - 10, 10, steps_per_s=4)
    with lock_run_directory(partial_run):
        status = json.loads(d3gen("status", partial_run, "--json").stdout)
    assert (status["state"], status["kept"], status["pending"], status["watts"]) == ("running", 6, 94, None)
    assert [(w["rank"], w["live"], w["tokens_per_s"]) for w in status["workers"]] == [
        (0, True, 12),
        (1, True, 8),
    ]
    assert status["passes"][0]["reasons"] == {"correct": 6, "wrong": 4}
    first_attempts, retries = 90 * 22, (90 * 0.4 + 4) * 40
    assert status["eta_s"] == pytest.approx((first_attempts + retries) / 10)


def test_terminal_display_is_redrawn_then_cleared(partial_run, monkeypatch):
    screen, terminal = os.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with os.fdopen(terminal, "w") as stderr, redirect_stderr(stderr), closing(ProgressDisplay()) as display:
        display.update(Progress.from_run(Run(partial_run)), watts=1234.5)
        output = os.read(screen, 1 << 16).decode()
        while "1,234 W" not in output and select.select([screen], [], [], 5)[0]:
            output += os.read(screen, 1 << 16).decode()
    assert "done 6/100 | correct 6/10 tried (60.0%)" in output
    assert "1,234 W" in output
    assert b"\x1b[2K" in os.read(screen, 1 << 16)
    os.close(screen)


def test_throughput_excludes_downtime_between_launches(partial_run):
    write_throughput(partial_run, "0001-a-000.jsonl", 1000, 10, steps_per_s=5)
    write_throughput(partial_run, "0001-a-001.jsonl", 1000, 10, steps_per_s=5)
    write_throughput(partial_run, "0002-b-000.jsonl", 9000, 10, steps_per_s=1, last=True)
    status = read_status(partial_run)
    assert (status.state, status.summary.seconds, len(status.workers)) == ("stopped", 20, 1)
    assert "Kept 6 correct of 10 tried (60.0%)" in str(status)
    seconds, tokens_per_s = compute_throughput_series(read_throughput(partial_run))
    np.testing.assert_allclose(tokens_per_s, np.where(seconds <= 10, 20, 2))


def test_problems_without_ground_truth_are_excluded_from_accuracy(tmp_path):
    records = [
        create_attempt(0, "unverified", gt_answer=None),
        create_attempt(1, "truncated", gt_answer=None),
    ]
    status = read_status(write_run(tmp_path / "unverified", records))
    assert status.summary.passes[0].yield_ is None
    for text in (str(status).splitlines()[0], format_progress(status.progress, None)):
        assert "correct" not in text
        assert "unverified" in text
    status = read_status(write_run(tmp_path / "mixed", [*records, create_attempt(2)]))
    assert status.summary.passes[0].yield_ == 1
    assert "1 correct of 1 tried (100.0%)" in str(status)
    assert "correct 1/1 tried (100.0%) | unverified 2" in format_progress(status.progress, None)
