"""Finds the problems that match a question of a test set, exactly or by a long word n-gram."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from d3gen.answers.extraction import detect_answer_format

NGRAM_LENGTH = 13  # words
MIN_CONTAINED_LENGTH = 5  # a shorter question than NGRAM_LENGTH matches where a problem contains all of it
# An n-gram is boilerplate above both a count and a fraction of the test questions, or of the problems.
MAX_TEST_FREQUENCY = 2, 0.01
MAX_PROBLEM_FREQUENCY = 10, 0.001

_ASCII_SEPARATORS = {code: " " for code in range(128) if not chr(code).isalnum()}
_CJK = "\u3040-\u30ff\u3400-\u9fff"  # written without spaces, so each character counts as a word
_WORD = re.compile(rf"[{_CJK}]|[^\W_{_CJK}]+")
_SENTENCE_BOUNDARY = re.compile(r"(?<=[.?!])\s+|\n")
_SPACE_NOT_BETWEEN_DIGITS = re.compile(r"(?<!\d) | (?!\d)")

type Feature = tuple[str, ...]  # the words of an n-gram, or of a whole short question


class Match(NamedTuple):
    test_index: int
    kind: Literal["exact", "n-gram"]


def normalize_question(question: str) -> str:
    """Without case and white space, except between digits: `1 1/2` is not `11/2`."""
    return _SPACE_NOT_BETWEEN_DIGITS.sub("", " ".join(question.casefold().split()))


def hash_question(question: str) -> int:
    """A fast prefilter: questions that `normalize_question` makes equal have equal hashes."""
    return hash("".join(question.casefold().split()))


def _split_words(text: str) -> list[str]:
    if text.isascii():
        return text.lower().translate(_ASCII_SEPARATORS).split()
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _iterate_ngrams(words: list[str], length: int) -> Iterator[Feature]:
    return zip(*[words[start:] for start in range(length)], strict=False)


def _remove_format_request(question: str) -> str:
    if not detect_answer_format(question):
        return question
    sentences = _SENTENCE_BOUNDARY.split(question)
    return " ".join(sentence for sentence in sentences if not detect_answer_format(sentence)) or question


class DecontaminationIndex:
    def __init__(self, test_questions: Sequence[str]) -> None:
        self._exact: dict[str, int] = {}  # by normalized question
        self._hashes: set[int] = set()
        self._short_questions: dict[Feature, list[tuple[Feature, str]]] = defaultdict(list)  # by prefix
        indices_by_feature: dict[Feature, list[int]] = defaultdict(list)
        for index, original in enumerate(test_questions):
            question = _remove_format_request(original)
            if (normalized := normalize_question(question)) not in self._exact:
                for feature in self._index_features(_split_words(question), normalized):
                    indices_by_feature[feature].append(index)
            self._exact.setdefault(normalized, index)
            self._exact.setdefault(normalize_question(original), index)
            self._hashes |= {hash_question(question), hash_question(original)}
        max_count = max(MAX_TEST_FREQUENCY[0], MAX_TEST_FREQUENCY[1] * len(test_questions))
        self._test_indices = {
            feature: indices for feature, indices in indices_by_feature.items() if len(indices) <= max_count
        }
        # A problem that has none of these prefixes has no feature, and needs no further work.
        self._prefixes = {feature[:MIN_CONTAINED_LENGTH] for feature in self._test_indices}
        self._feature_counts = Counter(index for indices in self._test_indices.values() for index in indices)

    def find_matches(self, questions: Sequence[str]) -> dict[int, Match]:
        """By position in `questions`."""
        matches: dict[int, Match] = {}
        positions_by_overlap: dict[frozenset[Feature], list[int]] = defaultdict(list)
        for position, question in enumerate(questions):
            if (
                hash_question(question) in self._hashes
                and (key := normalize_question(question)) in self._exact
            ):
                matches[position] = Match(self._exact[key], "exact")
            elif overlap := self._find_overlap(question):
                positions_by_overlap[overlap].append(position)
        problem_counts: Counter[Feature] = Counter()
        for overlap, positions in positions_by_overlap.items():
            problem_counts.update(
                dict.fromkeys(overlap, len({questions[position] for position in positions}))
            )
        max_count = max(MAX_PROBLEM_FREQUENCY[0], MAX_PROBLEM_FREQUENCY[1] * len(questions))
        for overlap, positions in positions_by_overlap.items():
            rare = [feature for feature in overlap if problem_counts[feature] <= max_count]
            counts = Counter(index for feature in rare or overlap for index in self._test_indices[feature])
            index = min(counts, key=lambda index: (-counts[index] / self._feature_counts[index], index))
            # Many variants of one test problem make its n-grams frequent too, but they cover most of it.
            if rare or 2 * counts[index] > self._feature_counts[index]:
                matches |= dict.fromkeys(positions, Match(index, "n-gram"))
        return matches

    def _index_features(self, words: list[str], normalized: str) -> Iterable[Feature]:
        if len(words) >= NGRAM_LENGTH:
            return set(_iterate_ngrams(words, NGRAM_LENGTH))
        # Without a number, a short question ("What is the value of x?") ends many unrelated problems.
        if len(words) < MIN_CONTAINED_LENGTH or not any(map(str.isdigit, normalized)):
            return ()
        self._short_questions[tuple(words[:MIN_CONTAINED_LENGTH])].append((tuple(words), normalized))
        return [tuple(words)]

    def _find_overlap(self, question: str) -> frozenset[Feature]:
        words = _split_words(question)
        if not (prefixes := self._prefixes.intersection(_iterate_ngrams(words, MIN_CONTAINED_LENGTH))):
            return frozenset()
        features = list(filter(self._test_indices.__contains__, _iterate_ngrams(words, NGRAM_LENGTH)))
        for prefix in prefixes & self._short_questions.keys():
            features += [
                feature
                for feature, normalized in self._short_questions[prefix]
                if f" {' '.join(feature)} " in f" {' '.join(words)} "
                and normalized in normalize_question(question)
            ]
        return frozenset(filter(self._test_indices.__contains__, features))
