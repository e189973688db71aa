"""What `distill` reads: several runs, exports and filtered files, and another initial checkpoint."""

import gzip
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from run_directories import create_attempt, write_run
from safetensors.torch import load_file
from support import GOLDEN
from typer.testing import CliRunner

from d3gen.cli import build_app
from d3gen.errors import InputError
from d3gen.models.provenance import hash_question, read_training_problems
from d3gen.run.reading import Run
from d3gen.training.data import TrajectoryDataset
from d3gen.training.settings import DataSettings

DEMO = DataSettings(model="demo")


def run_command(name, *arguments):
    return CliRunner().invoke(build_app((name,)), [name, *map(str, arguments)], catch_exceptions=False)


def run_distill(*arguments):
    return run_command("distill", *arguments, "--device=cpu", "--max-steps=2", "--batch-size=2")


def compute_digest(*paths, settings=None):
    return TrajectoryDataset(*paths, settings=settings).compute_digest(1000)


@pytest.fixture
def rows(demo_run):
    run = Run(demo_run)
    return [json.loads(line) for line in run.read_lines(run.kept_entries)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_run_its_export_and_its_records_give_the_same_examples(demo_run, rows, tmp_path):
    run_command("export", demo_run, "--format=parquet", "--to", tmp_path / "export")
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "filtered.parquet")
    content = "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))
    (tmp_path / "saved.jsonl.gz").write_bytes(gzip.compress(content.encode()))
    expected = compute_digest(demo_run)
    for name in ("export", "filtered.parquet", "saved.jsonl.gz"):
        assert compute_digest(tmp_path / name, settings=DEMO) == expected
    assert compute_digest(tmp_path / "export") == expected  # its metadata names the teacher
    copy = shutil.copytree(demo_run, tmp_path / "run")
    assert compute_digest(write_rows(copy / "trajectories.jsonl", rows)) == expected  # run.json is beside it


def test_several_inputs_are_joined_without_failures_or_repeats(demo_run, rows, tmp_path):
    first = write_rows(tmp_path / "first.jsonl", [rows[0] | {"reason": "wrong"}, *rows[:10]])
    dataset = TrajectoryDataset(first, demo_run)
    assert dataset.excluded == {"wrong": 1, "also in an earlier input": 10}
    assert dataset.compute_digest(1000) == compute_digest(demo_run)


def test_selection_applies_across_inputs(tmp_path):
    long = {
        "prompt_ids": [5, 6],
        "output_ids": [9, 10, 11, 12, 2],
        "step_map": [0] * 5,
        "confidence": [1.0] * 5,
    }
    first = write_run(tmp_path / "a", [create_attempt(0, **long), create_attempt(1, **long)])
    second = write_run(tmp_path / "b", [create_attempt(0, "wrong"), create_attempt(0, attempt=1)])
    shortest = TrajectoryDataset(first, second, settings=DataSettings(select="shortest"))
    assert [example.prompt_length for example in shortest] == [2, 3]
    selected = TrajectoryDataset(first, second, settings=DataSettings(max_pass_rate=0.5))
    assert [example.prompt_length for example in selected] == [3] and selected.excluded.total() == 2


def test_problem_in_two_runs_is_held_out_in_both(tmp_path):
    runs = [
        write_run(
            tmp_path / str(token), [create_attempt(row, prompt_ids=[5, row, token]) for row in range(20)]
        )
        for token in (6, 7)
    ]
    _, held_out = TrajectoryDataset(*runs).split(100, seed=0)
    assert len(held_out) == 4 and [index + 20 for index in held_out[:2]] == held_out[2:]


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({}, DataSettings(model="demo", min_pass_rate=0.1), "has no pass rates"),
        ({}, DataSettings(), "name it with --model"),
        ({}, DataSettings(model="demo", block_length=8), "not decoded in blocks of 8"),
        ({"step_map": "[0, 1]"}, DEMO, r"row 1 of .* is not a d3gen trajectory.*step_map"),
        ({"tail_ids": [1] * 33}, DEMO, "last block in full"),
        ({"edits": [[1, 2, 3, 4]]}, DEMO, "decoded with editing"),
    ],
)
def test_unusable_records_are_rejected_with_the_cause(rows, tmp_path, change, settings, message):
    path = write_rows(tmp_path / "rows.jsonl", [row | change for row in rows])
    with pytest.raises(InputError, match=message):
        TrajectoryDataset(path, settings=settings)


def test_inputs_with_different_block_lengths_are_rejected(run, demo_run):
    with pytest.raises(InputError, match=r"disagree on block_length: \[8, 32\]"):
        TrajectoryDataset(run, demo_run)


def test_second_round_starts_from_init_and_inherits_its_training_problems(demo_run, rows, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    run_distill(write_rows(tmp_path / "a.jsonl", rows[:10]), "--model=demo", "--out", first)
    flags = ["--init", first, "--learning-rate=1e-12", "--out", second]
    run_distill(write_rows(shutil.copytree(demo_run, tmp_path / "run") / "b.jsonl", rows[10:20]), *flags)
    initial, final = (load_file(student / "model.safetensors") for student in (first, second))
    assert all(tensor.equal(final[name]) for name, tensor in initial.items())
    problems = read_training_problems(second)
    assert len(problems) == 18 and problems < {hash_question(row["question"]) for row in rows[:20]}
    with pytest.raises(InputError, match="the initial checkpoint differs"):
        run_distill(tmp_path / "run" / "b.jsonl", *flags[2:])
    with pytest.raises(InputError, match="is SDAR, and the trajectories are LLaDA2's"):
        run_distill(demo_run, "--init", GOLDEN / "sdar", "--out", tmp_path / "third")


def test_weight_decay_shrinks_matrices_and_tensorboard_gets_the_losses(run, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    flags = ["--learning-rate=1e-6", "--weight-decay=1e5", "--schedule=constant_with_warmup"]
    run_distill(run, "--out", tmp_path, "--report-to=tensorboard", *flags)
    teacher, student = (load_file(path / "model.safetensors") for path in (GOLDEN / "llada2", tmp_path))
    ratios = [
        float(student[name].float().norm() / teacher[name].norm())
        for name in ("lm_head.weight", "model.norm.weight")
    ]
    assert ratios == pytest.approx([0.81, 1], abs=0.01)
    [directory] = (tmp_path / "runs").iterdir()
    assert {"train/loss", "eval/loss"} <= set(
        events.EventAccumulator(str(directory)).Reload().Tags()["scalars"]
    )
