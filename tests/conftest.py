import os
import sys

import pytest

# The suite runs one process per core, and so does each job that it starts.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """The real command, run in this process so that its libraries are imported once."""
    from d3gen.cli import main

    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["d3gen", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        output = capsys.readouterr()
        assert stop.value.code == status, output
        return output

    return run_cli
