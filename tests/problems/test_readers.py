"""The same problems, however they were saved, or a message that says why not."""

import csv
import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from d3gen.errors import InputError
from d3gen.problems.loader import load_problems
from d3gen.problems.readers import json as json_reader
from d3gen.problems.readers import text as text_reader
from d3gen.problems.source import Source

PAIRS = [
    ("Which agent, of all, is Bond?", "007"),
    ('A "café" charges $1.50; what is that\nin dollars?', "1.50"),
    ("What is sodium, in capitals?", "NA"),
    ("What is $2^{53}+1$?", "9007199254740993"),
    ("Halve\tone.\u2028Simplify.", r"\frac{1}{2}"),
    ("How many are left?", "None"),
    ("When?", "2024-01-02"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def format_csv(delimiter=",", header=("question", "answer"), rows=PAIRS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return text.getvalue()


def read_file(directory, name, content, **options):
    data = content.encode() if isinstance(content, str) else content
    (directory / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return load_problems(Source(data=str(directory / name), **options))


def list_pairs(problem_set):
    return [(problem.question, problem.ground_truth) for problem in problem_set.problems]


FILE_VARIANTS = {
    "plain.jsonl": LINES,
    "zipped.jsonl.gz": LINES,
    "blank lines.JSONL": "\n" + LINES.replace("}\n", "}\n \n"),
    "no last newline.jsonl": LINES.rstrip(),
    "joined with marks.jsonl": LINES.replace("\n{", "\n\ufeff{"),
    "other case.jsonl": LINES.replace('"question"', '" Problem"').replace('"answer"', '"GT Answer"'),
    "two names.jsonl": LINES.replace('"question"', '"problem"', 3),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "indented.json.gz": json.dumps(ROWS, indent=2),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({key: dict(enumerate(row[key] for row in ROWS)) for key in ROWS[0]}),
    "plain.csv": format_csv(),
    "zipped.csv.gz": format_csv(),
    "all quoted.csv": format_csv(quoting=csv.QUOTE_ALL),
    "semicolons.csv": format_csv(";"),
    "excel hint.csv": "sep=;\n" + format_csv(";"),
    "tabs.tsv": format_csv("\t"),
    "tabs.csv": format_csv("\t"),
    "tabs.txt": format_csv("\t"),
    "header.csv": format_csv(header=(" QUESTION ", " Answer")),
    "title.csv": "Problems, week 3; draft\n,\n" + format_csv(),
    "title like a header.csv": "Question;\n\n" + format_csv(";"),
    "title with quotes.csv": '"Best" problems\n' + format_csv(),
    "blank rows.csv": format_csv(rows=[row for pair in PAIRS for row in (pair, ("", ""), ())]),
    "empty columns.csv": format_csv(
        header=("", "question", "answer", ""), rows=[("", *p, "") for p in PAIRS]
    ),
    "pandas index.csv": format_csv(header=("", "question", "answer"), rows=[(9, *p) for p in PAIRS]),
    "rows end in commas.csv": format_csv(rows=[(*pair, "") for pair in PAIRS]),
    "joined.csv": format_csv(rows=PAIRS[:2]) + "\ufeff" + format_csv(rows=PAIRS[2:]),
}


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_give_the_same_problems(tmp_path, name, windows):
    content = "\ufeff" + FILE_VARIANTS[name].replace("\n", "\r\n") if windows else FILE_VARIANTS[name]
    problem_set = read_file(tmp_path, name, content)
    assert list_pairs(problem_set) == PAIRS
    assert [(problem.idx, problem.id) for problem in problem_set.problems] == [
        (n, str(n)) for n in range(len(PAIRS))
    ]
    assert problem_set.digest == read_file(tmp_path, "reference.jsonl", LINES).digest


def test_csv_round_trips_random_text(tmp_path):
    rng = random.Random(0)
    for _ in range(100):
        rows = [["x" + "".join(rng.choices("a1 ,;|\t\n\"'\\é", k=6)) + "y" for _ in "qa"] for _ in range(4)]
        problem_set = read_file(tmp_path, "p.csv", format_csv(rng.choice(",;\t"), rows=rows))
        assert list_pairs(problem_set) == list(map(tuple, rows))


@pytest.mark.parametrize(
    "number", ["1.50", "9007199254740993", "1e3", "-0", "0", "142.0", "9" * 5000, "false"]
)
def test_json_values_stay_as_typed(tmp_path, number):
    assert list_pairs(read_file(tmp_path, "p.jsonl", f'{{"question": "Q", "answer": {number}}}')) == [
        ("Q", number)
    ]


@pytest.mark.parametrize(
    ("column", "ground_truth"),
    [(pa.array([2**53 + 1]), "9007199254740993"), (pa.array([0.1], pa.float32()), "0.1"), ([["007"]], "007")],
)
def test_parquet_values_keep_their_digits(tmp_path, column, ground_truth):
    pq.write_table(pa.table({"question": ["Q"], "answer": column}), tmp_path / "p.parquet")
    assert list_pairs(load_problems(Source(data=str(tmp_path / "p.parquet")))) == [("Q", ground_truth)]


VALID_LINE = '{"question": "Q", "answer": "1"}\n'
BAD_ROWS = [
    ("p.jsonl", VALID_LINE + '\n{"question": "cut of\n' + VALID_LINE, "line 3: invalid JSON"),
    ("p.jsonl", VALID_LINE + '{"question": "\\sqrt 2", "answer": 1}\n' + VALID_LINE, "line 2: .*backslash"),
    ("p.jsonl", VALID_LINE + '{"question": "Q", "answer": "\\frac12"}\n' + VALID_LINE, "line 2: .*backslash"),
    (
        "p.jsonl",
        VALID_LINE + '{"question": "Q", "answer": 1, "answer": 2}\n' + VALID_LINE,
        "line 2: .*'answer' appears twice",
    ),
    ("p.jsonl", VALID_LINE + '{"question": "Q", "answer": NaN}\n' + VALID_LINE, "line 2: no ground truth"),
    ("p.jsonl", VALID_LINE + '{"question": "Q", "answer": [1, 2]}\n' + VALID_LINE, "line 2: .*--answer-list"),
    ("p.jsonl", VALID_LINE + '{"question": "Q"}\n' + VALID_LINE, "line 2: no ground truth"),
    (
        "p.jsonl",
        VALID_LINE + '{"question": " ", "answer": 1}\n' + VALID_LINE,
        "line 2: the question .* is empty",
    ),
    ("p.jsonl", VALID_LINE + '{"question": "\\ud83d", "answer": 1}\n' + VALID_LINE, "line 2: .*surrogate"),
    ("p.jsonl", VALID_LINE + "[1]\n" + VALID_LINE, "line 2: .*not a JSON object"),
    ("p.jsonl", VALID_LINE + "[" * 100_000 + "\n" + VALID_LINE, "line 2: .*nested too deeply"),
    (
        "p.jsonl",
        (VALID_LINE + VALID_LINE.replace("Q", "é") + VALID_LINE).encode("cp1252"),
        "line 2: .*not UTF-8",
    ),
    ("p.json", f'[{VALID_LINE},\n{{"question": "Q"}},{VALID_LINE}]', "line 3, item 2: no ground truth"),
    ("p.csv", 'question,answer\n"two\nlines",1\nOne, two,3\nQ,1\n', "line 4: .*2 columns .* 3; quote"),
    ("p.csv", "question,answer,note\nQ,1,\nOne, two,3,\nQ,1,\n", "line 3: .*3 columns .* 4; quote"),
    ("p.csv", "question,answer\nQ,1\nQ,\nQ,1\n", "line 3: no ground truth"),
    ("p.csv", "question,answer\nQ,1\nQ,#NAME?\nQ,1\n", "line 3: .*spreadsheet error"),
    ("p.csv", "id,question,answer\na,Q,1\na,R,2\nb,Q,1\n", "line 3: the id 'a' was already used at .*line 2"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_ROWS, ids=range(len(BAD_ROWS)))
def test_bad_row_raises_or_is_skipped_with_its_index(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}, {message}"):
        read_file(tmp_path, name, content)
    problem_set = read_file(tmp_path, name, content, skip_bad_rows=True)
    assert [problem.idx for problem in problem_set.problems] == [0, 2]
    assert [row.idx for row in problem_set.skipped] == [1]


BAD_FILES = [
    ("p.jsonl", "", "holds no problems"),
    ("p.json", "[]", "holds no problems"),
    ("p.csv", "", "holds no problems"),
    ("p.csv", "question,answer\n", "holds no problems"),
    ("p.jsonl", '{"text": "Q"}\n', "no question column among 'text'.*--question-column"),
    ("p.csv", "frage;antwort\nQ;1\n", "line 1: no question column among 'frage', 'antwort'"),
    ("p.csv", "question,result\nQ,1\n", "line 1: no ground truth column .*--answer-column"),
    ("p.csv", "question,Answer,answer\nQ,1,2\n", "line 1: more than one column is named 'answer'"),
    ("p.csv", "question,answer,gold\nQ,1,1\nR,2,3\n", "line 3: the columns answer .* gold .* disagree"),
    ("p.csv", "question,problem,answer\nQ,R,1\n", "line 2: .* disagree; choose one with --question-column"),
    ("p.csv", 'question,answer\nQ,1\n"never closed,2\nR,3\n', "line 3: a quoted cell"),
    ("p.csv", "question,answer\nQ,1\né,2\n".encode("cp1252"), "line 3: .*not UTF-8"),
    ("p.csv", "question,answer\nQ,1\n".encode("utf-16"), "line 1: .*not UTF-8"),
    ("p.json", f"[{VALID_LINE},{VALID_LINE}", "line 3: invalid JSON"),
    ("p.json", f"[{VALID_LINE}]\n[{VALID_LINE}]", "line 3: invalid JSON"),
    ("p.json", json.dumps({"train": ROWS, "test": ROWS}), r"several lists of rows \(train, test\)"),
    ("p.csv", 'question,answer\n"Add 1 and 2.,3\nHalve 24",12\n', "line 2: a stray quote"),
    ("p.tsv", 'id\tquestion\tanswer\na\tOne?\t"1\nb\tTwo?\t2"\n', "line 2: a stray quote"),
    ("p.csv", "What is 1 + 1?,2\n", "line 1: the file has no header"),
    ("p.tsv", "question\tanswer\nHalve 5.\t2,5\n", "line 2: .*decimal comma.*--answer-comma"),
    ("p.csv", 'question,answer\n"Add 3.,3\nIf a, b?,2\nHalve 24",12\n', "line 2: a stray quote"),
    (
        "p.tsv",
        'problem\tsolution\n"One?\tSo \\boxed{1}.\nHalve 2"\tSo \\boxed{1}.\n',
        "line 2: a stray quote",
    ),
    ("p.csv", "question;answer\nHalve 5.;2,5\nFind the roots.;2,5\n", "line 2: .*--answer-comma"),
    ("p.parquet", "not parquet", "as Parquet"),
    ("p.xlsx", "PK", "save it as"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_corrupt_or_ambiguous_file_raises_despite_skip_bad_rows(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as error:
        read_file(tmp_path, name, content, skip_bad_rows=True)
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("p.csv", "question;answer\nQ;1,5\nR;1,250\nS;1.234,5 kg\n", {}, ["1.5", "1.250", "1234.5 kg"]),
        ("p.csv", "question;answer\nSolve 2x=5.;2,5\n", {}, ["2.5"]),
        ("p.csv", "question;answer\nQ;1,000\n", {}, ["1,000"]),
        ("p.csv", "question;answer\nQ;1,5\nR;2.5\n", {}, ["1,5", "2.5"]),
        ("p.tsv", "question\tanswer\nFind all roots.\t1,5\nR\t(1,5)\n", {}, ["1,5", "(1,5)"]),
        ("p.tsv", "question\tanswer\nQ\t1,5\nR\t2{,}5\n", {"answer_comma": "list"}, ["1,5", "2.5"]),
        ("p.tsv", "question\tanswer\nQ\t-1,5%\nR\t2.000\n", {"answer_comma": "decimal"}, ["-1.5%", "2000"]),
    ],
)
def test_decimal_commas_are_decided_for_the_whole_file(tmp_path, name, content, options, expected):
    assert [
        ground_truth for _, ground_truth in list_pairs(read_file(tmp_path, name, content, **options))
    ] == expected


@pytest.mark.parametrize(
    "question", ["He has $1,000\nand spends it. Why?", "Let x,y\nbe 1. Sum?", "a,1\nb,2\nc"]
)
def test_multi_line_cell_with_delimiters_is_no_stray_quote(tmp_path, question):
    assert list_pairs(read_file(tmp_path, "p.csv", format_csv(rows=[(question, "5")]))) == [(question, "5")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(ROWS * 100), "larger than the limit .* array"),
        (json.dumps({"data": ROWS * 5}), "larger than the limit .* object"),
        (json.dumps([ROWS[0], {"question": "Q" * 3000}], indent=1), "line 6: the item is longer"),
        (json.dumps([{"question": [0] * 1000}]), "line 1: the item is longer"),
    ],
    ids=range(4),
)
def test_json_document_past_a_size_limit_raises(tmp_path, monkeypatch, content, message):
    for name, limit in {"MAX_ARRAY_BYTES": 10_000, "MAX_OBJECT_BYTES": 1000, "MAX_LINE_LENGTH": 200}.items():
        monkeypatch.setattr(json_reader, name, limit)
    with pytest.raises(InputError, match=message):
        read_file(tmp_path, "p.json.gz", content)


def test_json_array_is_the_same_at_every_buffer_size(tmp_path, monkeypatch):
    content = json.dumps([*ROWS, {"question": "Q"}], indent=1).replace("},", "}," + " " * 300)
    for max_length in range(100, 140):
        monkeypatch.setattr(json_reader, "MAX_LINE_LENGTH", max_length)
        problem_set = read_file(tmp_path, "p.json", content, skip_bad_rows=True)
        assert list_pairs(problem_set) == PAIRS
        assert "line 30, item 8" in str(problem_set.skipped[0])


def test_truncated_gzip_raises(tmp_path):
    (tmp_path / "p.jsonl.gz").write_bytes(gzip.compress(LINES.encode())[:-20])
    with pytest.raises(InputError, match=r"cannot read .*p\.jsonl\.gz"):
        load_problems(Source(data=str(tmp_path / "p.jsonl.gz"), skip_bad_rows=True))


def test_line_past_the_limit_is_one_bad_row(tmp_path, monkeypatch):
    monkeypatch.setattr(text_reader, "MAX_LINE_LENGTH", 100)
    problem_set = read_file(
        tmp_path, "p.jsonl", VALID_LINE + VALID_LINE.replace("Q", "Q" * 350) + VALID_LINE, skip_bad_rows=True
    )
    assert [problem.idx for problem in problem_set.problems] == [0, 2]
    assert "line 2: the line is longer than the limit of 100" in str(problem_set.skipped[0])


@pytest.mark.parametrize("data", ["missing.jsonl", "data/missing.jsonl", "/no/such/directory", "gsm8k"])
def test_missing_path_is_not_a_hub_id(data):
    with pytest.raises(InputError, match="there is no file or directory"):
        load_problems(Source(data=data))
