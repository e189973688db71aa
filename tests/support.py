"""What several test modules share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests" / "golden"


def get_shared_path(name):
    """A file of other people's data, which is kept beside the checkout and never in it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
    return path


def read_jsonl(path):
    with Path(path).open(encoding="utf-8", newline="\n") as file:
        return [json.loads(line) for line in file]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def d3gen(*arguments, status=0, env=None, timeout=300, **options):
    """Run the real command and check its exit status."""
    result = subprocess.run(
        [sys.executable, "-m", "d3gen", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=timeout,
        **options,
    )
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result
