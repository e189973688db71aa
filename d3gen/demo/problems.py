"""Seeded arithmetic word problems, and the worked solutions that the embedded teacher learns from."""

import random
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from d3gen.errors import InputError

SPLIT_SIZES = {"train": 20_000, "test": 2_000}

PEOPLE = (
    ("Ava", "she"), ("Ben", "he"), ("Chloe", "she"), ("Dev", "he"), ("Elena", "she"), ("Femi", "he"),
    ("Grace", "she"), ("Hiro", "he"),
)  # fmt: skip
ITEM_NAMES = ("apples", "coins", "marbles", "pencils", "shells", "stamps", "stickers", "cards")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
GAIN_VERBS = ("finds", "buys", "wins")
LOSS_VERBS = ("loses", "drops", "donates")
CONNECTIVES = (", so", ", giving", ", which makes", ", and that leaves")
MAX_TOTAL = 30
# These end in a product, which the teacher mostly gets wrong, so its runs have real failures and retries.
PRICED_FRACTION = 0.15


class WordProblem(NamedTuple):
    name: str
    pronoun: str
    item_name: str
    start: int
    changes: tuple[int, ...]  # one a day, from Monday
    verbs: tuple[str, ...]
    price: int | None

    @property
    def split(self) -> str:
        """Decided by the numbers alone, so that no test problem is trained on in other words."""
        numbers = repr((self.start, self.changes, self.price))
        return "test" if zlib.crc32(numbers.encode()) % 8 == 0 else "train"

    @property
    def answer(self) -> int:
        return (self.start + sum(self.changes)) * (self.price or 1)

    @property
    def question(self) -> str:
        sentences = [f"{self.name} has {self.start} {self.item_name}."]
        for day, verb, change in zip(DAYS, self.verbs, self.changes, strict=False):
            sentences.append(f"On {day} {self.pronoun} {verb} {abs(change)}.")
        if self.price:
            sentences.append(f"Each is worth {self.price} cents. What is their value?")
        else:
            sentences.append(f"How many has {self.pronoun} now?")
        return " ".join(sentences)

    def generate_solution(self, rng: random.Random) -> str:
        """A worked answer. Each free choice of words costs a decoder a step, as in real prose."""

        def sample_phrase(*phrases: str) -> str:
            return rng.choices(phrases, weights=(8, 5, 4, 3)[: len(phrases)])[0]

        total = self.start
        begins = sample_phrase("starts with", "begins with", "first has")
        sentences = [f"{self.name} {begins} {total} {self.item_name}."]
        for day, verb, change in zip(DAYS, self.verbs, self.changes, strict=False):
            when = sample_phrase(f"On {day}", f"Then on {day}", f"Next, on {day}")
            who = sample_phrase(self.pronoun, self.name)
            link = sample_phrase(*CONNECTIVES)
            sentences.append(f"{when} {who} {verb} {abs(change)}{link} {total}{change:+}={total + change}.")
            total += change
        if self.price:
            value = sample_phrase("They are worth", "Their value is", "Together they make")
            sentences.append(f"{value} {total}*{self.price}={self.answer} cents.")
        lead = sample_phrase("So the", "Thus the", "The", "In the end, the")
        sentences.append(f"{lead} {sample_phrase('answer', 'result', 'total')} is \\boxed{{{self.answer}}}.")
        return " ".join(sentences)


def generate_arithmetic_sample(rng: random.Random) -> str:
    """Bare sums, which teach arithmetic at a small fraction of a word problem's tokens."""
    sums: list[str] = []
    while len(sums) < 6:
        total, change = rng.randint(1, MAX_TOTAL), rng.randint(-9, 9)
        if change and 0 < total + change <= MAX_TOTAL:
            sums.append(f" {rng.choice(CONNECTIVES).split()[-1]} {total}{change:+}={total + change}.")
    return "".join(sums)


def _sample_word_problem(rng: random.Random) -> WordProblem:
    start = total = rng.randint(2, 20)
    price = rng.randint(2, 49) if rng.random() < PRICED_FRACTION else None
    days = rng.randint(1, len(DAYS) - 1) if price else rng.randint(2, len(DAYS))
    changes: list[int] = []
    while len(changes) < days:
        change = rng.randint(-9, 9)
        if change and 0 < total + change <= MAX_TOTAL:
            changes.append(change)
            total += change
    verbs = tuple(rng.choice(GAIN_VERBS if change > 0 else LOSS_VERBS) for change in changes)
    return WordProblem(*rng.choice(PEOPLE), rng.choice(ITEM_NAMES), start, tuple(changes), verbs, price)


def iterate_word_problems(split: str, seed: str) -> Iterator[WordProblem]:
    """An endless stream of one split's problems."""
    rng = random.Random(f"{split} {seed}")
    while True:
        if (problem := _sample_word_problem(rng)).split == split:
            yield problem


def generate_problems(split: str) -> list[tuple[str, str]]:
    """The distinct (question, ground truth) pairs of `demo` (split "train") or `demo:test`."""
    if split not in SPLIT_SIZES:
        raise InputError(f"the demo problems have the splits {' and '.join(SPLIT_SIZES)}, not {split!r}")
    problems: dict[str, str] = {}
    stream = iterate_word_problems(split, "problems")
    while len(problems) < SPLIT_SIZES[split]:
        problem = next(stream)
        problems[problem.question] = str(problem.answer)
    return list(problems.items())
