"""The checks before SGLang starts, and its arguments. These need no SGLang."""

import json
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest
import torch
from support import GOLDEN, ROOT, d3gen

from d3gen import Decoding, InputError
from d3gen.bench.workload import read_shape
from d3gen.engine.sglang import engine, server_args
from d3gen.engine.sglang.model_config import write_model_directory
from d3gen.errors import Stopped
from d3gen.models.checkpoint import Checkpoint

DECODING = Decoding(mask_id=379, eos_ids=[376])


def write_dist_info(directory, name, version, entry_points=""):
    info = directory / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(
        torch.cuda,
        "get_device_properties",
        lambda index: SimpleNamespace(uuid=f"gpu-{index}", total_memory=80 << 30),
    )


def build_server_args(shape="llada2-mini", **changes):
    defaults = {"device": None, "dtype": None, "batch_size": None, "tensor_parallel": 1, "local_rank": 0}
    return server_args.build_server_args(read_shape(shape), 32, **defaults | changes)


def test_extra_pins_the_supported_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["sglang"] == [f"sglang=={server_args.VERSION}"]


def test_missing_sglang_or_plugin_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(InputError, match=r'missing.*pip install "\.\[sglang\]"'):
        server_args.check_install()
    write_dist_info(tmp_path, "sglang", f"{server_args.VERSION}+cu130")
    (tmp_path / "more").mkdir()
    sys.path = [str(tmp_path / "more"), str(tmp_path) + "/"]  # by another name: listings are cached
    with pytest.raises(InputError, match="cannot find d3gen's plugin"):
        server_args.check_install()


def test_generate_rejects_another_version_and_writes_nothing(tmp_path):
    write_dist_info(tmp_path, "sglang", "0.5.6")
    job = ["--model", "demo", "--data", "demo:test", "--out", tmp_path / "run", "--engine", "sglang"]
    result = d3gen("generate", *job, status=2, env={"PYTHONPATH": str(tmp_path)})
    assert f"SGLang {server_args.VERSION} only, and 0.5.6 is installed" in result.stderr
    assert not (tmp_path / "run").exists()


def test_idle_plugin_imports_nothing_heavy():
    code = (
        "import sys, d3gen.engine.sglang.plugin as plugin; plugin.register();"
        "sys.exit(bool({'torch', 'sglang', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_uneven_tensor_parallel_split_is_rejected():
    with pytest.raises(InputError, match="divide only among 1, 2, 4, 8, 16 GPUs"):
        server_args.check_settings(read_shape("llada2-mini"), DECODING, tensor_parallel=3)


def test_each_worker_gets_its_own_gpus(four_gpus):
    second = build_server_args(tensor_parallel=2, local_rank=1)
    assert (second.options["base_gpu_id"], second.gpu_uuids) == (2, ["gpu-2", "gpu-3"])
    assert build_server_args(device="cuda:3").gpu_uuids == ["gpu-3"]


def test_memory_is_reserved_for_the_logits_of_a_whole_batch(four_gpus):
    result = build_server_args()
    logits = result.batch_size * 32 * 157184 * 4
    assert logits < (1 - result.options["mem_fraction_static"]) * (80 << 30) < 40 << 30


def test_flash_needs_four_gpus(four_gpus, tmp_path):
    sizes = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
    sizes |= {"intermediate_size": 9216, "moe_intermediate_size": 1024}
    (flash := tmp_path / "config.json").write_text(json.dumps(read_shape("llada2-mini").config | sizes))
    with pytest.raises(InputError, match="raise tensor_parallel"):
        build_server_args(str(flash), tensor_parallel=2)
    assert build_server_args(str(flash), tensor_parallel=4).batch_size > 100


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensor_parallel": 4, "local_rank": 1}, "4 are visible"),
        ({"device": "cuda:0", "local_rank": 1}, "cannot share cuda:0"),
        ({"dtype": "float32"}, "bfloat16 or float16"),
        ({"batch_size": 4096}, "would fit"),
        ({"device": "cpu"}, "needs an NVIDIA GPU"),
    ],
)
def test_invalid_server_args_are_rejected(four_gpus, monkeypatch, changes, message):
    monkeypatch.delenv("SGLANG_USE_CPU_ENGINE", raising=False)
    with pytest.raises(InputError, match=message):
        build_server_args(**changes)


def test_model_directory_has_no_code(tmp_path):
    checkpoint = Checkpoint.open(GOLDEN / "llada2")
    write_model_directory(checkpoint, 32, tmp_path / "staged")
    (weights,) = (path for path in (tmp_path / "staged").iterdir() if path.name != "config.json")
    assert weights.resolve() == (GOLDEN / "llada2/model.safetensors").resolve()
    assert "auto_map" in checkpoint.config
    assert "auto_map" not in (tmp_path / "staged/config.json").read_text()


def test_failed_start_reports_its_cause_and_cleans_up(tmp_path, monkeypatch):
    (tmp_path / "sglang.py").write_text("raise ImportError('libcudart.so.13 is missing')")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    monkeypatch.setattr(server_args, "check_install", lambda: None)
    with pytest.raises(Stopped, match=r"SGLang failed: ImportError: libcudart\.so\.13 is missing"):
        engine.SglangEngine.load(GOLDEN / "llada2", DECODING, device="cpu")
    assert not list(scratch.iterdir())
