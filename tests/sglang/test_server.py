"""The server process, around a stand-in for SGLang that never finishes loading."""

import os
import subprocess
import sys

import psutil
from support import ROOT

FAKE_SGLANG = """
import subprocess, sys, time
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
print("loading")
time.sleep(120)
"""
WORKER = """
import logging, pathlib, sys
from d3gen.engine.sglang.protocol import StartRequest
from d3gen.engine.sglang.client import SglangClient
logging.basicConfig(level="INFO", format="%(message)s", stream=sys.stdout)
client = SglangClient(pathlib.Path(sys.argv[1]))
client.send(StartRequest({}))
client.receive(timeout=None)
"""


def test_server_exits_when_its_worker_is_killed_during_loading(tmp_path):
    (tmp_path / "sglang.py").write_text(FAKE_SGLANG)
    (directory := tmp_path / "scratch").mkdir()
    command, env = (
        [sys.executable, "-c", WORKER, directory],
        os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"},
    )
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as worker:
        assert worker.stdout.readline() == "sglang: loading\n"
        processes = psutil.Process(worker.pid).children(recursive=True)
        worker.kill()
    assert len(processes) == 2
    assert not [process for process in psutil.wait_procs(processes, 5)[1] if process.status() != "zombie"]
    assert not directory.exists()
