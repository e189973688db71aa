import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from d3gen.errors import InputError
from d3gen.kernels.backend import CPU_BACKEND, select_backend, select_decoding_backend

CPU, CUDA = torch.device("cpu"), torch.device("cuda")

pytest.importorskip("triton")


def test_triton_kernels_match_reference_on_gpu_or_interpreter():
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            *Path(__file__).parent.glob("device_checks*.py"),
        ],
        env=os.environ | {"TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_cpu_gets_cpu_backend_and_rejects_triton():
    assert select_backend("auto", CPU, torch.float32) is CPU_BACKEND
    with pytest.raises(InputError, match="need a CUDA device"):
        select_backend("triton", CPU, torch.float32)
    with pytest.raises(InputError, match="auto, plain or triton"):
        select_backend("tritn", CPU, torch.float32)


def test_fused_kernels_are_opt_in_and_deterministic_needs_them(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    for options, is_fused in [((None, False), False), (("int8", False), True), ((None, True), True)]:
        assert bool(select_decoding_backend("auto", CUDA, torch.bfloat16, *options).gated_linear) == is_fused
    with pytest.raises(InputError, match="deterministic needs the Triton kernels"):
        select_decoding_backend("auto", CPU, torch.float32, None, True)


@pytest.mark.parametrize(("capability", "uses_triton"), [((7, 5), False), ((8, 0), True), ((12, 0), True)])
def test_auto_selects_triton_from_compute_capability_8(monkeypatch, capability, uses_triton):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert select_backend("auto", CUDA, torch.float16).uses_triton == uses_triton
