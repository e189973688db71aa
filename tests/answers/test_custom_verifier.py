"""The process pool of a custom verifier: isolation, identity and cleanup."""

import functools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from support import wait_until

from d3gen.answers.custom_verifier import MAX_INITIAL_FAILURES, CustomVerifier, serialize_function
from d3gen.answers.verifier import VerificationInput
from d3gen.errors import InputError

SOURCE = """
import os, pathlib, re, subprocess, sys

def verify(response, row):
    print("checking")
    if response == "raise":
        return row["missing"]
    if response == "exit":
        sys.exit(5)
    if response == "crash":
        os.kill(os.getpid(), 9)
    if response == "hang":
        pathlib.Path(row["pid_file"]).write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
        re.match("(a+)+$", "a" * 99 + "b")
    return "yes" if response == "text" else response == row["expected"]
"""


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "checks.py").write_text(SOURCE)
    return f"{tmp_path / 'checks.py'}:verify"


@pytest.fixture
def task(tmp_path):
    return VerificationInput(None, row=json.dumps({"expected": "7", "pid_file": f"{tmp_path}/pids"}).encode())


def wait_for_hanging_processes(directory):
    pids = wait_until(lambda: (directory / "pids").exists() and (directory / "pids").read_text().split())
    return [psutil.Process(int(pid)) for pid in pids]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def get_identity(source):
    with closing(CustomVerifier(source, 60, 1)) as verifier:
        return verifier.identity


def test_failure_costs_one_response(spec, task, capfd):
    with closing(CustomVerifier(spec, 60, 1)) as verifier:
        responses = ["7", "8", "raise", "exit", "text", "crash", "7"]
        verdicts = [verifier.verify(response, task) for response in responses]
    assert [(verdict.reason, verdict.error) for verdict in verdicts] == [
        ("correct", None),
        ("wrong", None),
        ("error", "KeyError: 'missing' (checks.py, line 7)"),
        ("error", "SystemExit: 5 (checks.py, line 9)"),
        ("error", "returned 'yes', not a bool"),
        ("error", "its process was killed (Killed)"),
        ("correct", None),
    ]
    assert capfd.readouterr().out == ""


def test_hang_blocks_no_other_thread_and_is_killed_with_its_subprocess(spec, task, tmp_path):
    with closing(CustomVerifier(spec, 2, 2)) as verifier, ThreadPoolExecutor(1) as pool:
        hanging = pool.submit(verifier.verify, "hang", task)
        processes = wait_for_hanging_processes(tmp_path)
        assert verifier.verify("7", task).correct
        assert (hanging.result().reason, hanging.result().error) == ("timeout", "no result within 2 s")
        wait_until(lambda: all(map(has_exited, processes)))
        assert verifier.verify("7", task).correct


def test_hanging_function_exits_with_killed_parent(spec, task, tmp_path):
    script = f"""
from d3gen.answers.custom_verifier import CustomVerifier, VerificationInput
CustomVerifier({spec!r}, 600, 1).verify("hang", VerificationInput(None, row={task.row!r}))
"""
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            processes = wait_for_hanging_processes(tmp_path)
        finally:
            parent.kill()
    wait_until(lambda: all(map(has_exited, processes)))


def test_function_that_always_fails_stops_verification(spec, task):
    with closing(CustomVerifier(spec, 60, 1)) as verifier:
        for _ in range(MAX_INITIAL_FAILURES - 1):
            assert verifier.verify("raise", task).reason == "error"
        with pytest.raises(InputError, match=r"checks\.py:verify .* failed on 32 .*KeyError"):
            verifier.verify("raise", task)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("absent.py:verify", "FileNotFoundError"),
        ("checks.py:absent", "AttributeError"),
        ("checks.py:os", "not callable"),
        ("checks:os._exit", "response, row"),
        ("absent.module:verify", "ModuleNotFoundError"),
    ],
)
def test_invalid_source_is_rejected(spec, tmp_path, monkeypatch, source, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=cause):
        CustomVerifier(source, 60, 1)


def test_identity_follows_content(spec, task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(CustomVerifier(spec, 60, 1)) as verifier:
        assert verifier.identity.digest == get_identity("checks:verify").digest
        (tmp_path / "checks.py").write_text(SOURCE.replace("==", "!="))
        verifier.verify("crash", task)
        with pytest.raises(InputError, match="modified"):
            verifier.verify("7", task)


def compare_with_suffix(suffix, response, row):
    return response == row["expected"] + suffix


def test_callables_are_serialized_and_identified_by_code_and_constants(task):
    def create_lambda(suffix):
        return lambda response, row: response == row["expected"] + suffix

    children = set(psutil.Process().children())
    for function in (create_lambda("!"), functools.partial(compare_with_suffix, "!")):
        with closing(CustomVerifier(serialize_function(function), 60, 1)) as verifier:
            assert [verifier.verify(response, task).correct for response in ("7!", "7")] == [True, False]
    first, same, other = (get_identity(serialize_function(create_lambda(suffix))) for suffix in "!!?")
    assert first == same != other
    assert set(psutil.Process().children()) <= children
