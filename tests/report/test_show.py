import re

import pytest
from support import d3gen

from d3gen.utils.formatting import escape_controls


def get_body(output):
    return output.out.split("\n\n")[1]


@pytest.mark.parametrize(("steps", "state"), [*enumerate(["░░░", "░33", "133", "113", "123"])])
def test_state_after_each_step(run_cli, example_run, steps, state):
    assert get_body(run_cli("show", example_run, 0, "--step", steps)) == state


def test_edits_are_listed(run_cli, example_run):
    assert re.findall("edit +(.*)", run_cli("show", example_run, 0).out) == [
        'step 2, position 1: "3" to "1"',
        'step 3, position 1: "1" to "2"',
    ]


def test_default_attempt_is_kept_attempt(run_cli, example_run):
    output = run_cli("show", example_run, 2)
    assert get_body(output) == "π ≈ 3 🙂"  # each of these signs spans several tokens
    assert "--attempt 0 (wrong)" in output.out
    assert get_body(run_cli("show", example_run, 2, "--attempt", 0)) == "wrong"
    assert "attempt 1," in run_cli("show", example_run, 3).out


def test_unknown_id_or_attempt_is_rejected(run_cli, example_run):
    assert "no attempt with id 99; its ids begin 0" in run_cli("show", example_run, 99, status=2).err
    assert "--attempt 0 (correct)" in run_cli("show", example_run, 0, "--attempt", 1, status=2).err


def test_terminal_output_is_colored_and_escaped(example_run, malicious_text):
    terminal = {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm", "NO_COLOR": ""}
    result = d3gen("show", example_run, malicious_text, env=terminal | {"PYTHONPROFILEIMPORTTIME": "1"})
    unstyled = re.sub("\x1b\\[[0-9;]*m", "", result.stdout)
    assert (
        unstyled.count(escape_controls(malicious_text)) == 5
    )  # id, question, answer, ground truth and the output
    assert "\x1b" not in unstyled
    colours = re.findall("48;2;([0-9;]+)m", result.stdout.split("\n\n")[1])
    assert colours[0] == colours[1] != colours[2]
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def test_only_last_edits_are_listed(run_cli, write_demo_run, create_text_attempt, tmp_path):
    edits = [[step, 0, 20 + step, 19 + step] for step in range(1, 100)]
    output = run_cli(
        "show",
        write_demo_run(tmp_path / "run", [create_text_attempt(0, "7", edits=edits, steps=100)]),
        0,
        "--step",
        51,
    ).out
    assert "50, of which" in output
    assert re.findall(r"step (\d+), position", output) == [str(step) for step in range(39, 51)]
