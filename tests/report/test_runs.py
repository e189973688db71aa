import json
import re
from collections import Counter

import pytest
from run_directories import create_attempt, write_run

from d3gen.report.player import MAX_ATTEMPTS


def read_player_attempts(page):
    return json.loads(re.search(r'<script type="application/json">(.*?)</script>', page)[1])


def render_report(run_cli, directory, *options):
    run_cli("report", directory, *options)
    return (directory / "report.html").read_text()


def test_retry_and_truncation_costs_are_reported(run_cli, get_metrics, write_demo_run, tmp_path):
    first = [create_attempt(idx, "correct" if idx < 6 else "truncated", steps=3) for idx in range(10)]
    second = [
        create_attempt(idx, "correct" if idx == 6 else "wrong", attempt=1, steps=5) for idx in range(6, 10)
    ]
    directory = write_demo_run(tmp_path / "run", first + second)
    page = render_report(run_cli, directory)
    assert "Pass 2 took 40.0% of the time and solved 25.0% of its attempts (1 of 4)" in page
    assert "28.6% of attempts reached the length limit of 64 tokens, and took 24.0% of the time" in page
    assert "not measured" in page
    assert "not complete" not in page
    metrics = get_metrics(directory)
    assert (metrics["problems"], metrics["kept"], metrics["complete"], metrics["energy_j"]) == (
        10,
        7,
        True,
        None,
    )


@pytest.mark.parametrize(
    "attempts",
    [
        [],
        [
            create_attempt(
                0, "too_long", output_ids=[], step_map=[], confidence=[], steps=0, finish="too_long"
            )
        ],
    ],
    ids=["no attempts", "no tokens"],
)
def test_run_without_tokens(run_cli, write_demo_run, tmp_path, attempts):
    directory = write_demo_run(tmp_path / "run", attempts, rows=5)
    assert "5 of 5 pending" in render_report(run_cli, directory)


def test_corrupt_record_is_reported_and_partial_line_is_not(run_cli, write_demo_run, tmp_path):
    directory = write_demo_run(tmp_path / "run", [create_attempt(0)])
    with next((directory / "parts").iterdir()).open("a") as part:
        part.write('not json\n{"idx": 1')
    assert "Corrupt records excluded: 1." in render_report(run_cli, directory)


def test_player_sample_is_bounded_and_covers_every_reason(run_cli, write_demo_run, tmp_path):
    reasons = {300: "no_answer"} | dict.fromkeys(range(100), "wrong")
    directory = write_demo_run(
        tmp_path / "run", [create_attempt(idx, reasons.get(idx, "correct")) for idx in range(500)]
    )
    counts = Counter(item["reason"] for item in read_player_attempts(render_report(run_cli, directory)))
    assert counts == {"correct": MAX_ATTEMPTS // 2, "wrong": MAX_ATTEMPTS // 2 - 1, "no_answer": 1}


@pytest.mark.parametrize("words", [1, 500_000])
def test_page_size_is_bounded(run_cli, write_demo_run, create_text_attempt, tmp_path, words):
    attempts = [create_text_attempt(idx, "7" * 8000, question="long " * words) for idx in range(12)]
    page = render_report(run_cli, write_demo_run(tmp_path / "run", attempts))
    assert len(read_player_attempts(page)) >= 2
    assert len(page) < 1_500_000


def test_moved_teacher_gives_token_ids(run_cli, write_demo_run, create_text_attempt, tmp_path):
    directory = write_demo_run(tmp_path / "run", [create_text_attempt(0, "7")], model=str(tmp_path / "gone"))
    page = render_report(run_cli, directory)
    ((token_id, text, *_),) = read_player_attempts(page)[0]["tokens"]
    assert text == f"[{token_id}]"
    assert "Tokens are shown as ids" in page
    assert (
        read_player_attempts(render_report(run_cli, directory, "--tokenizer", "demo"))[0]["tokens"][0][1]
        == "7"
    )


def test_different_tokenizer_is_rejected(run_cli, tmp_path):
    output = run_cli("show", write_run(tmp_path / "run", [create_attempt(0)]), 0)
    assert "not the one that the run used" in output.err
    assert "[10][11][12][2]" in output.out


def test_comparison_shows_differing_settings(run_cli, get_metrics, write_demo_run, tmp_path):
    directories = [
        write_demo_run(tmp_path / str(n), map(create_attempt, range(n)), threshold=n / 10) for n in (5, 9)
    ]
    run_cli("report", *directories)
    differing = (tmp_path / "report.html").read_text().split("Settings that differ")[1].split("</table>")[0]
    assert re.findall(">([^<]*)</td>", differing) == ["threshold", "0.5", "0.9"]
    assert [item["kept"] for item in get_metrics(*directories)] == [5, 9]


def test_unverified_run_has_no_accuracy(run_cli, write_demo_run, tmp_path):
    attempts = [create_attempt(idx, "unverified", gt_answer=None) for idx in range(3)]
    page = render_report(run_cli, write_demo_run(tmp_path / "run", attempts, temperatures=[0]))
    assert "3 trajectories have no ground truth" in page
    assert not re.search(r"(?<![0-9])0\.0%", page)


def test_acceptance_pass_rates_and_dropped_attempts(
    run_cli, get_metrics, write_demo_run, tmp_path, malicious_text
):
    reasons = {(0, 0): "correct", (0, 1): "wrong", (1, 0): "wrong", (1, 1): "truncated"}
    attempts = [
        create_attempt(
            idx, reason, sample=sample, source="ab"[idx], extra={"level": [1, malicious_text][idx]}
        )
        for (idx, sample), reason in reasons.items()
    ]
    directory = write_demo_run(tmp_path / "run", attempts, samples=2, temperatures=[0])
    page = render_report(run_cli, directory)

    def read_cells(title):
        table = page.split(f"<h3>{title}</h3>")[1].split("</table>")[0]
        return re.findall(r">([^<>]+)(?:</b></span>)?</td>", table)

    assert read_cells("Acceptance by source") == [
        "a",
        "1",
        "2",
        "1",
        "1",
        "50.0%",
        "b",
        "1",
        "2",
        "0",
        "0",
        "0.0%",
    ]
    assert read_cells("Acceptance by column level")[6].startswith("&lt;/script&gt;")
    assert read_cells("Pass rates")[1::2] == ["1", "0", "1", "0", "0", "0"]
    assert read_cells("Dropped") == ["attempts: wrong", "2", "attempts: truncated", "1"]
    assert read_cells("By pass")[0] == "1 · temperature 0 or 0.7"
    assert get_metrics(directory)["statistics"]["acceptance"]["source"][0]["rate"] == 0.5
