"""Compiles the kernels of a step for GPUs that are absent. With -s it prints their resources.

The step runs on the meta device, which fails on any synchronization. Only Triton's driver is replaced, so
each kernel is specialised on its real arguments by Triton's own launch code.
"""

import re
import subprocess
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from shapes import ODD_CONFIG

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from d3gen import Decoding, Engine
from d3gen.bench.workload import read_shape
from d3gen.engine.model_runner import ModelRunner
from d3gen.kernels.triton.backend import create_triton_backend
from d3gen.kernels.validation import TOKEN_COUNTS
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.registry import Architecture
from d3gen.models.weights import create_empty_network
from d3gen.records import Request

MINI = read_shape("llada2-mini")
SIZES = [(num_tokens // 32 or 1, 5) for num_tokens in (256, *TOKEN_COUNTS)]  # (sequences, prompt length)
SHARED_KIB = {80: 163, 86: 99, 90: 227}  # per program
# Layers repeat the same launches: a dense one, an MoE layer, and a last one that runs on fewer tokens.
SHALLOW = replace(MINI, model_config=replace(MINI.model_config, num_layers=3))
MAX_SPILLED_BYTES = 128  # a few pointers; a spilled accumulator takes over 500
TENSOR_CORE_KERNELS = {"_paged_attention_kernel", "_gemm_kernel"}


class Compiled(NamedTuple):
    name: str
    warps: int
    shared: int  # bytes
    registers: int
    spilled: int  # bytes of stack and local memory
    ptx: str


class Queued(Exception):
    """The step is all queued. Its read-back cannot run on the meta device."""


def queue_first_step(engine, sequences, prompt_length, block_length):
    stream = engine.open(Decoding(mask_id=1, eos_ids=[2], block_length=block_length))
    for row in range(sequences):
        stream.submit(Request([3] * prompt_length, 0.1 * (row % 2), (row, 0, 0)))

    def queue(runner, batch, rule):
        runner.launch_step(batch, rule)
        raise Queued

    with patch.object(ModelRunner, "execute_step", queue), pytest.raises(Queued):
        stream.step()


def compile_launches(capability, work):
    """Each distinct kernel that work() launches."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps one cache of kernels for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    launched, run = {}, JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        assert grid[0] < 2**31 and all(side < 2**16 for side in grid[1:])
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        launched[kernel.hash] = kernel

    with (
        patch("triton.runtime.jit.driver", SimpleNamespace(active=driver)),
        patch.object(JITFunction, "run", compile_only),
    ):
        work()
    return [read_resources(kernel) for kernel in launched.values()]


def read_resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack, local = map(int, re.search(r"REG:(\d+) STACK:(\d+) .*LOCAL:(\d+)", usage).groups())
    metadata = kernel.metadata
    return Compiled(
        kernel.name, metadata.num_warps, metadata.shared, registers, stack + local, kernel.asm["ptx"]
    )


def compile_steps(
    capability,
    sizes=SIZES,
    architecture=MINI,
    dtype=torch.bfloat16,
    block_length=32,
    quantization=None,
    fused=True,
):
    kernels = create_triton_backend(capability // 10, dtype, fused)
    network = create_empty_network(architecture.model_config, "meta", dtype, quantization=quantization)
    engine = Engine(network, architecture.family, kernels, batch_size=1024, cache_tokens=1 << 20)
    return compile_launches(
        capability, lambda: [queue_first_step(engine, *size, block_length) for size in sizes]
    )


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma.mma_async")])
def test_full_size_step_fits_the_gpu_and_validation_compiles_every_kernel(
    capability, instruction, quantization
):
    kernels = compile_steps(capability, architecture=SHALLOW, quantization=quantization)
    for kernel in kernels:
        print(f"sm_{capability}", *kernel[:-1])
        assert kernel.shared <= SHARED_KIB[capability] * 1024, kernel.name
        assert kernel.spilled <= MAX_SPILLED_BYTES, kernel.name
        if kernel.name in TENSOR_CORE_KERNELS:
            assert "cp.async" in kernel.ptx and "mma" in kernel.ptx, kernel.name
    assert {kernel.name for kernel in kernels if instruction in kernel.ptx} >= TENSOR_CORE_KERNELS
    assert any("cp.async.bulk.tensor" in kernel.ptx for kernel in kernels) == (capability == 90)
    assert any(".s8.s8" in kernel.ptx for kernel in kernels) == bool(quantization)

    others = compile_steps(
        capability, [(1, 31), (3, 17), (17, 259), (333, 1), (1024, 40)], MINI, quantization=quantization
    )
    assert {kernel.ptx for kernel in others} <= {kernel.ptx for kernel in kernels}


# Dream-7B's and SDAR-30B-A3B's sizes are reported by third parties: no released config was available.
QWEN_SIZES = read_shape("sdar-8b").config
OTHER_TEACHERS = {
    "llada": {**read_shape("llada-8b").config, "n_layers": 2},
    "dream": {
        **QWEN_SIZES, "model_type": "Dream", "num_hidden_layers": 2, "hidden_size": 3584,
        "num_attention_heads": 28, "num_key_value_heads": 4, "intermediate_size": 18944, "vocab_size": 152064,
    },
    "sdar_moe": {
        **QWEN_SIZES, "model_type": "sdar_moe", "num_hidden_layers": 2, "hidden_size": 2048,
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}  # fmt: skip


@pytest.mark.parametrize(("capability", "quantization"), [(80, "int8"), (90, None)])
@pytest.mark.parametrize("family", OTHER_TEACHERS)
def test_other_teachers_compile_at_full_size(family, capability, quantization, monkeypatch):
    monkeypatch.setattr("d3gen.engine.engine.get_free_bytes", lambda *_: 40 << 30)
    architecture = Architecture.from_config(OTHER_TEACHERS[family])
    block_length = architecture.family.block_length
    kernels = compile_steps(
        capability, [(16, 100)], architecture, block_length=block_length, quantization=quantization
    )
    attention = "_paged_attention_kernel" if family == "sdar_moe" else "_varlen_attention_kernel"
    assert {kernel.name for kernel in kernels if "mma" in kernel.ptx} >= {attention, "_gemm_kernel"}
    for kernel in kernels:
        assert kernel.shared <= SHARED_KIB[capability] * 1024, kernel[:-1]
        assert kernel.spilled <= MAX_SPILLED_BYTES, kernel[:-1]


@pytest.mark.parametrize("capability", [80, 90])
def test_unfused_step_fits_the_gpu(capability):
    kernels = compile_steps(capability, architecture=SHALLOW, fused=False)
    assert "_grouped_gemm_kernel" in {kernel.name for kernel in kernels}
    for kernel in kernels:
        assert kernel.shared <= SHARED_KIB[capability] * 1024 and kernel.spilled == 0, kernel[:-1]


def test_demo_teacher_compiles():
    kernels = compile_steps(90, [(2, 5)], Checkpoint.open("demo"))
    assert {kernel.name for kernel in kernels} > TENSOR_CORE_KERNELS


def test_fp32_fits_any_gpu_and_is_not_rounded_to_tf32():
    kernels = compile_steps(80, [(1, 5)], Architecture.from_config(ODD_CONFIG), torch.float32, block_length=7)
    assert {kernel.name for kernel in kernels} > TENSOR_CORE_KERNELS
    for kernel in kernels:
        assert kernel.shared <= min(SHARED_KIB.values()) * 1024, kernel.name
        assert "mma." not in kernel.ptx, kernel.name


@pytest.mark.parametrize(("n", "k"), [(1024, 2048), (16, 2048)])
def test_training_grouped_gemm_fits_the_a100(n, k):
    from d3gen.training.grouped_gemm import GroupedLinear

    x, weight = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for shape in ((80_000, k), (256, n, k))
    )
    offsets = torch.empty(256, dtype=torch.int32, device="meta")
    kernels = compile_launches(80, lambda: GroupedLinear.apply(x, weight, offsets).sum().backward())
    assert len(kernels) == 3
    for kernel in kernels:
        print("sm_80", *kernel[:-1])
        assert kernel.shared <= SHARED_KIB[80] * 1024 and kernel.spilled <= MAX_SPILLED_BYTES
        assert "mma.sync" in kernel.ptx
