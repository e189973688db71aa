"""Decodes recorded from the vendors' code on the tiny checkpoints in golden/."""

from itertools import groupby

from support import GOLDEN, read_jsonl

from d3gen import Decoding

FILES = [
    "llada2/cases_2_0.jsonl",
    "llada2/cases_2_1.jsonl",
    *(f"{name}/cases.jsonl" for name in ("sdar", "sdar_moe", "llada", "dream")),
]


def get_checkpoint_directory(file):
    return (GOLDEN / file).parent


def read_golden_cases(file):
    return read_jsonl(GOLDEN / file)


def get_case_decoding(case):
    settings = dict(case["settings"])
    if settings.pop("decoder") == "dream":
        settings["entropy_threshold"] = settings.pop("threshold")
    return Decoding(**settings)


def group_by_decoding(cases):
    """(decoding, cases) for each set of cases that share their settings."""
    ordered = sorted(cases, key=lambda case: repr(case["settings"]))
    return [(decoding, list(group)) for decoding, group in groupby(ordered, get_case_decoding)]


def assert_matches(trajectory, case):
    actual = {field: getattr(trajectory, field) for field in ("output_ids", "step_map", "steps", "finish")}
    actual["edits"] = [edit[:3] for edit in trajectory.edits]
    assert actual == {field: case[field] for field in actual}, case["name"]
