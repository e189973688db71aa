"""Times each fused Triton kernel against its reference, on the inputs that a model's forward gives it.

    python benchmarks/kernel_speed.py [--tokens 32,8192] [--shape llada2-mini] [--quantization int8] [--sweep]

It needs a GPU. With TRITON_INTERPRET=1 it runs on a CPU, which shows only that the script works.
"""

import argparse
import timeit
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
import triton
from triton.runtime.errors import OutOfResources

from d3gen.bench.workload import read_shape
from d3gen.engine.memory import run_dummy_forward
from d3gen.kernels import reference
from d3gen.kernels.backend import select_backend
from d3gen.kernels.triton.configs import GemmConfigs, GemmTable, KernelConfig
from d3gen.models.inference import fuse_shared_experts
from d3gen.models.weights import create_random_network

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda"), torch.bfloat16) if ON_GPU else (torch.device("cpu"), torch.float16)
TILE_SHAPES = [(32, 32, 4), (32, 128, 4), (64, 128, 4), (64, 256, 4), (128, 128, 4), (128, 256, 8)]


def measure_milliseconds(operation, inputs):
    if ON_GPU:
        return triton.testing.do_bench(lambda: operation(*inputs), warmup=5, rep=30, return_mode="median")
    return 1000 * timeit.timeit(lambda: operation(*inputs), number=1)


def capture_calls(network, kernels, num_tokens):
    """{(operation, its weight's shape): inputs} of one forward."""
    calls = {}

    def record_call(name, *inputs):
        weight = inputs[3] if name == "fused_experts" else inputs[1] if name.endswith("linear") else None
        calls.setdefault((name, None if weight is None else tuple(weight.shape)), inputs)
        return getattr(kernels, name)(*inputs)

    run_dummy_forward(
        network, replace(kernels, **{name: partial(record_call, name) for name in vars(kernels)}), num_tokens
    )
    return calls


def sweep_gemm(kernel, inputs, is_int8):
    """Prints the three fastest configs."""
    candidates = [
        KernelConfig(block_m, block_n, (64 if block_m > 32 else 128) * (1 + is_int8), num_warps, num_stages)
        for block_m, block_n, num_warps in TILE_SHAPES
        for num_stages in (3, 4)
    ]
    if not ON_GPU or torch.cuda.get_device_capability()[0] >= 9:
        candidates += [
            config._replace(use_tma=True, store_splits=store_splits, programs_per_sm=256 // config.block_n)
            for config in candidates
            for store_splits in (0, 2)
            if config.block_m == 128
        ]
    times = {}
    for config in candidates:
        configs = GemmConfigs(*[GemmTable([config], {0: config})] * 2)
        with suppress(OutOfResources):
            times[config] = measure_milliseconds(partial(kernel, configs=configs), inputs)
    for config in sorted(times, key=times.get)[:3]:
        print(f"{'':48}{times[config]:10.3f}  {config}")


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", default="llada2-mini", help="a shipped shape or a config.json")
    parser.add_argument("--tokens", default="256,8192,32768", help="tokens per forward, at least 256")
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--sweep", action="store_true", help="also print each GEMM's fastest configs")
    options = parser.parse_args()
    config = replace(read_shape(options.shape).model_config, num_layers=2)
    network = create_random_network(config, DEVICE, DTYPE, quantization=options.quantization)
    fuse_shared_experts(network)
    kernels = select_backend("triton", DEVICE, DTYPE, fused=True)

    device_name = torch.cuda.get_device_name() if ON_GPU else "The interpreter: these times mean nothing"
    print(f"{device_name}; torch {torch.__version__}, triton {triton.__version__}")
    print(f"{'tokens':>6}  {'operation':20}{'weight':20}{'Triton ms':>10}{'reference':>10}{'TFLOP/s':>10}")
    for num_tokens in map(int, options.tokens.split(",")):
        for (name, weight_shape), inputs in capture_calls(network, kernels, num_tokens).items():
            kernel = getattr(kernels, name)
            times = [
                measure_milliseconds(operation, inputs) for operation in (kernel, getattr(reference, name))
            ]
            line = f"{len(inputs[0]):6}  {name:20}{weight_shape or ''!s:20}{times[0]:10.3f}{times[1]:10.3f}"
            if weight_shape:
                # The experts' down projection adds half of gate_up's FLOPs.
                num_rows = 1.5 * inputs[1].numel() if name == "fused_experts" else len(inputs[0])
                line += f"{2 * num_rows * weight_shape[-2] * weight_shape[-1] / times[0] / 1e9:10.0f}"
            print(line, flush=True)
            if options.sweep and weight_shape:
                sweep_gemm(kernel, inputs, is_int8=bool(options.quantization))


if __name__ == "__main__":
    main()
