"""The math-verify process: its limits, and its life beside a parent that is signalled or killed."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import wait_until

from d3gen.answers import check_answer, comparison, symbolic_client
from d3gen.errors import D3genError

TERMINATING = (r"\boxed{2\ln 3}", r"\ln 9")
NON_TERMINATING = (r"\boxed{\ln 2 + 9^{9^{9^{9}}}}", "1")


def filter_running(processes):
    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_running, processes))


@pytest.fixture
def server():
    assert check_answer(*TERMINATING).correct
    process = psutil.Process(symbolic_client._server.process.pid)
    wait_until(lambda: not process.children())
    return process


def test_server_survives_timeout(server):
    assert check_answer(*NON_TERMINATING).reason == "timeout"
    assert check_answer(*TERMINATING).correct
    assert symbolic_client._server.process.pid == server.pid


def test_exception_in_sympy_is_not_a_timeout():
    assert (
        symbolic_client.check_equality(("no_such_function", ("integer", "1")), ("integer", "1"), 1.0)[0]
        is False
    )
    assert check_answer(r"\boxed{\lfloor \ln 0 \rfloor!}", "1").reason == "wrong"


def test_slow_check_has_memory_limit_and_blocks_no_other_thread(server, monkeypatch):
    monkeypatch.setattr(comparison, "SYMBOLIC_TIMEOUT_SECONDS", 60)
    with ThreadPoolExecutor(4) as pool:
        slow = pool.submit(check_answer, *NON_TERMINATING)
        [fork] = wait_until(server.children)
        assert all(verdict.correct for verdict in pool.map(lambda _: check_answer(*TERMINATING), range(6)))
        wait_until(lambda: 0 < fork.rlimit(psutil.RLIMIT_AS)[1] < 10**9)
        assert not slow.done()
        fork.kill()
        assert slow.result().reason == "timeout"


def test_killed_server_is_restarted(server):
    server.kill()
    with ThreadPoolExecutor(1) as pool:  # and the new one outlives the thread that started it
        assert pool.submit(check_answer, *TERMINATING).result().correct
    replacement = symbolic_client._server.process.pid
    assert check_answer(*TERMINATING).correct
    assert symbolic_client._server.process.pid == replacement != server.pid


def test_server_startup_failure_raises(monkeypatch):
    monkeypatch.setattr(symbolic_client, "_server", None)
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(D3genError, match="cannot start"):
        check_answer(*TERMINATING)


SCRIPT = f"""
import signal, sys
import d3gen
from d3gen.answers import comparison

for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
print("ready", flush=True)
print(d3gen.check_answer(*{TERMINATING}).reason, "sympy" in sys.modules, flush=True)
sys.stdin.readline()
comparison.SYMBOLIC_TIMEOUT_SECONDS = 100
d3gen.check_answer(*{NON_TERMINATING})
"""


def test_script_without_main_guard_survives_signals_and_leaves_no_process(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], text=True, start_new_session=True, **pipes
    ) as script:
        try:
            assert script.stdout.readline() == "ready\n"
            [server] = wait_until(psutil.Process(script.pid).children)
            for number in (signal.SIGINT, signal.SIGTERM):
                os.killpg(script.pid, number)
            assert script.stdout.readline() == "correct False\n"

            [server] = filter_running(psutil.Process(script.pid).children())
            wait_until(lambda: not server.children())
            server.terminate()  # as a cluster's scheduler does to every process of a job
            print(file=script.stdin, flush=True)
            descendants = [server, *wait_until(server.children)]
        finally:
            script.kill()
        wait_until(lambda: not filter_running(descendants))
        assert script.stderr.read() == ""
