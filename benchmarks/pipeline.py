"""What `d3gen generate` costs beyond its engine.

python benchmarks/pipeline.py attempts     one worker's attempts/s around an engine that costs nothing
python benchmarks/pipeline.py overhead     the whole command against the bare engine, with random weights
python benchmarks/pipeline.py retries      two passes against one, with every ground truth wrong
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from multiprocessing import get_context
from pathlib import Path

import torch
from torch.distributed import FileStore, HashStore

from d3gen.answers.verifier import MathVerifier
from d3gen.bench.workload import create_network, read_shape
from d3gen.config import Settings
from d3gen.demo.problems import generate_problems
from d3gen.engine.engine import Engine
from d3gen.models.locate import DEMO_TEACHER
from d3gen.models.weights import save_weights
from d3gen.records import Trajectory
from d3gen.run.coordinator import Coordinator
from d3gen.run.job import prepare_job
from d3gen.run.storage.outcomes import OutcomeTable
from d3gen.run.storage.parts import JsonlWriter
from d3gen.run.work_queue import WorkQueue
from d3gen.run.worker.loop import WorkerLoop
from d3gen.run.worker.process import WorkerContext, run_worker
from d3gen.utils.devices import choose_device, choose_dtype


class ZeroCostStream:
    """Ends 8 of its 1,024 sequences at every step, with a real run's lengths and accuracy."""

    def __init__(self, problems, tokenizer):
        self._problems, self._queue, self._rng = problems, deque(), random.Random(0)
        self._working = tokenizer.tokenize(["Then 12 + 7 = 19, so she has 19 left. " * 60])[0]
        answers = sorted({problem.ground_truth for problem in problems} | {"-1"})
        self._box = dict(
            zip(answers, tokenizer.tokenize([rf". So \boxed{{{answer}}}" for answer in answers]), strict=True)
        )
        self._confidence = [round(self._rng.random(), 8) for _ in range(600)]

    def __len__(self):
        return len(self._queue)

    @property
    def capacity(self):
        return max(0, 1024 - len(self))

    def submit(self, request, high_priority=False):
        (self._queue.appendleft if high_priority else self._queue.append)(request)

    def step(self):
        requests = [self._queue.popleft() for _ in range(min(8, len(self)))]
        return [(request, self._answer(*request.key)) for request in requests]

    def _answer(self, idx, sample, attempt):
        is_correct = self._rng.random() < (0.047 if attempt else 0.756)
        ids = (
            self._working[: 140 if is_correct else 485]
            + self._box[self._problems[idx].ground_truth if is_correct else "-1"]
        )
        return Trajectory(
            output_ids=ids, step_map=list(range(len(ids))), confidence=self._confidence[: len(ids)], edits=[],
            steps=len(ids) * 2 // 5, finish="eos", tail_ids=[], tail_step_map=[], tail_confidence=[],
        )  # fmt: skip


def measure_attempts(directory, limit):
    job = prepare_job(Settings(model="demo", data="demo", device="cpu", out=directory, limit=limit or 10_000))
    outcomes, stream = OutcomeTable(job.manifest), ZeroCostStream(job.problems, job.tokenizer)
    queue = WorkQueue(FileStore(str(directory / "store")), outcomes.get_pending(), world_size=1)
    wall, cpu = time.perf_counter(), time.process_time()
    part = JsonlWriter(directory / "part.jsonl")
    with closing(WorkerLoop(job, job.manifest.attempt_config, outcomes, queue, MathVerifier(), part)) as loop:
        loop.run(stream)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    count = sum(counts.attempts for counts in loop.progress.passes)
    print(f"{count:,} attempts tokenized, claimed, verified and written; {loop.progress.correct:,} correct")
    print(f"{count / wall:,.0f} attempts/s, and {cpu / count * 1e3:.2f} ms of CPU for each")


def measure_retries(directory, limit):
    data = directory / "problems.jsonl"
    rows = [
        {"question": question, "answer": "-1"} for question, _ in generate_problems("test")[: limit or 200]
    ]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    results = []
    for index, temperatures in enumerate(["0", "0", "0,0.1"]):  # the first is a warm-up
        settings = {"model": "demo", "data": str(data), "device": "cpu", "gen_length": 128}
        job = prepare_job(Settings(**settings, temperatures=temperatures, out=directory / f"run-{index}"))
        start_time = time.process_time()
        with ExitStack() as stack:
            summary = run_worker(job, WorkerContext(Coordinator(HashStore(), 0, 1, 60), 0, 1, stack, stack))
        results.append((summary.steps - summary.steps_saved, time.process_time() - start_time))
    (one_steps, one_seconds), (two_steps, two_seconds) = results[1:]
    print(f"computed steps: {one_steps:,} and {two_steps:,} ({two_steps / one_steps:.2f}x)")
    print(f"CPU seconds: {one_seconds:.1f} and {two_seconds:.1f} ({two_seconds / one_seconds:.2f}x)")


def run_on_core(work, core, *arguments):
    os.sched_setaffinity(0, [core])
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    return f"core {core}: {work(*arguments)}"


def measure_engine(flags, directory):
    job = prepare_job(Settings(**flags, out=directory))
    prompts = job.tokenizer.encode(job.problems)
    load_started = time.perf_counter()
    with closing(Engine.load(flags["model"], flags["device"], batch_size=flags["batch_size"])) as engine:
        loaded = time.perf_counter()
        tokens = sum(
            len(trajectory.output_ids) for trajectory in engine.generate(prompts, job.settings.to_decoding())
        )
        speed = tokens / (time.perf_counter() - loaded)
    return f"bare engine     {speed:,.1f} tokens/s, and {loaded - load_started:.1f} s to load"


def measure_command(directory, out):
    command = [sys.executable, "-m", "d3gen", "generate", "config.yaml", "--out", out, "--json"]
    started = time.perf_counter()
    summary = json.loads(subprocess.run(command, cwd=directory, check=True, capture_output=True).stdout)
    overhead = time.perf_counter() - started - summary["seconds"]
    return f"d3gen generate  {summary['tokens_per_s']:,.1f} tokens/s; start, load, merge {overhead:.1f} s"


def measure_overhead(directory, limit):
    device = choose_device(None)
    dtype, on_gpu = choose_dtype(None, device), device.type == "cuda"
    shape, batch_size, gen_length = ("llada2-mini", 1024, 256) if on_gpu else ("cpu", 32, 128)
    model, architecture = directory / "model", read_shape(shape)
    shutil.copytree(DEMO_TEACHER, model, ignore=shutil.ignore_patterns("config.json", "*.safetensors"))
    save_weights(create_network(architecture, device, dtype).state_dict(), architecture, model, dtype)
    flags = {"model": str(model), "data": "demo", "device": str(device), "limit": limit or 2 * batch_size}
    flags |= {
        "batch_size": batch_size,
        "gen_length": gen_length,
        "threshold": 1.0,
        "steps": 12,
        "temperatures": "0",
    }
    (directory / "config.yaml").write_text(json.dumps(flags))

    if on_gpu:
        print(measure_engine(flags, directory), flush=True)
        print(measure_command(directory, "run"))
        return
    # Side by side, each in a fresh process on a core of its own, so that both meet the machine's noise.
    cores = sorted(os.sched_getaffinity(0))[:2]
    for turn in range(2):
        with ProcessPoolExecutor(2, get_context("spawn")) as pool:
            jobs = [
                (measure_engine, cores[turn], flags, directory),
                (measure_command, cores[1 - turn], directory, f"run-{turn}"),
            ]
            for line in [pool.submit(run_on_core, *job) for job in jobs]:
                print(line.result(), flush=True)


def main():
    benchmarks = {"attempts": measure_attempts, "overhead": measure_overhead, "retries": measure_retries}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--limit", type=int, help="problems")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmarks[options.benchmark](Path(directory), options.limit)


if __name__ == "__main__":
    main()
