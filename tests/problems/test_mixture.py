"""Several sources, duplicates, test sets, limits, weights and shuffling."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError
from support import get_shared_path, read_jsonl

from d3gen.errors import InputError
from d3gen.problems.decontamination import DecontaminationIndex
from d3gen.problems.mixture import load_mixture
from d3gen.problems.ordering import compute_shuffle_keys
from d3gen.problems.source import InputSettings

FERRY = "A ferry holds 48 cars and 19 are already aboard when it docks at noon. How many more cars fit on it?"
BOILERPLATE = "Solve the following math problem carefully, one step at a time, and check your work twice."


@pytest.fixture
def write_source(tmp_path):
    def write_source(name, rows):
        """A row is a mapping, a (question, answer) pair, or a question."""
        pairs = ((row, "1") if isinstance(row, str) else row for row in rows)
        rows = (row if isinstance(row, dict) else {"question": row[0], "answer": row[1]} for row in pairs)
        (path := tmp_path / f"{name}.jsonl").parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    return write_source


def create_questions(prefix, count):
    return [f"{prefix}{index}?" for index in range(count)]


def load_sources(seed=0, segments=(), **settings):
    return load_mixture(InputSettings(**settings), seed, segments)


def list_ids(mixture):
    return [problem.id for problem in mixture.problems]


def test_each_source_has_its_own_columns_name_and_limit(write_source):
    first = write_source("a", [{"question": "Q?", "answer": "1", "level": 3}])
    second = write_source("b", [{"frage": question, "antwort": "2"} for question in ("R?", "S?", "T?")])
    entry = {
        "data": second,
        "name": "de",
        "question-column": "frage",
        "answer_column": "antwort",
        "limit": "2",
    }
    mixture = load_sources(data=[first, entry], keep_columns="level")
    assert [(p.idx, p.id, p.source, p.question, p.extra) for p in mixture.problems] == [
        (0, "a:0", "a", "Q?", {"level": 3}),
        (1, "de:0", "de", "R?", {"level": None}),
        (2, "de:1", "de", "S?", {"level": None}),
    ]
    assert [(source.rows, source.problems) for source in mixture.sources] == [(1, 1), (3, 2)]
    with pytest.raises(InputError, match="no source has a column 'typo'"):
        load_sources(data=[first, entry], keep_columns="typo")


def test_source_names_are_distinct_and_hold_no_directory(write_source):
    splits = [{"data": "demo", "split": split} for split in ("train", "test")]
    settings = InputSettings(data=[write_source("x/train", ["Q"]), write_source("y/train", ["R"]), *splits])
    assert settings.get_source_names() == ["train", "train#2", "demo/train", "demo/test"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "at least one source"),
        ([{"data": "demo", "wieght": 2}], "no key 'wieght'"),
        ([{"data": "demo", "weight": 0}], "the key weight"),
        ([{"split": "test"}], "the key data"),
        ([3], "a source is a path"),
    ],
)
def test_invalid_source_raises(data, message):
    with pytest.raises(ValidationError, match=message):
        InputSettings(data=data)


def test_duplicates_are_dropped_and_counted_and_conflicts_reported(write_source):
    rows = [
        ("Halve 1.", "0.5"),
        ("halve\n 1 .", r"\frac12"),
        ("Halve 1 1/2.", "3/4"),
        ("Halve 11/2.", "11/4"),
    ]
    data = [write_source("a", rows), write_source("b", [("HALVE 1.", "2"), ("Halve 1.", "2"), "New?"])]
    mixture = load_sources(data=data)
    assert list_ids(mixture) == ["a:0", "a:2", "a:3", "b:2"]
    assert [source.duplicates for source in mixture.sources] == [1, 2]
    [conflict] = mixture.conflicts
    assert (conflict.id, conflict.ground_truth, conflict.duplicate_ground_truth) == ("a:0", "0.5", "2")
    assert conflict.duplicate_location.endswith("b.jsonl, line 1")
    assert len(load_sources(data=data, keep_duplicates=True).problems) == 7


def test_same_question_with_another_context_or_system_turn_is_no_duplicate(write_source):
    extras = [{}, {"body": "X."}, {"system": "X."}, {"system": "Y."}, {"system": "y."}]
    data = write_source("a", [{"question": "How many?", "answer": "1"} | extra for extra in extras])
    assert [problem.idx for problem in load_sources(data=data).problems] == [0, 1, 2, 3]


def test_row_beyond_a_source_limit_does_not_hide_its_duplicate(write_source):
    data = [{"data": write_source("a", ["Q?", "R?"]), "limit": 1}, write_source("b", ["Q?", "R?"])]
    assert list_ids(load_sources(data=data)) == ["a:0", "b:1"]


def test_weights_hold_in_every_prefix_until_a_source_runs_out(write_source):
    first = write_source("a", create_questions("a", 30) * 5)  # duplicates do not dilute its share
    data = [{"data": first, "weight": 3}, write_source("b", create_questions("b", 30))]
    for shuffle in (False, True):
        sources = [problem.source for problem in load_sources(data=data, shuffle=shuffle).problems]
        assert [sources[:length].count("a") for length in (4, 20, 40, 60)] == [3, 15, 30, 30]


def test_shuffle_is_a_seeded_uniform_sample(write_source):
    data = [write_source("a", create_questions("a", 300)), write_source("b", create_questions("b", 100))]
    ids = list_ids(load_sources(data=data, shuffle=True))
    assert (
        ids
        == list_ids(load_sources(data=data, shuffle=True))
        != list_ids(load_sources(data=data, shuffle=True, seed=1))
    )
    assert sorted(ids) == sorted(list_ids(load_sources(data=data)))
    assert 15 <= sum(problem_id.startswith("b") for problem_id in ids[:100]) <= 35
    sample = list_ids(load_sources(data=[{"data": data[0], "limit": 50}], shuffle=True))
    assert len(sample) == 50 and max(map(int, sample)) > 200
    first_rows = Counter(compute_shuffle_keys(range(4), 0, seed).argmin() for seed in range(1000))
    assert min(first_rows.values()) > 200 and len(first_rows) == 4


def test_shuffle_order_is_part_of_the_stored_format():
    assert compute_shuffle_keys(range(8), 1, 7).argsort().tolist() == [0, 5, 4, 7, 2, 6, 3, 1]


@pytest.mark.parametrize("settings", [{}, {"shuffle": True}])
def test_appended_rows_follow_all_earlier_problems(write_source, settings):
    def write_sources(first_count, second_count):
        first = write_source("a", [*create_questions("a", first_count), *["b0?"] * (first_count > 5)])
        return [{"data": first, "weight": 2}, write_source("b", create_questions("b", second_count))]

    before = load_sources(data=write_sources(5, 5), **settings)
    after = load_sources(data=write_sources(8, 6), segments=before.segments, **settings)
    assert after.problems[:10] == before.problems
    assert sorted(list_ids(after)[10:]) == ["a:5", "a:6", "a:7", "b:5"]
    assert load_sources(data=write_sources(8, 6), segments=after.segments, **settings).digest == after.digest


def test_exclude_drops_exact_and_ngram_matches_and_lists_them(write_source):
    test_rows = [
        {"question": "What is 17 times 3?", "answer": "proof"},
        {"question": FERRY + r" Let's think step by step and output the final answer within \boxed{}."},
    ]
    questions = [
        "what is 17  times 3 ?",
        "Problem 4. What is 17 times 3? Be brief.",
        "What is 17 times 31?",
        FERRY,
        "Yesterday, a FERRY holds 48 cars, and 19 are already aboard when it docks at one. What is 48 - 19?",
        r"What is 5 + 5? Let's think step by step and output the final answer within \boxed{}.",
    ]
    mixture = load_sources(
        data=write_source("a", questions), exclude=["demo:test", write_source("test", test_rows)]
    )
    assert list_ids(mixture) == ["2", "5"]
    assert [(row.id, row.test_set, row.test_location[-6:], row.match) for row in mixture.excluded] == [
        ("0", "test", "line 1", "exact"),
        ("1", "test", "line 1", "n-gram"),
        ("3", "test", "line 2", "exact"),
        ("4", "test", "line 2", "n-gram"),
    ]


def test_test_set_inherits_the_question_column_and_must_be_readable(write_source):
    data = write_source("a", [{"frage": question, "answer": "1"} for question in ("Q?", "R?")])
    test_set = write_source("test", [{"frage": "Q?"}])
    assert list_ids(load_sources(data=data, question_column="frage", exclude=test_set)) == ["1"]
    with pytest.raises(InputError, match="a row of --exclude: no question column"):
        load_sources(data=write_source("b", ["Q?"]), exclude=test_set)
    with pytest.raises(InputError, match="drops every problem"):
        load_sources(data=data, question_column="frage", exclude=data)


def test_shared_boilerplate_is_no_match_but_many_variants_of_a_test_problem_are():
    unrelated = [f"{BOILERPLATE} Halve {number}." for number in range(30)]
    variants = [f"{FERRY} Variant {number}." for number in range(30)]
    for test_questions in (
        [f"{BOILERPLATE} {FERRY}"],
        [f"{BOILERPLATE} {text}" for text in (FERRY, "A?", "B?")],
    ):
        matches = DecontaminationIndex([*test_questions, FERRY]).find_matches(unrelated + variants)
        assert sorted(matches) == list(range(30, 60))


def test_text_without_spaces_matches_by_characters():
    question = "一辆渡轮可以装四十八辆汽车现在已经装了十九辆还能再装多少辆"
    assert list(
        DecontaminationIndex([question]).find_matches(["三加五等于几", f"第一题 {question[:20]}"])
    ) == [1]


def test_gsm8k_halves_overlap_only_in_a_reworded_problem():
    questions = [row["question"] for row in read_jsonl(get_shared_path("data/gsm8k_test.jsonl"))]
    [position] = DecontaminationIndex(questions[1::2]).find_matches(questions[::2])
    assert "Pomeranians" in questions[::2][position]


def test_verifier_gets_the_whole_row_and_needs_no_ground_truth(tmp_path, write_source):
    class VerifierSettings(InputSettings):
        needs_rows = property(lambda self: True)

    rows = [
        {"question": "Q?", "tests": [1, 2], "answer": None},
        {"question": "R?", "tests": [], "answer": "}{"},
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for data in (tmp_path / "a.parquet", write_source("a", rows)):
        problems = load_mixture(VerifierSettings(data=data)).problems
        assert [json.loads(problem.row) for problem in problems] == rows
