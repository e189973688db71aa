"""Finding the question, the ground truth and the id in a row."""

import json

import pandas
import pytest
from support import get_shared_path, read_jsonl

from d3gen.demo.problems import generate_problems
from d3gen.errors import InputError
from d3gen.problems.loader import load_problems
from d3gen.problems.source import Source


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(*rows, **options):
        (tmp_path / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return load_problems(Source(data=str(tmp_path / "p.jsonl"), **options))

    return read_rows


@pytest.mark.parametrize(
    ("name", "count", "question", "ground_truths", "first_id"),
    [
        ("gsm8k_test.jsonl", 1319, "Janet", ["18", "3"], "0"),
        (
            "math500_test.jsonl",
            500,
            "Convert",
            [r"\left( 3, \frac{\pi}{2} \right)"],
            "test/precalculus/807.json",
        ),
        ("math_problem_solution.jsonl", 30, "How many", ["2", "48"], "0"),
        ("aime25.jsonl", 30, "Find", ["70", "588"], "0"),
        ("amc_float_answers.jsonl", 30, "$\\frac", ["142.0", "144.0"], "0"),
        ("verl_chat_prompts.jsonl", 30, "Find", [r"\frac{3}{7}", "124"], "0"),
        ("verl_chat_prompts.parquet", 30, "Find", [r"\frac{3}{7}", "124"], "0"),
        ("question_gt_answer_mock.jsonl", 30, "Janet", ["18", "6"], "0"),
    ],
)
def test_public_layouts_need_no_flags(name, count, question, ground_truths, first_id):
    problems = load_problems(Source(data=str(get_shared_path(f"data/{name}")))).problems
    assert len(problems) == count
    assert problems[0].question.startswith(question)
    assert problems[0].id == first_id
    assert [problem.ground_truth for problem in problems[: len(ground_truths)]] == ground_truths
    assert not any("<|" in problem.question or "####" in problem.ground_truth for problem in problems)


def test_math500_solutions_give_its_answers():
    path = get_shared_path("data/math500_test.jsonl")
    problems = load_problems(Source(data=str(path), answer_column="solution")).problems
    assert [problem.ground_truth for problem in problems] == [
        row["answer"].strip() for row in read_jsonl(path)
    ]


@pytest.mark.parametrize(
    ("fields", "ground_truth"),
    [
        ({"answer": "3 + 4 = <<3+4=7>>7\n#### 1,007\n"}, "1,007"),
        ({"answer": "So it is 7. #### 7"}, "7"),
        ({"answer": r"\boxed{\frac{1}{2}}"}, r"\frac{1}{2}"),
        ({"solution": "#### Step 1\nNot $\\boxed{1}$ but $\\boxed{2}$."}, "2"),
        ({"solution": "#### Final answer: \\boxed{2}"}, "2"),
        ({"solution": r"So it is $\fbox{2}$."}, "2"),
        ({"solution": r"So it is $\boxed 2$."}, "2"),
        ({"solution": r"2\pi + 1"}, r"2\pi + 1"),
        ({"answer": "5", "solution": r"\boxed{6}"}, "5"),
        ({"answer": None, "solution": r"\boxed{6}"}, "6"),
        ({"answer": "Work.\n#### 5", "gt_answer": 5}, "5"),
        ({"reward_model": {"ground_truth": ["5"]}}, "5"),
        ({"solution": "So it is five."}, None),
        ({"answer": "3 + 4 = 7. The answer is 3.5. I hope it is correct."}, "3.5"),
        ({"answer": "Add them.\nThe answer is: $\\frac{1}{2}$"}, r"$\frac{1}{2}$"),
        ({"solution": "Add them.\n**Final answer:** 12"}, "12"),
        ({"answer": "<think>3 + 4</think><answer>7</answer>"}, "7"),
        ({"answer": "Kim starts with three pens. Then she buys four more and has 7."}, None),
        ({"solution": r"The roots are $\boxed{-3}$ and $\boxed{8}$."}, "-3, 8"),
        ({"solution": r"It is $\boxed{4/2}$. So $\boxed{2}$."}, "2"),
        ({"answer": "['2']"}, "2"),
        ({"answer": r"['\frac{1}{2}']"}, r"\frac{1}{2}"),
        ({"answer": "['1/2' '0.5']"}, '["1/2","0.5"]'),
        ({"answers": ["4", "four"]}, '["4","four"]'),
        ({"answer": "[1, 2]"}, "[1, 2]"),
        ({"answer": "[]"}, None),
        ({"answer": "Proof"}, None),
        ({"answer": "notfound"}, None),
        ({"answer": r"\left\{ 1 \right."}, r"\left\{ 1 \right."),
        ({"answer": "Work.\n####"}, None),
    ],
)
def test_ground_truth_extraction(read_rows, fields, ground_truth):
    assert (
        read_rows({"question": "Q"} | fields, allow_missing_gold=True).problems[0].ground_truth
        == ground_truth
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"answer": "\theta"}, r"\\theta was meant"),
        ({"solution": "So \\boxed{\frac12}"}, r"\\frac was meant"),
        ({"answer": "x \neq 2"}, r"\\neq was meant"),
        ({"question": "Find \beta.", "answer": "1"}, r"\\beta was meant"),
        ({"question": "(1\right)?", "answer": "1"}, r"\\right was meant"),
        ({"context": "2 \times 3", "answer": "1"}, r"column context .*\\times"),
        ({"answer": "2\b"}, "backslash"),
        ({"answer": "He has 3 + 4 = 7 pens, so 7 is what we get."}, "no ground truth"),
        ({"answer": "2^{3}}"}, "unopened brace"),
        ({"answer": r"\boxed{\frac{1}{2}"}, "unclosed brace"),
        ({"answer": "['-3', '8']"}, "--answer-list"),
        (
            {"solution": r"First $\boxed{-3}$. Then we divide by the length to get $\boxed{8}$."},
            "different boxes",
        ),
        ({"answer": "证明见解析"}, "placeholder"),
    ],
)
def test_corrupt_or_ambiguous_text_is_a_bad_row(read_rows, fields, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read_rows({"question": "Q"} | fields)


def test_list_of_different_values_follows_the_setting_else_the_question(read_rows):
    row = {"question": "Q", "answer": [11, 13]}
    assert read_rows(row, answer_list="all").problems[0].ground_truth == "11, 13"
    assert read_rows(row, answer_list="any").problems[0].ground_truth == '["11","13"]'
    assert (
        read_rows(row | {"question": "Name a prime from 10 to 14."}).problems[0].ground_truth == '["11","13"]'
    )


def create_turn(role, content):
    return {"role": role, "content": content}


LLAMA = "<|start_header_id|>{}<|end_header_id|>\n\n"


@pytest.mark.parametrize(
    "prompt",
    [
        [create_turn("user", "Q?")],
        [
            create_turn("system", "Be kind."),
            create_turn("user", [{"type": "text", "text": "Q?"}]),
            create_turn("assistant", "A"),
        ],
        [create_turn("user", "<|im_start|>user\nQ?<|im_end|>\n<|im_start|>assistant\n")],
        f"<|startoftext|>{LLAMA.format('user')}Q?<|eot_id|>{LLAMA.format('assistant')}",
        f"<|begin_of_text|>{LLAMA.format('system')}Be kind.<|eot_id|>{LLAMA.format('user')}Q?<|eot_id|>",
        "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nQ?<|im_end|>\n",
        "<role>SYSTEM</role>off<|role_end|><role>HUMAN</role>Q?<|role_end|><role>ASSISTANT</role>",
        "<role>HUMAN</role>Q?<role>ASSISTANT</role>",
    ],
)
def test_last_user_turn_is_the_question(read_rows, prompt):
    assert read_rows({"prompt": prompt, "answer": 1}).problems[0].question == "Q?"


@pytest.mark.parametrize(
    "question", ["<|mask|> + 1 = 2", "What does <|im_start|>user mean?", "[1, 2] + [3]?"]
)
def test_markup_inside_a_question_is_plain_text(read_rows, question):
    assert read_rows({"question": question, "answer": 1}).problems[0].question == question


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([create_turn("user", "Q"), create_turn("tool", "A")], "the role 'tool'"),
        ("<|im_start|>system\nQ<|im_end|>", "does not end with a user turn"),
        ([create_turn("user", [{"type": "image"}])], "other than text"),
        ("<s>[INST] Q [/INST]", r"chat markup \(\[INST\]\)"),
        ("Q" * 1_000_001, "the limit is 1,000,000"),
    ],
    ids=range(5),
)
def test_unsupported_conversation_raises(read_rows, prompt, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read_rows({"prompt": prompt, "answer": 1})


def test_nested_columns_survive_pandas_saving_them_as_csv(tmp_path, read_rows):
    row = {"prompt": [create_turn("user", "Bo's \\pi?")], "reward_model": {"ground_truth": "007"}}
    pandas.DataFrame([row]).to_csv(tmp_path / "p.csv")
    assert load_problems(Source(data=str(tmp_path / "p.csv"))).problems == read_rows(row).problems


def test_settings_select_columns_and_extra_columns(read_rows):
    row = {"Aufgabe": "Q", "answer": "no", "meta": {"gold": 1.5, "key": 7}, "level": 3, "tags": [0.5, 2**70]}
    flags = {"question_column": "aufgabe", "answer_column": "meta.gold", "id_column": "meta.key"}
    problem_set = read_rows(row, **flags, keep_columns=("level", "tags", "meta.key"))
    (problem,) = problem_set.problems
    assert (problem.id, problem.question, problem.ground_truth) == ("7", "Q", "1.5")
    assert problem.extra == {"level": 3, "tags": [0.5, str(2**70)], "meta.key": 7}
    assert (problem_set.columns["question"], problem_set.columns["answer"]) == ("Aufgabe", "meta.gold")


@pytest.mark.parametrize(
    "flags",
    [
        {"question_column": "typo"},
        {"answer_column": "typo", "allow_missing_gold": True},
        {"answer_column": "meta.typo", "allow_missing_gold": True},
        {"id_column": "typo", "skip_bad_rows": True},
        {"keep_columns": ("typo",)},
        {"keep_columns": ("meta.typo",)},
    ],
)
def test_mistyped_column_raises(read_rows, flags):
    with pytest.raises(InputError, match="typo"):
        read_rows({"question": "Q", "answer": 1, "meta": {"level": 1}}, **flags)


def test_repeated_ids_can_be_replaced_by_row_numbers(read_rows):
    row = {"id": 5, "question": "Q", "answer": 1}
    assert [problem.id for problem in read_rows(row, row, id_column="none").problems] == ["0", "1"]


def test_digest_depends_only_on_used_columns(read_rows):
    row = {"id": "a", "question": "Q", "answer": "1", "level": 1, "url": "x"}

    def digest(**changes):
        return read_rows(row | changes, keep_columns=("level",)).digest

    assert digest() == digest(url="y") == digest(answer=1)
    assert len({digest(), digest(id="b"), digest(question="R"), digest(answer="01"), digest(level=2)}) == 5


@pytest.mark.parametrize(
    "flags", [{"data": "demo:test", "split": "train"}, {"data": "demo", "split": "test"}]
)
def test_demo_problems(flags):
    problems = load_problems(Source(**flags)).problems
    assert [(problem.question, problem.ground_truth) for problem in problems] == generate_problems("test")
