import json
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from run_directories import create_attempt, create_manifest, write_part, write_run
from support import d3gen, read_jsonl

from d3gen.errors import InputError
from d3gen.run.metrics.summary import summarize_run
from d3gen.run.operations.merge import write_results
from d3gen.run.reading import Run

FORMAT_1 = Path(__file__).parent / "format_1"


def get_keys(attempts):
    return [(record.idx, record.sample, record.attempt) for record in attempts]


def test_lowest_correct_attempt_is_kept_in_input_order(tmp_path):
    records = [
        create_attempt(2, attempt=1),
        create_attempt(2, "wrong"),
        create_attempt(0, attempt=1),
        create_attempt(0),
        create_attempt(1, "wrong"),
    ]
    run = Run(write_run(tmp_path, records))
    assert get_keys(run.kept()) == [(0, 0, 0), (2, 0, 1)]
    assert get_keys(run.attempts()) == [(0, 0, 0), (1, 0, 0), (2, 0, 0), (2, 0, 1)]
    assert get_keys(run.find_attempts("2")) == [(2, 0, 0), (2, 0, 1)]
    assert run.outcomes.get_pending().tolist() == [[1, 0]]


def test_latest_launch_is_chosen_in_numeric_order(tmp_path):
    write_run(tmp_path, [create_attempt(0, steps=1)])
    write_part(tmp_path, "10000-a-000.jsonl", [create_attempt(0, steps=3)])
    write_part(tmp_path, "9999-b-000.jsonl", [create_attempt(0, steps=2)])
    assert [record.steps for record in Run(tmp_path).attempts()] == [3]


def test_partial_last_line_is_pending_then_stored_once(tmp_path):
    records = [create_attempt(0), create_attempt(1, question="数 \u2028 é")]
    write_run(tmp_path, records)
    (part,) = tmp_path.glob("parts/*")
    content = part.read_bytes()
    for end in range(content.index(b"\n") + 1, len(content)):
        part.write_bytes(content[:end])
        run = Run(tmp_path)
        assert not run.corrupt_records
        assert run.outcomes.get_pending().tolist() == ([] if end == len(content) - 1 else [[1, 0]])
    for end in (len(content) - 1, len(content) - 40):
        part.write_bytes(content[:end])
        write_part(
            tmp_path, f"{end}-a-000.jsonl", [records[idx] for idx, _ in Run(tmp_path).outcomes.get_pending()]
        )
        write_results(Run(tmp_path))
        assert (tmp_path / "trajectories.jsonl").read_bytes() == content


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda line: b"\0" * len(line),
        lambda line: line[:50],
        lambda line: line.replace(b"What", b"\xff\xfe"),
        lambda line: line.replace(b"[10,11,12,2]", b"[10,1112,2]"),
        lambda line: line.replace(b'"idx":1', b'"idx":' + b"9" * 30),
        lambda line: line.replace(b'"attempt":0', b'"attempt":7'),
        lambda line: line.replace(b'"steps":2', b'"steps":99999999999'),
        lambda line: line.replace(b"true", b"false"),
    ],
)
def test_corrupt_record_is_reported_and_pending(tmp_path, corrupt):
    write_run(tmp_path, map(create_attempt, range(3)))
    (part,) = tmp_path.glob("parts/*")
    first, second, rest = part.read_bytes().split(b"\n", 2)
    part.write_bytes(b"\n".join([first, corrupt(second), rest]))
    run = Run(tmp_path)
    assert [(record.part, record.line) for record in run.corrupt_records] == [(part.name, 2)]
    assert get_keys(run.kept()) == [(0, 0, 0), (2, 0, 0)]
    assert run.outcomes.get_pending().tolist() == [[1, 0]]


def test_only_retry_on_reasons_are_retried(tmp_path):
    records = [
        create_attempt(0, "wrong"),
        create_attempt(1, "truncated"),
        create_attempt(2, "wrong"),
        create_attempt(2, attempt=1),
    ]
    run = Run(write_run(tmp_path, [*records, create_attempt(3, "unverified")], retry_on="truncated"))
    assert run.outcomes.get_pending().tolist() == [[1, 0]]
    assert get_keys(run.kept()) == [(2, 0, 1)]


@pytest.mark.parametrize(
    ("again", "retry_on", "kept"),
    [
        ("correct", "truncated", [(0, 0, 0)]),
        ("wrong", "truncated,wrong", [(0, 0, 1)]),
        ("wrong", "truncated", []),
    ],
)
def test_retry_below_raised_gen_length_counts_only_if_still_needed(tmp_path, again, retry_on, kept):
    write_run(
        tmp_path,
        [create_attempt(0, "truncated"), create_attempt(0, attempt=1)],
        gen_length=128,
        retry_on=retry_on,
    )
    assert Run(tmp_path).outcomes.get_pending().tolist() == [[0, 0]]
    write_part(tmp_path, "0002-a-000.jsonl", [create_attempt(0, again, gen_length=128)])
    run = Run(tmp_path)
    assert get_keys(run.kept()) == kept
    assert {record.gen_length for record in run.attempts()} == {128}
    assert summarize_run(run).complete


def test_summary_counts_each_pass_and_reason(tmp_path):
    records = [
        create_attempt(0, steps=10),
        create_attempt(1, "wrong", steps=20),
        create_attempt(2, "truncated", steps=40),
    ]
    summary = summarize_run(
        Run(write_run(tmp_path, [*records, create_attempt(1, attempt=1, steps=30)], rows=4))
    )
    assert (summary.problems, summary.tried, summary.done, summary.kept) == (4, 3, 2, 2)
    assert not summary.complete
    assert [(p.attempts, p.correct, p.pending, p.share) for p in summary.passes] == [
        (3, 1, 1, 0.7),
        (1, 1, 1, 0.3),
    ]
    assert {reason: cost.steps for reason, cost in summary.reasons.items()} == {
        "correct": 40, "wrong": 20, "truncated": 40
    }  # fmt: skip
    assert summary.tokens_per_forward == 16 / 100
    assert summary.energy_j is summary.passes[0].energy_j is summary.joules_per_kept is None


def test_other_directories_and_later_formats_are_rejected(tmp_path):
    with pytest.raises(InputError, match="not a run directory"):
        Run(tmp_path)
    (tmp_path / "run.json").write_text('{"name": "some other tool"}')
    with pytest.raises(InputError, match="not written by d3gen"):
        Run(tmp_path)
    msgspec.structs.replace(create_manifest(1), format_version=2).write(tmp_path)
    with pytest.raises(InputError, match="format version 2"):
        Run(tmp_path)


def test_datasets_loads_merge_with_every_value_intact(tmp_path):
    import datasets

    answers = ["007", "1.50", "NA", str(2**53 + 1), "2024-01-01", "null"]
    records = [
        create_attempt(idx, gt_answer=answer, llm_answer=answer, question="a\u2028b\x85\r\n")
        for idx, answer in enumerate(answers)
    ]
    records.append(
        create_attempt(6, edits=[[1, 2, 12, 9]], confidence=[1.0, 1e-08, 0.12345678, 0.0], tail_ids=[])
    )
    write_results(Run(write_run(tmp_path / "run", records)))
    path = tmp_path / "run" / "trajectories.jsonl"
    loaded = datasets.load_dataset("json", data_files=str(path), cache_dir=tmp_path / "cache", split="train")
    assert loaded.to_list() == read_jsonl(path) == msgspec.to_builtins(records)


def select_keys(value, template):
    """`value` without the keys that were added after `template` was written."""
    if isinstance(template, list):
        return [select_keys(*pair) for pair in zip(value, template, strict=True)]
    return (
        {key: select_keys(value[key], template[key]) for key in template}
        if isinstance(template, dict)
        else value
    )


def test_format_1_run_opens_and_merges_unchanged(tmp_path):
    """Never regenerate this fixture: it stands for the runs that users already have."""
    directory = shutil.copytree(FORMAT_1, tmp_path / "run")
    stored = json.loads((FORMAT_1 / "summary.json").read_text())
    (directory / "trajectories.jsonl").unlink()
    summary = json.loads(d3gen("merge", directory, "--json").stdout)
    assert select_keys(summary, stored) == stored
    assert read_jsonl(directory / "trajectories.jsonl") == read_jsonl(FORMAT_1 / "trajectories.jsonl") != []


@pytest.mark.parametrize("command", ["status", "merge", "verify"])
def test_commands_without_model_do_not_import_torch(tmp_path, command):
    write_run(tmp_path, [create_attempt(0)])
    arguments = [sys.executable, "-X", "importtime", "-m", "d3gen", command, tmp_path]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "d3gen.run.reading" in imported
    assert not imported & {"torch", "transformers", "datasets"}
