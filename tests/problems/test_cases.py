"""Problem files that are easy to misread. `cases/expected.json` and `layouts.jsonl` are model-labelled."""

import json
from operator import itemgetter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import read_jsonl

from d3gen import check_answer
from d3gen.errors import InputError
from d3gen.problems.loader import load_problems
from d3gen.problems.source import DEFAULT_INSTRUCTION, Source
from d3gen.problems.tokenizer import build_prompt_text

CASES = Path(__file__).parent / "cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())
# Where a case allows both outcomes, this pins the one that d3gen gives.
REJECTED = {name for name, case in EXPECTED.items() if "problems" not in case} | {"stray_quote_a.tsv"}


@pytest.mark.parametrize("name", sorted(REJECTED))
def test_case_is_rejected_with_its_cause(name):
    with pytest.raises(InputError) as error:
        load_problems(Source(data=str(CASES / name)))
    assert EXPECTED[name]["refused"] in str(error.value).replace(str(CASES / name), "")


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - REJECTED))
def test_case_gives_the_whole_prompt_and_a_usable_ground_truth(name):
    problems = load_problems(Source(data=str(CASES / name))).problems
    for problem, expected in zip(problems, EXPECTED[name]["problems"], strict=True):
        prompt = build_prompt_text(problem, DEFAULT_INSTRUCTION)
        assert [text for text in expected["question_contains"] if text not in prompt] == []
        assert check_answer(f"\\boxed{{{expected['gold']}}}", problem.ground_truth).correct
        assert not check_answer(r"\boxed{8}", problem.ground_truth).correct


@pytest.mark.parametrize("case", read_jsonl(CASES.with_name("layouts.jsonl")), ids=itemgetter("name"))
def test_layout_is_read_completely_or_refused(case, tmp_path):
    path = tmp_path / case["name"]
    path.write_text(case["text"], encoding="utf-8")
    if "refused" in case:
        with pytest.raises(InputError) as error:
            load_problems(Source(data=str(path)))
        assert case["refused"] in str(error.value).replace(str(path), "")
        return
    for problem, expected in zip(
        load_problems(Source(data=str(path))).problems, case["problems"], strict=True
    ):
        prompt = build_prompt_text(problem, DEFAULT_INSTRUCTION)
        assert [text for text in expected["question_contains"] if text not in prompt] == []
        verdicts = [
            check_answer(f"\\boxed{{{answer}}}", problem.ground_truth, question=prompt).correct
            for answer in (expected["gold"], expected.get("wrong", "-99"))
        ]
        assert verdicts == [True, False]


@pytest.mark.parametrize(
    "setup", ["A ferry holds 48 cars and 19 are aboard.", ["A ferry holds 48 cars.", "19 are aboard."]]
)
def test_unrecognized_context_column_in_parquet_requires_a_template(setup, tmp_path):
    path = tmp_path / "problems.parquet"
    pq.write_table(
        pa.Table.from_pylist([{"setup": setup, "question": "How many more fit?", "answer": 29}] * 30), path
    )
    with pytest.raises(InputError, match=r"column setup .* --prompt-template"):
        load_problems(Source(data=str(path)))
    problems = load_problems(Source(data=str(path), prompt_template="{setup} {question}")).problems
    assert ["48 cars" in problem.question for problem in problems] == [True] * 30
    assert len(load_problems(Source(data=str(path), prompt_template="{question}")).problems) == 30
