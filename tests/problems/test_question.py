"""The whole question reaches the model: context, options, earlier turns and templates."""

import json

import pytest
from pydantic import ValidationError

from d3gen.errors import InputError
from d3gen.problems.loader import load_problems
from d3gen.problems.source import DEFAULT_INSTRUCTION, Source
from d3gen.problems.tokenizer import build_messages


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(*rows, **settings):
        path = tmp_path / "p.jsonl"
        path.write_text("".join(json.dumps({"question": "Q?", "answer": "B"} | row) + "\n" for row in rows))
        return load_problems(Source(data=str(path), **settings))

    return read_rows


def list_turns(problem):
    return [(message.role, message.content) for message in build_messages(problem, DEFAULT_INSTRUCTION)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Passage": "P.", "table_title": "T", "table": [["a", 1], ["b", 2]]}, "P.\nT\na | 1\nb | 2\nQ?"),
        ({"table": {"day": ["Mon", "Tue"], "kites": [1, 2]}}, "day: Mon | Tue\nkites: 1 | 2\nQ?"),
        ({"context": None, "choices": None, "image": None, "images": [], "Picture": "None"}, "Q?"),
        ({"diagram": "[asy] dot((0,0)); [/asy]"}, "[asy] dot((0,0)); [/asy]\nQ?"),
        ({"question": "P. Q?", "body": "P."}, "P. Q?"),
        ({"instruction": "Add.", "input": "1, 2"}, "Add.\nQ?\n1, 2"),
        ({"question": "Q? (A) x (B) y", "options": ["x", "y"]}, "Q? (A) x (B) y"),
        ({"question": "Add a and b.", "a": 1, "b": 2}, "Add a and b."),
    ],
)
def test_context_columns_join_the_question(read_rows, row, expected):
    assert read_rows(row).problems[0].question == expected


@pytest.mark.parametrize(
    "row",
    [
        {"options": ["(1, 2)", "7"]},
        {"options": ["A)(1, 2)", "B)7"]},
        {"options": ["(A) (1, 2)", "(B) 7"], "answer": None, "label": "B"},
        {"options": "a ) (1, 2) , b ) 7", "answer": None, "correct": "b"},
        {"options": "(1, 2); 7", "answer": "(B)"},
        {"choices": "['(1, 2)' '7']", "answer": "B) 7"},
        {"choices": {"B": "7", "A": "(1, 2)"}, "answer": r"\textbf{(B)}"},
        {"choices": {"text": ["(1, 2)", "7"], "label": ["A", "B"]}, "answer": None, "answerKey": "B"},
        {"A": "(1, 2)", "B": 7, "C": None},
        {"option_1": "(1, 2)", "option_2": "7"},
    ],
)
def test_options_are_lettered(read_rows, row):
    [problem] = read_rows(row).problems
    assert (problem.question, problem.ground_truth) == ("Q?\nA. (1, 2)\nB. 7", "B")


@pytest.mark.parametrize(
    ("choices", "answers", "settings", "expected"),
    [
        ([11, 12, 13], [0, 2], {}, ["A", "C"]),
        ([11, 12, 13], [3, 2], {}, ["C", "B"]),
        ([11, 12, 13], [2], {"answer_option": "index0"}, ["C"]),
        ([11, 12, 13], [13.0, "A", "AC"], {}, ['["C","13"]', "A", "A, C"]),
        ([2, 1, 9], [1, 9], {}, ['["B","1"]', '["C","9"]']),
        ([2, 1, 9], [2, 0], {}, ["C", "A"]),
        ([11, 12, 13], [["A", "C"]], {}, ["A, C"]),
        (["0.5", "2"], [r"\frac12"], {}, ['["A","0.5"]']),
        (["Proof", "Unknown"], ["Unknown"], {}, ['["B","Unknown"]']),
    ],
)
def test_all_rows_decide_how_ground_truths_name_options(read_rows, choices, answers, settings, expected):
    problems = read_rows(*({"choices": choices, "answer": answer} for answer in answers), **settings).problems
    assert [problem.ground_truth for problem in problems] == expected


@pytest.mark.parametrize(
    ("choices", "answers", "message"),
    [
        ([11, 12, 13], [1, 2], "B as index0, A as index1.*--answer-option"),
        ([11, 12, 13], [0, 3], "ambiguous"),
        ([2, 3, 4], [3], "C as index1, B as value"),
        (["B", "A"], ["A"], "A as letter, B as value"),
        ([11, 12, 13], ["E"], "not the letter, the index or the value"),
        ("x or y", ["A"], "cannot split"),
    ],
)
def test_ambiguous_option_raises(read_rows, choices, answers, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read_rows(*({"choices": choices, "answer": answer} for answer in answers))


@pytest.mark.parametrize(
    "row",
    [
        {"image_url": "a.png"},
        {"images": [{"bytes": None, "path": "a.png"}]},
        {"question": "Area? ![](https://example.org/a.png)"},
        {"has_image": True},
        {"question": "Area of https://example.org/a.png ?"},
        {"question": "<image1> Area?"},
        {"options": [r"\includegraphics{a}", "none"]},
    ],
)
def test_problem_with_a_picture_is_a_bad_row(read_rows, row):
    problem_set = read_rows(row, {}, skip_bad_rows=True)
    assert [problem.idx for problem in problem_set.problems] == [1]
    assert "picture" in problem_set.skipped[0].cause


def test_system_and_few_shot_turns_are_kept(read_rows):
    turns = [("system", "S."), ("user", "1?"), ("assistant", "1."), ("user", "Q?"), ("assistant", "Reply.")]
    expected = [*turns[:3], ("user", f"Q? {DEFAULT_INSTRUCTION}")]
    messages = [{"role": role, "content": content} for role, content in turns]
    markup = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    rows = [{"question": messages}, {"question": markup}, {"question": messages[1:], "system": "S."}]
    assert [list_turns(problem) for problem in read_rows(*rows).problems] == [expected] * 3
    assert list_turns(read_rows(rows[0], system_prompt="T.").problems[0]) == [("system", "T."), *expected[1:]]
    assert list_turns(read_rows(rows[0], system_prompt="").problems[0]) == expected[1:]


def test_llada2_template_text_is_no_system_turn(read_rows):
    markup = "<role>SYSTEM</role>detailed thinking off<|role_end|><role>HUMAN</role>Q?<|role_end|>"
    assert read_rows({"question": markup}).problems == read_rows({}).problems


@pytest.mark.parametrize(
    "request_text",
    [
        "The last line of your response should be of the form Answer: $Answer.",
        'Output the final answer after "####".',
        "Put the result in <answer> </answer> tags.",
        r"Put your answer in \boxed{}.",
    ],
)
def test_prompt_with_its_own_answer_format_gets_no_instruction(read_rows, request_text):
    in_question, in_system = read_rows({"question": f"Q? {request_text}"}, {"system": request_text}).problems
    assert list_turns(in_question) == [("user", f"Q? {request_text}")]
    assert list_turns(in_system) == [("system", request_text), ("user", "Q?")]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            r"{meta.hint}\n{Question} \frac{a}{b} \neq \boxed{answer} {1, 2}",
            "H\nQ? " r"\frac{a}{b} \neq \boxed{answer} {1, 2}",
        ),
        (r"{question}{context} \boxed{{}}", r"Q?{x} \boxed{}"),
        ("{question}\n{options}", "Q?\nA. 5\nB. 7"),
    ],
)
def test_template_replaces_the_joined_columns(read_rows, template, expected):
    row = {"meta": {"hint": "H"}, "context": "{x}", "choices": [5, 7], "image": "logo.png"}
    [problem] = read_rows(row, prompt_template=template).problems
    assert (problem.question, problem.ground_truth) == (expected, '["B","7"]')


def test_template_must_name_existing_columns(read_rows):
    with pytest.raises(InputError, match="no column 'typo' for --prompt-template"):
        read_rows({}, prompt_template="{typo}")
    with pytest.raises(ValidationError, match="at least one column"):
        read_rows({}, prompt_template="{{question}}")


def test_unused_columns_are_listed(read_rows):
    rows = [{"solution": "S", "body": "P", "level": 1, "url": "x"}, {"hint": "H"}]
    assert read_rows(*rows, keep_columns=("level",)).unused_columns == ["solution", "url", "hint"]
