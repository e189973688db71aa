"""The launch scripts, the Makefile and the presets."""

import os
import subprocess
import sys

import datasets
import pytest
from support import ROOT

from d3gen.config import load_settings
from d3gen.problems.loader import load_problems

NODE = {"NNODES": "2", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
PRESETS = sorted(ROOT.glob("configs/[ls]*.yaml"))


@pytest.fixture
def run_script(tmp_path):
    """An activated environment whose Python sees eight GPUs, and prints a launch instead of starting it."""
    python = tmp_path / "bin" / "python"
    python.parent.mkdir()
    python.write_text(
        f"#!{sys.executable}\n"
        "import sys\n"
        "if '--print-workers' not in sys.argv:\n"
        "    sys.exit(print(*sys.argv[1:]))\n"
        "import d3gen.cli, d3gen.utils.devices\n"
        "d3gen.utils.devices.get_gpu_count = lambda: 8\n"
        "del sys.argv[1:3]\n"
        "d3gen.cli.main()\n"
    )
    python.chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHON", "WORKERS")}
    environment |= NODE | {"VIRTUAL_ENV": str(tmp_path)}
    return lambda *command: subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def test_node_script_divides_the_gpus_by_tensor_parallel(run_script):
    assert "--nproc-per-node 2 " in run_script("scripts/node.sh", "configs/llada2-flash-sglang.yaml")


def test_launch_script_adds_a_log_directory_only_if_none_is_given(run_script):
    assert run_script("scripts/launch.sh", "a.yaml") == f"-m d3gen generate --log-dir {ROOT}/logs a.yaml\n"
    assert (
        run_script("scripts/launch.sh", "a.yaml", "--log-dir=x") == "-m d3gen generate a.yaml --log-dir=x\n"
    )


def test_make_demo_resumes_an_existing_run(tmp_path):
    command = ["make", "--dry-run", "--silent", "-f", ROOT / "Makefile", "INSTALLED=", "demo"]
    assert "launch.sh configs/demo.yaml" in subprocess.check_output(command, cwd=tmp_path, text=True)
    (tmp_path / "runs" / "demo").mkdir(parents=True)
    (tmp_path / "runs" / "demo" / "run.json").touch()
    recipe = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert recipe == ["PYTHON=.venv/bin/python scripts/launch.sh runs/demo/run.json --out runs/demo"]


@pytest.mark.parametrize(
    ("subsets", "split"), [(["socratic", "main"], "train"), (["default"], "test")], ids=["gsm8k", "math-500"]
)
def test_presets_accept_any_dataset(tmp_path, monkeypatch, subsets, split):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    configs = [
        {"config_name": name, "data_files": [{"split": split, "path": f"{name}.csv"}]} for name in subsets
    ]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    for name in subsets:
        (tmp_path / f"{name}.csv").write_text(f"problem,answer\n{name},1\n")
    assert len(PRESETS) > 5
    for preset in PRESETS:
        problems = load_problems(load_settings(preset, {"data": str(tmp_path)})).problems
        assert [problem.question for problem in problems] == subsets[-1:]
