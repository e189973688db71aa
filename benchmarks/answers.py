"""The verifier compared with math-verify: `python benchmarks/answers.py CASES [SLOW_CASES]`.

Each file holds JSON lines of {"response", "gold", "correct"}. d3gen's time includes its import and the start
of its math-verify process; math-verify's excludes its import. The slow cases go to d3gen only, each in a
fresh process, so each pays for any start-up that it needs.
"""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def read_cases(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def check_with_d3gen(response, ground_truth):
    from d3gen.answers import check_answer

    return check_answer(response, ground_truth).correct


def score_verifier(name, check, rows):
    started = time.perf_counter()
    verdicts = [(check(row["response"], row["gold"]), row["correct"]) for row in rows]
    milliseconds = (time.perf_counter() - started) * 1000 / len(rows)
    accepts, rejects = verdicts.count((True, False)), verdicts.count((False, True))
    print(f"{name:13} {accepts:3} false accepts, {rejects:3} false rejects, {milliseconds:.3f} ms a row")
    return milliseconds


def compare_verifiers(rows):
    print(f"{len(rows)} rows, {sum(row['correct'] for row in rows)} of them correct")
    d3gen_milliseconds = score_verifier("d3gen", check_with_d3gen, rows)
    from math_verify import parse, verify

    def check_with_math_verify(response, ground_truth):
        return verify(
            parse(ground_truth if "\\boxed" in ground_truth else f"${ground_truth}$"), parse(response)
        )

    milliseconds = score_verifier("math-verify", check_with_math_verify, rows)
    print(f"math-verify takes {milliseconds / d3gen_milliseconds:.1f} times as long")


def run_in_subprocess(row):
    """The verdict, the wall seconds, and the peak resident bytes of the process with its children."""
    script = "import d3gen, json, sys; print(d3gen.check_answer(*json.load(sys.stdin)).reason)"
    started, peak = time.perf_counter(), 0
    with psutil.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdin.write(json.dumps([row["response"], row["gold"]]).encode())
        process.stdin.close()
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(
                    peak, sum(member.memory_info().rss for member in [process, *process.children(True)])
                )
            time.sleep(0.01)
        return process.stdout.read().decode().strip(), time.perf_counter() - started, peak


def report_subprocess_runs(name, rows):
    reasons, seconds, peaks = zip(*map(run_in_subprocess, rows), strict=True)
    megabytes = round(max(peaks) / 1e6)
    errors = sum((reason == "correct") != row["correct"] for reason, row in zip(reasons, rows, strict=True))
    print(f"{name}: {errors} errors in {len(rows)} rows, at most {max(seconds):.2f} s and {megabytes} MB")


if __name__ == "__main__":
    compare_verifiers(read_cases(sys.argv[1]))
    for path in sys.argv[2:]:
        report_subprocess_runs("slow cases", read_cases(path))
    non_terminating = {"response": r"\boxed{\ln 2 + 9^{9^{9^{9}}}}", "gold": "1", "correct": False}
    report_subprocess_runs("a case that has to be killed", [non_terminating])
