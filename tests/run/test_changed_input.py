"""Runs over several sources, and resumes after the input has changed."""

import json
import shutil
from pathlib import Path

import pytest
from support import d3gen, read_jsonl

from d3gen.demo.problems import generate_problems
from d3gen.errors import InputError
from d3gen.run.operations import correct
from d3gen.run.reading import Run

PAIRS = generate_problems("test")[:12]
RELEASED_RUN = Path(__file__).parent / "format_1_duplicates"


def write_pairs(path, pairs):
    path.write_text("".join(json.dumps({"question": q, "answer": answer}) + "\n" for q, answer in pairs))
    return str(path)


def count_decoded(run):
    """Records that a worker wrote, as opposed to those that were only verified again."""
    prefixes = tuple(
        f"{launch.number:04d}" for launch in run.manifest.launches if launch.command == "generate"
    )
    return sum(len(read_jsonl(part)) for part in run.parts if part.name.startswith(prefixes))


def list_results(run):
    return [(a.id, a.attempt, a.gt_answer, a.reason, a.output_ids) for a in run.attempts()]


def test_appended_rows_and_corrected_ground_truths_give_the_result_of_a_fresh_run(generate, tmp_path):
    fresh = generate(tmp_path / "fresh", data=write_pairs(tmp_path / "a.jsonl", PAIRS[:6]))
    solved = next(attempt.idx for attempt in fresh.kept() if attempt.attempt == 0 and attempt.idx < 4)
    pairs = [
        (question, "-1" if idx == solved else answer) for idx, (question, answer) in enumerate(PAIRS[:4])
    ]
    before = generate(tmp_path / "run", data=write_pairs(tmp_path / "a.jsonl", pairs))
    assert solved not in before.kept_entries["idx"]

    after = generate(tmp_path / "run", data=write_pairs(tmp_path / "a.jsonl", PAIRS[:6]))
    assert list_results(after) == list_results(fresh)
    assert read_jsonl(after.directory / "trajectories.jsonl")[0]["source"] == "a"
    assert count_decoded(after) == len(before.entries) + sum(fresh.entries["idx"] >= 4)

    reverted = generate(tmp_path / "run", data=write_pairs(tmp_path / "a.jsonl", [*pairs, *PAIRS[4:6]]))
    assert solved not in reverted.kept_entries["idx"]
    assert count_decoded(reverted) == count_decoded(after)


def test_interrupted_correction_is_completed_whatever_the_input_then_is(generate, tmp_path, monkeypatch):
    data = write_pairs(tmp_path / "a.jsonl", PAIRS[:3])
    expected = list_results(generate(tmp_path / "run", data=data, temperatures=[0]))
    write_pairs(tmp_path / "a.jsonl", [(question, "-1") for question, _ in PAIRS[:3]])
    append = correct.JsonlWriter.append

    def append_then_fail(writer, record):
        append(writer, record)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(correct.JsonlWriter, "append", append_then_fail)
        generate(tmp_path / "run", data=data, temperatures=[0])
    assert list_results(Run(tmp_path / "run")) != expected
    write_pairs(tmp_path / "a.jsonl", PAIRS[:3])
    assert list_results(generate(tmp_path / "run", data=data, temperatures=[0])) == expected


def test_repaired_row_is_decoded_and_displaces_no_other(generate, tmp_path):
    settings = {"data": str(tmp_path / "a.jsonl"), "skip_bad_rows": True, "limit": 2, "temperatures": [0]}
    write_pairs(tmp_path / "a.jsonl", [(PAIRS[0][0], "proof"), *PAIRS[1:5]])
    assert generate(tmp_path / "run", **settings).entries["idx"].tolist() == [1, 2]
    write_pairs(tmp_path / "a.jsonl", PAIRS[:5])
    run = generate(tmp_path / "run", **settings)
    assert (run.entries["idx"].tolist(), count_decoded(run)) == ([0, 1, 2], 3)


def test_shuffled_mixture_grows_without_decoding_any_problem_twice(generate, tmp_path):
    data = [write_pairs(tmp_path / "a.jsonl", PAIRS[:3]), write_pairs(tmp_path / "b.jsonl", PAIRS[2:6])]
    exclude = write_pairs(tmp_path / "test.jsonl", PAIRS[5:6])
    settings = {"data": data, "exclude": exclude, "shuffle": True, "temperatures": [0]}
    before = generate(tmp_path / "run", **settings)
    assert before.manifest.input.count_dropped() == {"matches a test set": 1, "duplicate question": 1}
    write_pairs(tmp_path / "a.jsonl", [*PAIRS[:3], PAIRS[4], PAIRS[7]])
    after = generate(tmp_path / "run", **settings)
    assert list_results(after)[:5] == list_results(before)
    assert [(a.id, a.source) for a in after.attempts()][5:] == [("a:4", "a")]
    assert (count_decoded(after), after.corrupt_records) == (6, [])


@pytest.mark.parametrize(
    ("pairs", "settings", "message"),
    [
        ([PAIRS[5], *PAIRS[1:5]], {}, "problem '0' .* now has another prompt"),
        (PAIRS[:2], {}, "problem '2' .* is no longer selected"),
        (PAIRS[:5], {"shuffle": True}, "shuffle is False in the run and True now"),
        (PAIRS[:5], {"system_prompt": "Hi."}, "system_prompt is not set in the run and Hi. now"),
    ],
)
def test_other_changes_to_decoded_problems_are_rejected(generate, tmp_path, pairs, settings, message):
    data = write_pairs(tmp_path / "a.jsonl", PAIRS[:5])
    before = generate(tmp_path / "run", data=data, temperatures=[0])
    write_pairs(tmp_path / "a.jsonl", pairs)
    with pytest.raises(InputError, match=message):
        generate(tmp_path / "run", data=data, temperatures=[0], **settings)
    assert Run(tmp_path / "run").manifest == before.manifest


def test_released_run_with_duplicate_questions_resumes_as_it_was(generate, tmp_path):
    """0.1.0 wrote this fixture, from the first three of these rows. Never regenerate it."""
    run_directory = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    stored = list(Run(RELEASED_RUN).attempts())
    pairs = [PAIRS[0], PAIRS[1], PAIRS[0], PAIRS[1]]
    for rows, limit in ((pairs, 3), (pairs, None), ([*pairs, PAIRS[0]], None)):
        data = write_pairs(tmp_path / "a.jsonl", rows)
        attempts = list(generate(run_directory, data=data, limit=limit, temperatures=[0]).attempts())
        assert attempts[:3] == stored
        assert [(a.question, a.gt_answer) for a in attempts] == rows[:limit]
        assert not any(attempt.source for attempt in attempts)


def test_data_and_exclude_repeat_on_the_command_line(tmp_path):
    paths = [
        write_pairs(tmp_path / f"{name}.jsonl", [pair, PAIRS[9]])
        for name, pair in zip("abcd", PAIRS, strict=False)
    ]
    write_pairs(tmp_path / "d.jsonl", PAIRS[1:2])
    flags = [item for pair in zip(["--data"] * 2 + ["--exclude"] * 2, paths, strict=True) for item in pair]
    output = d3gen("generate", "--model", "demo", "--dry-run", *flags).stdout
    assert "Problems         1\nExcluded         3\n" in output
    assert f"{paths[1]}, line 1 matches {paths[3]}, line 1 (exact)" in output
