"""Whatever state the index is in, a reader sees what the parts hold."""

import errno
import os
import shutil

import pytest
from run_directories import create_attempt, write_run

from d3gen.answers.verifier import MathVerifier
from d3gen.errors import D3genError
from d3gen.run.operations.verify import verify_run
from d3gen.run.reading import Run
from d3gen.run.storage import index

NUM_RECORDS = 60


@pytest.fixture
def part(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "MIN_INDEXED_BYTES", 1000)
    write_run(
        tmp_path, [create_attempt(idx, "wrong" if idx % 3 else "correct") for idx in range(NUM_RECORDS)]
    )
    return next(tmp_path.glob("parts/*"))


def read_state(run_directory):
    run = Run(run_directory)
    return list(run.attempts()), run.corrupt_records, run.find_attempts("7")


def assert_equals_unindexed(run_directory):
    indexed = read_state(run_directory)
    assert read_state(run_directory) == indexed
    shutil.rmtree(run_directory / "index")
    assert read_state(run_directory) == indexed


def test_indexed_records_are_not_parsed_again(part, tmp_path, monkeypatch):
    expected, offsets, create_entry = read_state(tmp_path), [], index._create_entry
    monkeypatch.setattr(index, "_create_entry", lambda *line: offsets.append(line[0]) or create_entry(*line))
    assert read_state(tmp_path) == expected
    assert len(offsets) == 1


def test_index_follows_a_part_that_grows_at_any_byte(part, tmp_path):
    content = part.read_bytes().replace(b'"idx":5,', b'"idx":?,')
    ends = {*range(2000, len(content), 1499), content.index(b"\n", 9000), len(content)}
    for end in sorted(ends):
        part.write_bytes(content[:end])
        run = Run(tmp_path)
        assert len(run.entries) + len(run.corrupt_records) == content[: end + 1].count(b"\n")
    assert [record.line for record in run.corrupt_records] == [6]
    assert_equals_unindexed(tmp_path)


@pytest.mark.parametrize(
    "modify",
    [
        lambda content: content[:-3000],
        lambda content: content.replace(b'"idx":30,', b'"idx":3?,'),
        lambda content: content.replace(b"What is 30", b"What then is 30"),
        lambda content: b"".join(reversed(content.splitlines(keepends=True))) + b"\n",
    ],
    ids=["truncated", "same_size", "longer_line", "replaced"],
)
def test_index_of_modified_part_is_rebuilt(part, tmp_path, modify):
    os.utime(part, (0, 0))
    Run(tmp_path)
    part.write_bytes(modify(part.read_bytes()))
    assert_equals_unindexed(tmp_path)


def test_record_modified_in_a_grown_part_is_never_returned(part, tmp_path):
    Run(tmp_path)
    part.write_bytes(part.read_bytes().replace(b'"idx":30,', b'"idx":3?,') + b"{")
    with pytest.raises(D3genError, match="changed after it was indexed"):
        read_state(tmp_path)
    assert [record.line for record in Run(tmp_path).corrupt_records] == [31]


@pytest.mark.parametrize(
    "corrupt", [lambda _: b"", lambda data: data[:-9], lambda data: data[:900] + b"?" + data[901:]]
)
def test_corrupt_index_is_rebuilt(part, tmp_path, corrupt):
    expected, (path,) = read_state(tmp_path), tmp_path.glob("index/*")
    content = path.read_bytes()
    path.write_bytes(corrupt(content))
    assert (read_state(tmp_path), path.read_bytes()) == (expected, content)


def test_read_only_directory_is_read_without_index(part, tmp_path, monkeypatch):
    def raise_read_only(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "mkdir", raise_read_only)  # file modes would not restrict root
    assert len(read_state(tmp_path)[0]) == NUM_RECORDS
    assert not (tmp_path / "index").exists()


def test_new_verdicts_supersede_indexed_records(part, tmp_path):
    assert len(Run(tmp_path).kept_entries) == NUM_RECORDS // 3
    verify_run(tmp_path, MathVerifier())
    assert len(Run(tmp_path).kept_entries) == NUM_RECORDS
    assert_equals_unindexed(tmp_path)
