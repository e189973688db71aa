"""`d3gen doctor`: the smoke test on the real demo teacher, and the other checks on mocked GPUs and disks."""

import json
import re
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import d3gen
from typer.testing import CliRunner

from d3gen.answers import symbolic_client
from d3gen.cli import build_app
from d3gen.doctor import runner, system_checks
from d3gen.doctor.results import Completion, SmokeTestResult, format_result
from d3gen.engine.engine import Engine
from d3gen.errors import D3genError, InputError
from d3gen.kernels.validation import KernelError
from d3gen.models.checkpoint import Checkpoint
from d3gen.power.nvml import Sensor
from d3gen.utils import devices

GIB = 2**30


def run_doctor(*arguments):
    return CliRunner().invoke(build_app(("doctor",)), ["doctor", *map(str, arguments)])


def get_problems(result):
    assert type(result.exception) is D3genError
    report = json.loads(result.stdout)
    assert not report["ok"]
    return {check["topic"]: check for check in report["findings"] if check["status"] == "problem"}


def test_demo_teacher_passes_with_its_outputs_shown_and_nothing_is_written(tmp_path):
    output = d3gen("doctor", "--model", "demo", "--device", "cpu", "--out", tmp_path / "a" / "run").stdout
    for expected in (
        "Special ids: mask",
        "<|mask|>",
        "First prompt",
        "\n8. ",
        r"\boxed{",
        "finish eos",
        "of 8 correct",
    ):
        assert expected in output
    topics = [line.split()[1] for line in output.splitlines() if line.startswith(("ok ", "warning "))]
    assert topics == ["software", "disk", "checker", "device", "memory", "kernels", "decoding"]
    assert list(tmp_path.iterdir()) == []


def test_without_a_model_nothing_is_decoded():
    report = json.loads(run_doctor("--device", "cpu", "--json").stdout)
    assert (report["ok"], report["trial"], report["findings"][-1]["found"]) == (
        True,
        None,
        "reference PyTorch",
    )


def test_auto_reports_reference_kernels_on_a_gpu_that_triton_does_not_support(monkeypatch):
    engine = Engine.load("demo", "cpu")
    monkeypatch.setattr(Engine, "load", lambda *args, **kwargs: engine)
    monkeypatch.setattr(runner, "choose_device", lambda *args: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    result = json.loads(run_doctor("--json").stdout)["findings"][-1]
    assert (result["topic"], result["found"]) == ("kernels", "reference PyTorch")


def test_answers_that_do_not_end_are_a_problem_with_advice():
    result = run_doctor("--model", "demo", "--device", "cpu", "--gen-length", 8, "--json")
    assert "--gen-length" in get_problems(result)["decoding"]["advice"]
    assert [completion["finish"] for completion in json.loads(result.stdout)["trial"]["decodes"]] == [
        "length"
    ] * 8


def test_model_that_does_not_fit_is_not_loaded(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    monkeypatch.delattr(Engine, "load")
    assert (
        "the weights take"
        in get_problems(run_doctor("--model", "demo", "--device", "cpu", "--json"))["memory"]["found"]
    )


def test_gpus_that_torch_cannot_use_are_a_problem(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "_diagnose_unusable_gpus", lambda: "the driver is too old")
    assert "the driver is too old" in get_problems(run_doctor("--json"))["device"]["found"]


def test_incorrect_kernel_is_a_problem(monkeypatch):
    def load(*arguments, **options):
        raise KernelError("paged_attention", "differs from its reference")

    monkeypatch.setattr(Engine, "load", load)
    assert "--kernels plain" in get_problems(run_doctor("--device", "cpu", "--json"))["kernels"]["found"]


@pytest.mark.parametrize(
    "arguments", [["--model", "/no/such/model"], ["--device", "tpu7"], ["--dtype", "int4"]]
)
def test_bad_flags_are_bad_input(arguments):
    assert isinstance(run_doctor(*arguments).exception, InputError)


@pytest.mark.parametrize(
    ("major", "free", "status", "advice"),
    [(8, 79, "ok", ""), (9, 30, "warning", "Something else"), (7, 79, "warning", "--kernels plain")],
)
def test_gpu_status(monkeypatch, major, free, status, advice):
    properties = SimpleNamespace(name="GPU", major=major, minor=0, uuid="abc")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GIB, 80 * GIB))
    monkeypatch.setattr(Sensor, "read_watts", lambda sensor: {"GPU-abc": 61.0}[sensor.uuid])
    monkeypatch.setattr(Sensor, "read_counter_joules", lambda sensor: None)
    gpu, nvml = system_checks.check_gpu(torch.device("cuda", 3))
    assert (gpu.topic, gpu.status) == ("GPU 3", status)
    assert f"{free}.0 GiB free of 80.0 GiB" in gpu.message
    assert advice in (gpu.advice or "")
    assert nvml.message == "61 W; energy from the integral of power"


def test_gpu_that_cannot_be_opened(monkeypatch):
    def busy(device):
        raise RuntimeError("CUDA error: device busy\nCompile with...")

    monkeypatch.setattr(torch.cuda, "get_device_properties", busy)
    [result] = system_checks.check_gpu(torch.device("cuda", 0))
    assert (result.status, result.message) == ("problem", "cannot be opened: CUDA error: device busy")


def test_missing_sensor_is_a_warning_and_never_zero_watts():
    result = system_checks.check_sensor("NVML 0", "GPU-that-no-machine-has")
    assert (result.status, result.message) == ("warning", "no power or energy reading")


def test_disks(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert system_checks.check_disk(tmp_path / "file" / "run").status == "problem"
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert system_checks.check_disk(tmp_path / "run").status == "warning"

    complete = Checkpoint.open("demo")
    shutil.copy(complete.directory / "config.json", tmp_path)
    assert system_checks.check_download(complete).status == "ok"
    assert system_checks.check_download(Checkpoint.open(tmp_path, weights=False)).status == "problem"


def test_verifier_that_cannot_start_is_a_problem(monkeypatch):
    monkeypatch.setattr(symbolic_client, "_server", None)
    monkeypatch.setattr("sys.executable", "false")
    assert system_checks.check_verifier().status == "problem"


def test_models_text_stays_text():
    text = "\x1b[2J[red]\nok       decoding  8 of 8 correct"
    completion = Completion("question", text, "eos", 1, 1, text, "1", "wrong")
    output = format_result(SmokeTestResult(text, [5], 1, [2], {1: "<m>", 2: "<e>"}, [completion], 0.0, 1.0))
    assert "\x1b" not in output
    assert r"\x1b[2J[red]" in output
    assert "\nok" not in output


def test_int8_is_compared_with_the_unquantized_model_on_the_same_states():
    result = run_doctor("--model", "demo", "--quantization", "int8", "--gen-length", 96, "--json")
    [check] = [check for check in json.loads(result.stdout)["findings"] if check["topic"] == "int8"]
    agreement, error = map(float, re.search(r"agreement ([\d.]+)%.* error ([\d.]+)", check["found"]).groups())
    assert check["status"] == "ok" and 95 < agreement < 100 and 0 < error < 0.02
