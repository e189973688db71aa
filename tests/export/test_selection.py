"""Selection, and the statistics that the dataset card and the report show."""

import json

import msgspec
import pyarrow.parquet as pq
import pytest
from run_directories import create_attempt, write_run
from support import d3gen, read_jsonl

from d3gen.config import load_settings
from d3gen.errors import InputError
from d3gen.export.exporter import export_run
from d3gen.run.metrics.statistics import MAX_GROUPS, Group, compute_statistics
from d3gen.run.reading import Run
from d3gen.run.selection import SelectionSettings, select_entries


def create_sample(idx, sample, tokens, steps, reason="correct", attempt=0, **fields):
    fields |= {"output_ids": [9] * tokens, "step_map": [0] * tokens, "confidence": [0.5] * tokens}
    fields |= {"generated_text": "x" * tokens, "extra": {"level": "hard" if idx else "easy"}}
    return create_attempt(idx, reason, attempt, sample, steps=steps, **fields)


@pytest.fixture
def run(tmp_path):
    """Pass rates: 1 (with a duplicate), 2/5 (with retries), 0, and none."""
    attempts = [
        *(create_sample(0, 0, 9, 2), create_sample(0, 1, 5, 4), create_sample(0, 2, 9, 2)),
        *(
            create_sample(1, 0, 3, 1, "wrong"),
            create_sample(1, 0, 6, 5, attempt=1),
            create_sample(1, 1, 7, 3),
        ),
        *(create_sample(1, 2, 2, 1, "wrong"), create_sample(1, 2, 64, 9, "truncated", attempt=1)),
        create_sample(2, 0, 4, 4, "wrong"),
        create_sample(3, 0, 4, 4, "unverified", gt_answer=None),
    ]
    return Run(write_run(tmp_path / "run", attempts, samples=3))


@pytest.mark.parametrize(
    ("settings", "flags", "expected"),
    [
        ({}, {}, [(0, 9), (0, 5), (1, 6), (1, 7)]),
        ({"select": "shortest"}, {}, [(0, 5), (1, 6)]),
        ({"select": "fewest-steps"}, {}, [(0, 9), (1, 7)]),
        ({"max_per_problem": 1}, {}, [(0, 9), (1, 6)]),
        ({"select": "shortest", "max_per_problem": 2}, {}, [(0, 9), (0, 5), (1, 6), (1, 7)]),
        ({"min_pass_rate": 1}, {}, [(0, 9), (0, 5)]),
        ({"min_pass_rate": 0.4, "max_pass_rate": 0.4}, {}, [(1, 6), (1, 7)]),
        ({"select": "shortest"}, {"include_unverified": True}, [(0, 5), (1, 6), (3, 4)]),
        ({"max_pass_rate": 0.9}, {"include_unverified": True}, [(1, 6), (1, 7)]),
        ({"select": "shortest"}, {"include_failed": True}, [(0, 5), (1, 6), (2, 4), (3, 4)]),
    ],
)
def test_selected_problems_and_lengths(run, settings, flags, expected):
    entries, dropped = select_entries(run, SelectionSettings(**settings), **flags)
    assert entries[["idx", "tokens"]].tolist() == expected
    candidates = select_entries(run, SelectionSettings(), **flags).entries
    assert len(entries) + sum(dropped.values()) == len(candidates)


def test_invalid_or_empty_selection_is_rejected(run, tmp_path):
    with pytest.raises(InputError, match=r"min_pass_rate=0.9 is above max_pass_rate=0.1"):
        load_settings(None, {"min_pass_rate": "0.9", "max_pass_rate": "0.1"}, SelectionSettings)
    with pytest.raises(InputError, match=r"--min-pass-rate\) cannot be '50'"):
        load_settings(None, {"min_pass_rate": "50"}, SelectionSettings)
    with pytest.raises(
        InputError, match=r"leaves nothing to export: in 4, the problem's pass rate is above 0"
    ):
        export_run(run.directory, "messages", tmp_path / "out", selection=SelectionSettings(max_pass_rate=0))


def test_export_command_applies_the_flags_and_counts_the_drops(run, tmp_path):
    flags = "--format messages --select shortest --max-pass-rate 0.5 --json --to"
    result = json.loads(d3gen("export", run.directory, *flags.split(), tmp_path / "out").stdout)
    assert [row["messages"][-1]["content"] for row in read_jsonl(tmp_path / "out")] == ["x" * 6]
    assert list(result["left_out"].values()) == [2, 1]


def test_statistics_count_every_attempt(run):
    statistics = compute_statistics(run)
    assert statistics.acceptance["column level"] == [
        Group("easy", problems=1, attempts=3, correct=3, kept=2, rate=1.0),
        Group("hard", problems=3, attempts=6, correct=2, kept=2, rate=1 / 3),
    ]
    assert {name: n for name, n in statistics.pass_rates.items() if n} == {"0": 1, "(0.25, 0.5]": 1, "1": 1}
    assert statistics.dropped == {
        "attempts: wrong": 3,
        "attempts: truncated": 1,
        "trajectories: identical to an earlier sample": 1,
    }


def test_card_shows_statistics_with_user_text_inside_code_blocks(tmp_path):
    attempts = [
        create_attempt(idx, extra={"<b>\n# x": f"\n<img src={idx}>"}) for idx in range(MAX_GROUPS + 5)
    ]
    export_run(write_run(tmp_path / "run", attempts), "parquet", tmp_path / "out")
    lines = (tmp_path / "out" / "README.md").read_text().splitlines()
    user_lines = [line for line in lines if "<img" in line or "<b>" in line]
    assert len(user_lines) == MAX_GROUPS + 1 and all(line.startswith("    ") for line in user_lines)
    assert ["(5", "others)", "5", "5", "5", "5", "100.0%"] in [line.split() for line in lines]


def test_parquet_records_the_selection_and_the_teachers_settings(run, tmp_path):
    export_run(run.directory, "parquet", tmp_path / "out", selection=SelectionSettings(select="shortest"))
    table = pq.read_table(tmp_path / "out" / "data")
    assert table["pass_rate"].to_pylist() == [1, 0.4]
    assert msgspec.json.decode(table.schema.metadata[b"d3gen"])["settings"]["block_length"] == 8
    card = (tmp_path / "out" / "README.md").read_text()
    assert "select: shortest" in card and "not selected: beyond the 1 shortest" in card
