"""The lock, and the commands that change a directory without decoding."""

import json
import os
import re
import shutil
import time
from types import SimpleNamespace

import msgspec
import pytest
from run_directories import create_attempt, create_manifest, write_part, write_run
from support import d3gen, read_jsonl

from d3gen.answers.verifier import MathVerifier
from d3gen.errors import InputError
from d3gen.records import Verdict
from d3gen.run.operations.merge import merge_runs
from d3gen.run.operations.verify import verify_run
from d3gen.run.reading import Run
from d3gen.run.storage import lock
from d3gen.run.storage.lock import lock_run_directory
from d3gen.run.storage.manifest import Identity
from d3gen.run.storage.resume import resolve_manifest


def resume_run(stored, requested, directory):
    write_part(directory, "0009-0-000.jsonl", [create_attempt(0)] * (not any(directory.glob("parts/*"))))
    stored.write(directory)
    return resolve_manifest(directory, requested)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_unrelated_directory_is_left_unchanged(tmp_path):
    (tmp_path / "trajectories.jsonl").write_text("mine")
    before = read_files(tmp_path)
    for out in (tmp_path, tmp_path / "trajectories.jsonl"):
        assert (
            str(out) in d3gen("generate", "--model", "demo", "--data", "demo", "--out", out, status=2).stderr
        )
    assert read_files(tmp_path) == before


def test_locked_directory_is_rejected(tmp_path):
    with lock_run_directory(write_run(tmp_path, [create_attempt(0)])):
        assert "another job is running" in d3gen("merge", tmp_path, status=2).stderr
    assert not (tmp_path / "summary.json").exists()


def test_stale_lock_from_another_node_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.5)
    lock_path = tmp_path / "run.lock"
    with lock_run_directory(tmp_path):
        marker = lock_path.read_text()
    remote = re.sub("(?m)^host=.*", "host=remote", marker)
    assert remote != marker
    lock_path.write_text(remote)
    os.utime(lock_path, (0, 0))  # its clock means nothing here
    (temporary_file := tmp_path / ".run.json.0123.draft").touch()
    started = time.monotonic()
    with lock_run_directory(tmp_path):
        assert time.monotonic() - started >= 1.5
        assert not temporary_file.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed is 0 in the run and 1 now"),
        ({"threshold": 0.9}, "threshold is 0.95 in the run and 0.9 now"),
        ({"block_length": 4}, "block_length is 8 in the run and 4 now"),
        ({"instruction": "Go."}, "instruction is Please .* in the run and Go. now"),
        ({"editing_threshold": 0.0}, "editing_threshold is not set in the run and 0.0 now"),
        ({"eos_ids": [2, 3]}, "eos_ids is 2 in the run and 2,3 now"),
        ({"dtype": "bfloat16"}, "dtype is .* and bfloat16 now"),
        ({"gen_length": 32}, "gen_length is 64 in the run and 32 now"),
        ({"samples": 1}, "samples is 2 in the run and 1 now"),
        ({"temperatures": "0,0.2"}, "temperatures is 0.0,0.1 in the run and 0.0,0.2 now"),
        ({"temperatures": "0"}, "temperatures is 0.0,0.1 in the run and 0.0 now"),
        ({"rows": 5, "limit": 5}, "limit is not set in the run and 5 now"),
        ({"shard": "1/2"}, "shard is 0/2 in the run and 1/2 now"),
    ],
)
def test_changed_setting_is_rejected_with_both_values(tmp_path, change, message):
    settings = {"rows": 9, "samples": 2, "shard": "0/2"}
    with pytest.raises(InputError, match=message):
        resume_run(create_manifest(**settings), create_manifest(**settings | change), tmp_path)


def test_settings_are_fixed_by_first_stored_attempt(tmp_path):
    write_run(tmp_path, [], rows=1)
    assert resolve_manifest(tmp_path, create_manifest(1, seed=1)).settings["seed"] == 1
    write_run(tmp_path, [create_attempt(0)])
    with pytest.raises(InputError, match="seed"):
        resolve_manifest(tmp_path, create_manifest(1, seed=1))


def test_gen_length_below_steps_cannot_be_raised(tmp_path):
    with pytest.raises(InputError, match="gen_length is 4 in the run and 64 now"):
        resume_run(create_manifest(1, gen_length=4), create_manifest(1), tmp_path)


def write_shards(tmp_path, count=2):
    directories = []
    for index in range(count):
        directory = write_run(tmp_path / f"shard{index}", [], rows=6, shard=f"{index}/{count}")
        write_part(directory, f"0001-{index}a-000.jsonl", map(create_attempt, range(index, 6, count)))
        directories.append(directory)
    return directories


def test_shard_merge_is_idempotent_and_changes_only_output_directory(tmp_path):
    first, second = write_shards(tmp_path)
    assert merge_runs([second], second).problems == 3
    source_files = read_files(second)
    summary = merge_runs([first, second], first)
    assert (summary.problems, summary.kept, summary.complete) == (6, 6, True)
    assert [row["idx"] for row in read_jsonl(first / "trajectories.jsonl")] == list(range(6))
    merged_files = read_files(first)
    merge_runs([first, second, first], first)
    assert (read_files(first), read_files(second)) == (merged_files, source_files)


def test_missing_or_unfinished_shard_leaves_merge_incomplete(tmp_path):
    directories, out = write_shards(tmp_path, 3), tmp_path / "all"
    (part,) = directories[2].glob("parts/*")
    content = part.read_bytes()
    part.write_bytes(content[:-30])
    assert "Incomplete" in d3gen("merge", *directories[:2], "--out", out).stdout
    assert (
        merge_runs(directories, out).kept,
        json.loads((out / "summary.json").read_text())["complete"],
    ) == (5, False)
    part.write_bytes(content)
    assert merge_runs([out, directories[2]], out).complete


@pytest.mark.parametrize("field", ["seed", "gen_length", "samples", "model"])
def test_runs_of_different_jobs_are_not_merged(tmp_path, field):
    first, second = write_shards(tmp_path)
    if field == "model":
        other = msgspec.structs.replace(create_manifest(6), identity=Identity("other", "tokenizer", "data"))
    else:
        other = create_manifest(6, **{field: 100})
    other.write(second)
    before = read_files(tmp_path)
    for target in (first, tmp_path / "new"):
        with pytest.raises(InputError, match=f"{field} is "):
            merge_runs([first, second], target)
    assert read_files(tmp_path) == before


def test_verify_appends_new_verdicts_and_makes_retries_pending(tmp_path):
    records = [
        create_attempt(0),
        create_attempt(1, "wrong"),
        create_attempt(1, attempt=1),
        create_attempt(2, generated_text="\\boxed{\x1b[2J7}"),
        create_attempt(3, "truncated"),
        create_attempt(4, "unverified", gt_answer=None),
    ]
    before = read_files(write_run(tmp_path, records) / "parts")
    output = d3gen("verify", tmp_path).stdout
    assert "wrong -> correct: 1" in output
    assert "correct -> wrong: 1" in output
    assert "\x1b" not in output
    assert before.items() < read_files(tmp_path / "parts").items()
    assert [(row["idx"], row["attempt"]) for row in read_jsonl(tmp_path / "trajectories.jsonl")] == [
        (0, 0),
        (1, 0),
    ]
    assert [row["idx"] for row in read_jsonl(tmp_path / "unverified.jsonl")] == [4]
    assert Run(tmp_path).outcomes.get_pending().tolist() == [[2, 0], [3, 0]]
    second_result = json.loads(d3gen("verify", tmp_path, "--json").stdout)
    assert (second_result["checked"], second_result["changed"], second_result["summary"]["complete"]) == (
        6,
        0,
        False,
    )


def test_timeout_overrides_no_stored_verdict(tmp_path):
    verifier = SimpleNamespace(identity=None, num_threads=1, verify=lambda *_: Verdict("timeout", None))
    result = verify_run(write_run(tmp_path, [create_attempt(0)]), verifier)
    assert (result.changed, result.summary.kept) == (0, 1)


def test_one_shard_merged_into_another_directory_is_incomplete(tmp_path):
    first, _ = write_shards(tmp_path)
    summary = merge_runs([first], tmp_path / "all")
    assert (summary.problems, summary.pending, summary.complete, summary.shard) == (6, 3, False, None)
    assert "Shard 0/2 only" in d3gen("merge", first).stdout


@pytest.mark.parametrize("removed", ["parts", "parts/0002-a-000.jsonl"])
@pytest.mark.parametrize("reason", ["correct", "unverified"])
def test_merge_and_verify_keep_results_when_parts_are_missing(tmp_path, removed, reason):
    write_run(tmp_path, [create_attempt(0, reason)], rows=2)
    write_part(tmp_path, "0002-a-000.jsonl", [create_attempt(1, reason)])
    merge_runs([tmp_path], tmp_path)
    (shutil.rmtree if removed == "parts" else os.unlink)(tmp_path / removed)
    before = read_files(tmp_path)
    for operation in (lambda: merge_runs([tmp_path], tmp_path), lambda: verify_run(tmp_path, MathVerifier())):
        with pytest.raises(InputError, match=r"parts.*left unchanged"):
            operation()
    assert read_files(tmp_path) == before


def create_release_manifest(**settings):
    """As 0.1.0 wrote it."""
    stored = create_manifest(1, **settings)
    del stored.settings["sample_temperature"]
    return stored


def test_multi_sample_run_of_0_1_0_keeps_its_rows_and_its_temperatures(tmp_path):
    write_run(tmp_path, [create_attempt(0), create_attempt(0, sample=1)], samples=2)
    assert len(Run(tmp_path).kept_entries) == 1
    stored = create_release_manifest(samples=2)
    stored.write(tmp_path)
    assert len(Run(tmp_path).kept_entries) == 2
    assert (
        resume_run(stored, create_manifest(2, samples=2), tmp_path).attempt_config.get_temperature(
            sample=1, attempt=0
        )
        == 0
    )
    for change in ({"samples": 3}, {"samples": 2, "sample_temperature": 0.9}):
        with pytest.raises(InputError, match="sample_temperature is not set in the run"):
            resume_run(stored, create_manifest(1, **change), tmp_path)
    grown = resume_run(create_release_manifest(), create_manifest(1, samples=2), tmp_path)
    assert [grown.attempt_config.get_temperature(sample, attempt=1) for sample in (0, 1)] == [0.1, 0.7]


def test_run_of_0_1_0_with_gen_length_above_int32_opens(tmp_path):
    write_run(tmp_path, [create_attempt(0, gen_length=3_000_000_000)])
    stored = create_release_manifest()
    stored.settings["gen_length"] = 3_000_000_000
    stored.write(tmp_path)
    assert len(list(Run(tmp_path).kept())) == 1
