import random
import re
from itertools import islice

import pytest

from d3gen.answers import extract_answer
from d3gen.demo.problems import GAIN_VERBS, generate_problems, iterate_word_problems
from d3gen.errors import InputError


def solve_question(question):
    total = int(re.search(r"has (\d+)", question)[1])
    for verb, amount in re.findall(r"he (\w+) (\d+)\.", question):
        total += int(amount) if verb in GAIN_VERBS else -int(amount)
    price = re.search(r"worth (\d+)", question)
    return total * int(price[1]) if price else total


def test_ground_truth_follows_from_question():
    problems = generate_problems("train") + generate_problems("test")
    assert [ground_truth for _, ground_truth in problems] == [
        str(solve_question(question)) for question, _ in problems
    ]


def test_splits_are_seeded_and_disjoint():
    train, test = generate_problems("train"), generate_problems("test")
    assert (len(dict(train)), len(dict(test))) == (20_000, 2_000)
    assert dict(train).keys().isdisjoint(dict(test))
    assert test == generate_problems("test")


def test_splits_share_no_numbers():
    def collect_numbers(split):
        return {
            (problem.start, problem.changes, problem.price)
            for problem in islice(iterate_word_problems(split, "any"), 3000)
        }

    assert collect_numbers("train").isdisjoint(collect_numbers("test"))


def test_solutions_are_correct_and_varied():
    rng = random.Random(0)
    for problem in islice(iterate_word_problems("train", "any"), 200):
        solution = problem.generate_solution(rng)
        sums = re.findall(r"(\d+)([-+*])(\d+)=(\d+)", solution)
        assert len(sums) >= 2
        for left, sign, right, result in sums:
            a, b = int(left), int(right)
            assert {"+": a + b, "-": a - b, "*": a * b}[sign] == int(result)
        assert extract_answer(solution) == str(solve_question(problem.question))
    assert len({problem.generate_solution(rng) for _ in range(50)}) > 25


def test_unknown_split_is_rejected():
    with pytest.raises(InputError, match="train and test"):
        generate_problems("validation")
