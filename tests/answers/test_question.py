"""Answer extraction, and what the question changes about a verdict."""

import pytest

from d3gen.answers import check_answer
from d3gen.answers.extraction import detect_answer_format, extract_answer, join_alternatives

ANSWER_LINE_PROMPT = 'What is 3 + 4? Put your answer on its own line after "Answer:".'
HASHES_PROMPT = 'What is 3 + 4? Output the final answer after "####".'
TAG_PROMPT = "What is 3 + 4? Give the result in <answer> </answer> tags."
OPTIONS = "Which of these is prime?\nA. 51\nB. 57\nC. 59\nD. 63\nPut the answer within \\boxed{}."
INLINE_OPTIONS = r"Which is prime? $\textbf{(A)}\ 51 \qquad \textbf{(B)}\ 59 \qquad \textbf{(C)}\ 63$"


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (ANSWER_LINE_PROMPT, "answer_line"),
        ("The last line should be of the form Answer: $Answer (without quotes).", "answer_line"),
        ("End with\nFinal answer: <number>", "answer_line"),
        (HASHES_PROMPT, "hashes"),
        ("Finish like this:\n#### <answer>", "hashes"),
        (TAG_PROMPT, "answer_tag"),
        ("End with 'The answer is X'.", "answer_sentence"),
        (r"Reply as <answer>\boxed{...}</answer>", "boxed"),
        (r"Put your final answer within \boxed{}.", "boxed"),
        ("Question: What is 3 + 4?\nAnswer:", None),
        ("#### Problem\nWhat is 3 + 4?", None),
        (r"If 3 + \boxed{} = 7, what fills the box?", None),
        ("Express your answer as a fraction.", None),
    ],
)
def test_detect_answer_format(prompt, expected):
    assert detect_answer_format(prompt) == expected


@pytest.mark.parametrize(
    ("question", "response", "reason"),
    [
        (ANSWER_LINE_PROMPT, "3 + 4 = 7\nAnswer: 7", "correct"),
        (ANSWER_LINE_PROMPT, "**Final Answer:** $7$.", "correct"),
        (ANSWER_LINE_PROMPT, "**Answer: 7**", "correct"),
        (ANSWER_LINE_PROMPT, "Answer:\n\\[\n7\n\\]", "correct"),
        (ANSWER_LINE_PROMPT, r"Answer: $\boxed{7}$", "correct"),
        (ANSWER_LINE_PROMPT, r"So it is \boxed{7}.", "correct"),
        (ANSWER_LINE_PROMPT, "\\boxed{7}\nAnswer: 8", "wrong"),
        (ANSWER_LINE_PROMPT, "Answer: 7\nWait.\nAnswer: 8", "wrong"),
        (ANSWER_LINE_PROMPT, "Answer: 7 or 8", "wrong"),
        (ANSWER_LINE_PROMPT, "Answer: $Answer", "no_answer"),
        (ANSWER_LINE_PROMPT, "It is 7.\nAnswer:", "no_answer"),
        (HASHES_PROMPT, "#### Step 1\n3 + 4 = 7\n#### 7", "correct"),
        (HASHES_PROMPT, "#### -7", "wrong"),
        (TAG_PROMPT, "<think>8?</think><answer>\n7\n</answer>", "correct"),
        (TAG_PROMPT, "<answer>7", "no_answer"),
        (None, "Answer: 7", "no_answer"),
    ],
)
def test_answer_is_read_in_requested_format(question, response, reason):
    assert check_answer(response, "7", question=question).reason == reason


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (r"$\boxed{3}$ or $\boxed{4}$", "3 or 4"),
        ("The roots:\n\\[\\boxed{3}\\]\n\nand\n\n\\[\\boxed{4}\\]", "3, 4"),
        ("- $x = \\boxed{3}$\n- $x = \\boxed{4}$", "3, 4"),
        ("1. \\boxed{3}\n2. \\boxed{4}", "3, 4"),
        (r"$y = \boxed{3}$ and $x = \boxed{4}$", "y = 3, x = 4"),
        (r"\boxed{\frac12} = \boxed{0.5}", r"\frac12 = 0.5"),
        (r"$x = \boxed{4}$, so the answer is \boxed{4}", "4"),
        (r"First \boxed{3}. That misses a case: \boxed{4}", "4"),
        (r"$\frac{1}{\boxed{4}}$", r"\frac{1}{{4}}"),
        (r"so $\boxed{4}\pi$.", r"{4}\pi"),
        (r"$x = \boxed{4}^2$", "{4}^2"),
        (r"$\sqrt{\boxed{4}}$", r"\sqrt{{4}}"),
        (r"$\boxed{4}$ million", r"4 \text{ million}"),
        (r"$(\boxed{3}, \boxed{4})$", "(3, 4)"),
        (r"$(\boxed{3}, 4)$", "({3}, 4)"),
        (r"One is \boxed{3}. The other is \boxed{4}.", "3, 4"),
        (r"$0.\boxed{4}$", "0.{4}"),
        (r"$\boxed{4} x$", "{4} x"),
        (r"\boxed{4} \boxed{4}", "4"),
        (r"It is not \boxed{4}", "not {4}"),
        (r"It is $\boxed{4}^\circ$", "4"),
        (r"- **\boxed{4}**", "4"),
        (r"\text{Total: }\boxed{4} \text{ cm}", "4"),
        (r"It is $\boxed 4$.", "4"),
    ],
)
def test_extract_boxed_answer(response, expected):
    assert extract_answer(response) == expected


@pytest.mark.parametrize(
    ("question", "answer", "ground_truth", "is_correct"),
    [
        ("List the roots in increasing order.", "9, 4", "4, 9", False),
        ("List the roots in increasing order.", "4, 9.0", "4, 9", True),
        ("Find the mean and the median.", "9, 4", "4, 9", False),
        ("What are the ages of Al and Bo, respectively?", "9, 4", "4, 9", False),
        ("Order the fractions from least to greatest.", "1/2, 1/3", "1/3, 1/2", False),
        ("Find all roots, separated by commas.", "9, 4", "4, 9", True),
        ("Find the two numbers and enter them in any order.", "9, 4", "4, 9", True),
        ("Which values must x have in order to satisfy it?", "9, 4", "4, 9", True),
        ("Find all ordered pairs.", "(3,4), (1,2)", "(1,2), (3,4)", True),
        ("How much salmon is left?", r"5 \text{ salmon}", "5", True),
        ("How many apples are left?", r"1 \text{ apple}", "1", True),
        ("How many apples are left?", r"5 \text{ oranges}", "5", False),
        ("How many quarters has she?", r"3 \text{ quarters}", "3", True),
        ("Which total is impossible?", r"8 \text{ is impossible}", "8", False),
        ("What is the dose in milligrams?", "2", "2 mg", True),
        ("A mass $m$ weighs $mg$. Find the tension.", "2", "2 mg", False),
        ("Find the period in terms of $h$.", "2 h", "2", False),
        ("Simplify $5 axy + 10 axy$.", "15", "15 axy", False),
        (r"Convert $45^\circ$ to radians.", r"45^\circ", r"\frac{\pi}{4}", False),
        ("Find x to the nearest hundredth.", r"x \approx 3.47", "3.47", True),
        (OPTIONS, "59", "C", True),
        (OPTIONS, "C", "59", True),
        (OPTIONS, "57", "C", False),
        (OPTIONS, "(C) 59", "C", True),
        (OPTIONS, "(C) 57", "C", False),
        (OPTIONS, "(C) 58", "C", False),
        (OPTIONS, "(B) 59", "59", False),
        (OPTIONS.replace("\nPut", " Put"), "63", "D", True),
        (INLINE_OPTIONS, "B", "59", True),
        (INLINE_OPTIONS, "63", "C", True),
        (INLINE_OPTIONS, "A", "59", False),
    ],
)
def test_question_determines_order_units_and_options(question, answer, ground_truth, is_correct):
    assert check_answer(rf"\boxed{{{answer}}}", ground_truth, question=question).correct == is_correct


def test_any_alternative_is_accepted():
    ground_truth = join_alternatives([r"\frac{1}{2}", "50%"])
    verdicts = [check_answer(rf"\boxed{{{answer}}}", ground_truth).reason for answer in ("0.5", r"50\%", "2")]
    assert verdicts == ["correct", "correct", "wrong"]
