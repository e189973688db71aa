"""Whole launches on the embedded teacher, in this process."""

import json
import shutil
import time
from functools import partial

import msgspec
import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support import d3gen, read_jsonl
from torch.distributed import HashStore

from d3gen.config import validate_settings
from d3gen.engine.engine import Engine
from d3gen.errors import InputError
from d3gen.models.locate import DEMO_TEACHER
from d3gen.problems.tokenizer import PromptTokenizer
from d3gen.run.coordinator import Coordinator, LaunchTerminated
from d3gen.run.job import prepare_job
from d3gen.run.metrics.summary import summarize_run
from d3gen.run.metrics.throughput import read_throughput
from d3gen.run.storage import lock
from d3gen.run.storage.manifest import record_launch
from d3gen.run.worker.leader import join_launch


def strip_confidences(attempts):
    """Confidences are rounded differently in different batches."""
    return [
        msgspec.structs.replace(record, confidence=[0] * len(record.step_map), tail_confidence=[])
        for record in attempts
    ]


def write_problems(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_run_directory_holds_decoded_attempts_and_matching_counts(reference):
    directory, attempts = reference.directory, list(reference.attempts())
    kept, summary = (
        read_jsonl(directory / "trajectories.jsonl"),
        json.loads((directory / "summary.json").read_text()),
    )
    assert kept == msgspec.to_builtins([record for record in attempts if record.is_correct])
    assert all(row["llm_answer"] == row["gt_answer"] and row["finish"] == "eos" for row in kept)
    assert (summary["problems"], summary["kept"], summary["complete"]) == (36, len(kept), True)
    assert summary["energy_j"] is None
    failed = [record.idx for record in attempts if record.attempt == 0 and not record.is_correct]
    assert [(record.idx, record.temperature) for record in attempts if record.attempt] == [
        (idx, 0.1) for idx in failed
    ]
    assert f"done 36/36 | correct {len(kept)}/36 tried" in (directory / "logs" / "worker_0.log").read_text()


def test_finished_run_resumes_after_move_without_loading_model(
    reference, generate, job, tmp_path, monkeypatch
):
    monkeypatch.delattr(Engine, "load")
    directory = shutil.copytree(reference.directory, tmp_path / "moved")
    moved = {
        "model": shutil.copytree(DEMO_TEACHER, tmp_path / "m"),
        "data": shutil.copy(job["data"], tmp_path),
    }
    run = generate(directory, batch_size=3, **{name: str(path) for name, path in moved.items()})
    assert [part.name for part in run.parts] == [part.name for part in reference.parts]
    assert list(run.kept()) == list(reference.kept())


def test_changed_weights_and_tokenizer_are_rejected(generate, tmp_path):
    model = shutil.copytree(DEMO_TEACHER, tmp_path / "model")
    data = write_problems(tmp_path / "data.jsonl", {"question": "1 + 1?", "answer": "2"})
    settings = {"model": str(model), "data": data, "gen_length": 1, "temperatures": "0"}
    before = generate(tmp_path / "run", **settings).manifest

    weights = load_file(model / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * 2}, tmp_path / "tuned")
    (tmp_path / "tuned").replace(model / "model.safetensors")
    (model / "chat_template.jinja").write_text("Q: {{ messages[0]['content'] }} A:")
    with pytest.raises(InputError) as error:
        generate(tmp_path / "run", **settings)
    for field in ("model", "tokenizer"):
        assert f"{field} is " in str(error.value)
        assert getattr(before.identity, field)[:12] in str(error.value)


def test_incrementally_grown_run_equals_full_run(reference, generate, tmp_path):
    first = reference.entries[(reference.entries["idx"] < 12) & (reference.entries["attempt"] == 0)]
    gen_length = max(reference.manifest.settings["steps"], int(np.median(first["tokens"])))
    generate(tmp_path, limit=6, gen_length=gen_length, temperatures="0")
    small = list(generate(tmp_path, limit=12, gen_length=gen_length).attempts())
    ended = {(record.idx, record.attempt) for record in small if record.reason != "truncated"}
    assert 0 < len(ended) < len(small)

    grown = generate(tmp_path, limit=12)
    assert strip_confidences(grown.attempts()) == strip_confidences(
        record for record in reference.attempts() if record.idx < 12
    )
    lines = [(row["idx"], row["attempt"]) for part in grown.parts for row in read_jsonl(part)]
    assert all(lines.count(key) == 1 for key in ended)


def test_failed_requests_are_recorded_and_do_not_affect_others(reference, generate, job, tmp_path):
    model = shutil.copytree(DEMO_TEACHER, tmp_path / "model")
    weights = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    weights["model.word_embeddings.weight"][PromptTokenizer(model).tokenize(["~"])[0]] = float("nan")
    save_file(weights, model / "model.safetensors")
    rows = read_jsonl(job["data"])[:3]
    rows += [{"question": "~ 1?", "answer": "1"}, {"question": "1" * 9000, "answer": "1"}, {"question": ""}]
    rows += [{"question": next(reference.kept()).question, "topic": "sums"}]
    options = {
        "skip_bad_rows": True,
        "allow_missing_gold": True,
        "keep_columns": "topic",
        "keep_duplicates": True,
    }
    run = generate(
        tmp_path / "run", model=str(model), data=write_problems(tmp_path / "d.jsonl", *rows), **options
    )

    attempts = list(run.attempts())
    assert {a.idx: a.reason for a in attempts if a.idx > 2} == {
        3: "non_finite",
        4: "too_long",
        6: "unverified",
    }
    assert [a.output_ids for a in attempts if a.idx < 3] == [
        a.output_ids for a in reference.attempts() if a.idx < 3
    ]
    assert [row.idx for row in run.manifest.input.skipped] == [5]
    assert [row["extra"] for row in read_jsonl(run.directory / "unverified.jsonl")] == [{"topic": "sums"}]


def test_only_sample_0_is_greedy_and_identical_trajectories_are_kept_once(generate, tmp_path):
    run = generate(tmp_path, limit=3, samples=4, sample_temperature=0.001, temperatures="0")
    assert {(record.sample > 0, record.temperature) for record in run.attempts()} == {
        (False, 0),
        (True, 0.001),
    }
    correct = [(a.idx, tuple(a.output_ids), tuple(a.step_map)) for a in run.attempts() if a.is_correct]
    rows = read_jsonl(tmp_path / "trajectories.jsonl")
    assert [(r["idx"], tuple(r["output_ids"]), tuple(r["step_map"])) for r in rows] == [
        *dict.fromkeys(correct)
    ]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["duplicates"] == len(correct) - summary["kept"] > 0


def test_retries_reuse_steps_and_equal_retries_decoded_in_a_later_launch(reference, generate, tmp_path):
    """The later launch has no prefix, as after a kill between an attempt and its retry."""
    generate(tmp_path, limit=12, temperatures="0")
    fully_decoded = generate(tmp_path, limit=12)
    assert summarize_run(fully_decoded).steps_saved == 0
    expected = strip_confidences(record for record in reference.attempts() if record.idx < 12)
    assert strip_confidences(fully_decoded.attempts()) == expected

    summary, (worker,) = summarize_run(reference), read_throughput(reference.directory)
    first_pass, retries = summary.passes
    assert (first_pass.steps_saved, retries.steps_saved) == (0, summary.steps_saved)
    assert summary.steps_saved == summary.steps - worker.samples[-1].steps > retries.steps / 2
    assert retries.share == pytest.approx((retries.steps - retries.steps_saved) / worker.samples[-1].steps)


def test_request_larger_than_kv_cache_is_recorded_as_too_long(generate, job, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "load", partial(Engine.load, cache_tokens=320))
    rows = [{"question": "1 " * 250, "answer": "1"}, read_jsonl(job["data"])[1]]
    run = generate(tmp_path / "run", data=write_problems(tmp_path / "data.jsonl", *rows), temperatures="0")
    assert [record.finish for record in run.attempts()] == ["too_long", "eos"]
    assert "KV cache" in (run.directory / "logs" / "worker_0.log").read_text()


@pytest.mark.parametrize(
    ("other", "message"),
    [({"out": "elsewhere"}, "without a shared disk"), ({"seed": 1}, "seed is 0 in worker 0")],
)
def test_rank_with_other_directory_or_settings_is_rejected(job, tmp_path, monkeypatch, other, message):
    monkeypatch.chdir(tmp_path)
    settings = job | {"out": "run", "stall_timeout": 1}
    requested = prepare_job(validate_settings(settings)).manifest
    (tmp_path / "run").mkdir()
    coordinator = Coordinator(HashStore(), 1, 2, 60)
    manifest = record_launch(tmp_path / "run", requested, "generate", 2)
    coordinator.broadcast("manifests", msgspec.json.encode([requested, manifest]))
    with pytest.raises(InputError, match=message):
        join_launch(prepare_job(validate_settings(settings | other)), coordinator)
    coordinator.wait_for_shutdown(0)


def test_lost_lock_terminates_launch(generate, tmp_path, monkeypatch):
    def remove_lock(*_, **__):
        (tmp_path / "run.lock").unlink()
        time.sleep(2)
        raise AssertionError("the job went on")

    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(Engine, "load", remove_lock)
    with pytest.raises(LaunchTerminated):
        generate(tmp_path)


def test_dry_run_needs_no_weights_and_writes_nothing(job, tmp_path):
    model = shutil.copytree(DEMO_TEACHER, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    result = d3gen(
        "generate", "--model", model, "--data", job["data"], "--out", tmp_path / "run", "--dry-run"
    )
    assert PromptTokenizer(model).render(read_jsonl(job["data"])[0]["question"]) in result.stdout
    assert not (tmp_path / "run").exists()
