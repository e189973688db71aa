"""A run directory that 0.1.0 wrote. Never regenerate the fixture: it stands for the runs that users have."""

import json
import shutil
from pathlib import Path

import pytest

from d3gen.demo.problems import generate_problems
from d3gen.errors import InputError
from d3gen.records import Message
from d3gen.run.reading import Run

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "run")


def read_identity(run_directory):
    return json.loads((run_directory / "run.json").read_text())["identity"]


def test_format_1_resumes_without_decoding_again(generate, run_directory):
    run = generate(run_directory, data="demo:test", limit=6)
    assert list(run.attempts()) == list(Run(FORMAT_1).attempts())
    assert read_identity(run_directory).items() >= read_identity(FORMAT_1).items()


def test_format_1_grows_and_keeps_its_records(generate, run_directory):
    stored = list(Run(FORMAT_1).attempts())
    attempts = list(generate(run_directory, data="demo:test", limit=9).attempts())
    assert attempts[: len(stored)] == stored
    first_attempts = [attempt for attempt in attempts if attempt.attempt == 0]
    assert [(a.question, a.gt_answer) for a in first_attempts] == generate_problems("test")[:9]
    # The chat template and the instruction end every prompt alike, in old and new records.
    assert len({tuple(attempt.prompt_ids[-6:]) for attempt in attempts}) == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"body": "Context."}, "the column body joins the prompt .*line 1"),
        ({"system": "Be brief."}, "system and few-shot turns are kept"),
        ({"picture": "a.png"}, "line 1: .*picture"),
    ],
)
@pytest.mark.parametrize("skip_bad_rows", [False, True])
def test_format_1_is_rejected_where_its_input_is_now_read_differently(
    generate, run_directory, tmp_path, fields, cause, skip_bad_rows
):
    """0.1.0 ignored these columns, so this file has the digest that the fixture stores."""
    rows = [{"question": question, "answer": answer} for question, answer in generate_problems("test")]
    data = tmp_path / "problems.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in [rows[0] | fields, *rows[1:]]))
    settings = {"data": str(data), "limit": 9, "skip_bad_rows": skip_bad_rows}
    with pytest.raises(InputError, match=f"{cause}.*finish it with d3gen 0.1.0, or .* another --out"):
        generate(run_directory, **settings)
    assert list(Run(run_directory).attempts()) == list(Run(FORMAT_1).attempts())
    run = generate(run_directory, **settings, prompt_template="{question}", system_prompt="")
    assert run.manifest.identity.data == read_identity(FORMAT_1)["data"]


def test_history_and_answer_format_reach_the_records(generate, tmp_path):
    question, answer = generate_problems("test")[0]
    data = tmp_path / "problems.jsonl"
    data.write_text(json.dumps({"question": question, "answer": answer}))
    system_prompt = r"Put the answer in \boxed{}."
    run = generate(tmp_path / "run", data=str(data), system_prompt=system_prompt, temperatures=[0])
    [attempt] = run.attempts()
    assert (attempt.history, attempt.omit_instruction) == ([Message("system", system_prompt)], True)
    with pytest.raises(InputError, match="system_prompt is Put the answer"):
        generate(tmp_path / "run", data=str(data), system_prompt="Other.", temperatures=[0])
