"""`target_kept` gives the first N trajectories in input order, however the work was distributed."""

import random

import pytest
from run_directories import create_attempt, create_manifest, write_part, write_run
from support import read_jsonl
from torch.distributed import HashStore

from d3gen.engine.engine import Engine
from d3gen.run.metrics.display import format_summary
from d3gen.run.metrics.progress import Progress
from d3gen.run.metrics.summary import summarize_run
from d3gen.run.metrics.throughput import Rates
from d3gen.run.reading import Run
from d3gen.run.work_queue import TargetQueue

NUM_ROWS = 300


def create_record(idx, sample):
    """Half are correct, and samples of a problem often have the same trajectory."""
    rng = random.Random(f"{idx} {sample}")
    return create_attempt(
        idx, rng.choice(["correct", "wrong"]), sample=sample, step_map=[rng.randrange(2)] * 4
    )


def simulate_launch(directory, launch, rng, max_records=None):
    """Workers claim and finish tasks in random order. A kill after `max_records` drops those in flight."""
    run, store, world_size, records = Run(directory), HashStore(), rng.randint(1, 4), []
    arguments = store, run.outcomes.get_pending(), world_size, run.config, run.kept_entries
    workers = [(TargetQueue(*arguments), []) for _ in range(world_size)]
    while len(records) != max_records and any(tasks or not queue.is_exhausted for queue, tasks in workers):
        queue, tasks = rng.choice(workers)
        tasks += queue.claim_tasks(64 - len(tasks))
        if tasks:
            records.append(create_record(*tasks.pop(rng.randrange(len(tasks)))))
            if records[-1].is_correct:
                queue.count_kept(records[-1])
            queue.finish_task()
    write_part(directory, f"{launch:04d}-a-000.jsonl", records)
    return len(records)


@pytest.mark.parametrize("seed", range(12))
def test_result_is_independent_of_workers_kills_and_earlier_targets(tmp_path, seed):
    rng, samples = random.Random(seed), 1 + 3 * (seed % 2)
    settings = {"samples": samples, "temperatures": "0"}
    records = [create_record(idx, sample) for idx in range(NUM_ROWS) for sample in range(samples)]
    expected = list(Run(write_run(tmp_path / "all", records, **settings)).kept())
    num_decoded = 0
    for launch, target in ((1, 10), (4, 60)):
        create_manifest(NUM_ROWS, target_kept=target, **settings).write(tmp_path)
        num_decoded += simulate_launch(tmp_path, launch, rng, max_records=rng.randrange(3 * target))
        num_decoded += simulate_launch(tmp_path, launch + 1, rng)
        run = Run(tmp_path)
        assert list(run.kept()) == expected[:target]
        assert list(run.attempts()) == records[: records.index(expected[target - 1]) + 1]
        assert summarize_run(run).complete
        assert simulate_launch(tmp_path, launch + 2, rng) == 0
    assert num_decoded < 1.6 * len(run.entries)


def test_target_is_incomplete_while_an_earlier_problem_is_pending(tmp_path):
    summary = summarize_run(Run(write_run(tmp_path, map(create_attempt, [1, 2, 3]), rows=9, target_kept=2)))
    assert (summary.kept, summary.pending, summary.superseded.attempts, summary.complete) == (2, 1, 1, False)


def test_exhausted_input_is_complete_below_target(tmp_path):
    summary = summarize_run(Run(write_run(tmp_path, [create_attempt(0)], target_kept=5)))
    assert summary.complete
    assert "Target: 1 of 5 kept; the input is exhausted." in format_summary(summary)


def test_eta_counts_toward_target(tmp_path):
    records = [create_attempt(idx, "wrong" if idx % 2 else "correct", steps=10) for idx in range(10)]
    progress = Progress.from_run(
        Run(write_run(tmp_path, records, rows=1000, target_kept=20, temperatures="0"))
    )
    progress.rates = Rates(steps_per_s=1)
    assert progress.estimate_remaining_seconds() == pytest.approx((20 - 5) * 2 * 10)


def test_generate_stops_at_target_and_continues_when_it_is_raised(reference, generate, tmp_path, monkeypatch):
    expected = [(record.idx, record.output_ids) for record in reference.kept()]
    for target in (2, 11):
        run = generate(tmp_path, target_kept=target)
        rows = read_jsonl(tmp_path / "trajectories.jsonl")
        assert [(row["idx"], row["output_ids"]) for row in rows] == expected[:target]
        assert len(run.latest) < len(reference.latest)
    monkeypatch.delattr(Engine, "load")
    assert len(generate(tmp_path, target_kept=11).kept_entries) == 11
