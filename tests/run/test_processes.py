"""Real launchers, workers and signals. A start costs seconds, so item test checks several things."""

import json
import os
import resource
import runpy
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from support import ROOT, d3gen, get_shared_path, read_jsonl

from d3gen.config import format_flag, validate_settings
from d3gen.errors import InputError
from d3gen.run.launch import launch_job
from d3gen.run.operations.status import read_status
from d3gen.run.storage.lock import lock_run_directory

chaos = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "chaos.py")))
GENERATE = [sys.executable, "-m", "d3gen", "generate"]


@pytest.fixture
def flags(job):
    return [str(part) for name, value in job.items() for part in (format_flag(name), value)]


@pytest.fixture
def start(tmp_path):
    """Start a command with its output in a file. Whatever is left of it is killed after the test."""
    started = []

    def start(*command, env=None, **options):
        log = tmp_path / f"output-{len(started)}.txt"
        env = os.environ | {"PYTHON": sys.executable, "LOG_DIR": str(tmp_path / "logs")} | (env or {})
        with log.open("w") as file:
            process = psutil.Popen(
                list(map(str, command)), stdout=file, stderr=file, env=env, cwd=ROOT, **options
            )
        process.output = log.read_text
        started.append(process)
        return process

    yield start
    for process in started:
        with suppress(psutil.NoSuchProcess):
            for item in [*process.children(recursive=True), process]:
                item.kill()


def wait_for_parts(directory, count, process):
    deadline = time.monotonic() + 300
    while sum(part.stat().st_size > 0 for part in directory.glob("parts/*")) < count:
        assert process.poll() is None and time.monotonic() < deadline, process.output()
        time.sleep(0.02)


def assert_same(directory, reference):
    result = chaos.compare_runs(directory, reference.directory)
    assert (result["lost"], result["duplicated"], result["different"], result["same_merge"]) == (
        0,
        0,
        0,
        True,
    )


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def test_random_kills_with_changing_workers_lose_and_repeat_nothing(reference, flags, tmp_path):
    result = chaos.run_with_faults(tmp_path, flags, kills=3, seed=18, max_workers=2, batch_sizes=(1, 2))
    assert result["faults"] == {"SIGKILL worker": 1, "SIGKILL launcher": 1, "SIGINT launcher": 1}
    assert_same(tmp_path, reference)


def test_two_nodes_finish_after_worker_is_killed(reference, flags, start, tmp_path):
    out = tmp_path / "run"
    job = {"NNODES": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port(), "WORKERS": "1"}
    command = ["scripts/node.sh", *flags, "--out", out, "--batch-size", 2]
    nodes = [start(*command, env=job | {"NODE_RANK": str(rank)}) for rank in range(2)]
    wait_for_parts(out, 2, nodes[0])
    nodes[1].children()[0].kill()
    assert [node.wait(400) for node in nodes] == [0, 0], nodes[0].output() + nodes[1].output()
    assert_same(out, reference)
    assert {part.name[:4] + part.stem[-4:] for part in out.glob("parts/*")} == {
        "0001-000", "0001-001", "0002-000", "0002-001"
    }  # fmt: skip
    assert "rank 1" in (tmp_path / "logs" / "worker_1.log").read_text()


def test_slurm_requeues_after_signal_and_full_disk_loses_nothing(reference, flags, generate, start, tmp_path):
    out, tools = tmp_path / "run", tmp_path / "bin"
    tools.mkdir()
    for name, body in {"srun": 'exec "$@"', "scontrol": 'echo "scontrol $*"'}.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)
    slurm = {"PATH": f"{tools}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"}
    batch = start("scripts/slurm.sbatch", *flags, "--out", out, "--batch-size", 2, env=slurm)
    wait_for_parts(out, 1, batch)
    assert read_status(out).state == "running"
    assert not [socket for process in batch.children(recursive=True) for socket in process.net_connections()]
    batch.send_signal(signal.SIGUSR1)
    assert batch.wait(60) == 3
    assert batch.output().splitlines()[-2:] == [
        "d3gen: stopped by SIGUSR1; the same command resumes the run",
        "scontrol requeue 7",
    ]
    assert not (out / "run.lock").exists()

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert (
        "free disk space"
        in d3gen("generate", out, "--batch-size", 16, status=3, preexec_fn=limit_files).stderr
    )
    assert 20_000 in [part.stat().st_size for part in out.glob("parts/*")]
    assert json.loads(d3gen("merge", out, "--json").stdout)["complete"] is False
    generate(out)
    assert_same(out, reference)


def test_frozen_worker_is_detected_and_restarts_are_bounded(flags, start, tmp_path):
    out = tmp_path / "run"
    launcher = start(
        *GENERATE, *flags, "--out", out, "--batch-size", 1, "--stall-timeout", 8, "--max-restarts", 0
    )
    wait_for_parts(out, 1, launcher)
    (worker,) = launcher.children()
    worker.suspend()
    assert launcher.wait(120) == 1
    assert "no heartbeat for 8 s" in launcher.output()
    assert not chaos.is_alive(worker)
    assert read_status(out).state == "stopped"
    with lock_run_directory(out):  # the dead worker's lock is no obstacle
        pass


def test_shards_run_concurrently_under_both_launchers_and_merge(start, tmp_path):
    data = get_shared_path("data/math500_test.jsonl")
    flags = ["--model", "demo", "--data", data, "--device", "cpu", "--limit", 7, "--gen-length", 16]
    first, second = tmp_path / "first", tmp_path / "second"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    torchrun += ["--local-addr", "127.0.0.1"]
    other = start(*torchrun, "-m", "d3gen", "generate", *flags, "--shard", "1/2", "--out", second)
    summary = json.loads(d3gen("generate", *flags, "--shard", "0/2", "--out", first, "--json").stdout)
    assert (summary["problems"], summary["complete"]) == (4, True)
    assert other.wait(300) == 0, other.output()
    assert (
        "Complete: 7 problems, 7 done, 0 pending. Kept 0 correct of 7" in d3gen("merge", first, second).stdout
    )
    questions = {row["idx"]: row["question"] for row in chaos.read_records(first)}
    assert questions == {idx: row["problem"] for idx, row in enumerate(read_jsonl(data)[:7])}


def test_launch_from_thread_returns_summary_and_raises_worker_errors(job, tmp_path):
    settings = job | {"out": tmp_path / "run", "limit": 2, "gen_length": 4}
    (tmp_path / "file").touch()
    children = psutil.Process().children()
    with ThreadPoolExecutor() as pool:
        with pytest.raises(InputError, match="cannot write logs"):
            pool.submit(launch_job, validate_settings(settings | {"log_dir": tmp_path / "file"})).result()
        assert pool.submit(launch_job, validate_settings(settings)).result().done == 2
    assert psutil.Process().children() == children
