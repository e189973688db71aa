"""d3gen beside the public decoders: one process, the same weights, the same requests.

    pip install -e ".[peers]" && python benchmarks/peers.py [--ragged]

It checks that all decode the same tokens, and finds the batched peer's best setting on a short job.
The models are created one after the other from one seed, so that each has the whole of a GPU's memory.
"""

import argparse
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from peer_decoders import decode_in_fixed_batches, run_diffusers_pipeline
from reference_model import convert_to_glm4_moe

from d3gen import Engine
from d3gen.bench.profiler import measure_gemm_rate
from d3gen.bench.workload import create_decoding, create_network, create_requests, read_shape
from d3gen.engine.interface import decode_all
from d3gen.kernels.backend import select_backend
from d3gen.models.weight_mapping import get_weight_mappings
from d3gen.utils.devices import choose_device, choose_dtype


def measure_rate(label, decode, requests):
    start = time.perf_counter()
    outputs = decode(requests)
    speed = sum(map(len, outputs)) / (time.perf_counter() - start)
    print(f"{label:<58}{len(requests):>5} requests {speed:>9,.1f} tokens/s", flush=True)
    return speed, outputs


def limit_lengths(requests, tokens):
    return [replace(request, gen_length=tokens) for request in requests]


def time_d3gen(architecture, device, dtype, quantization, sample, requests):
    """The sample's outputs, then the rate and outputs of the job."""
    network, decoding = (
        create_network(architecture, device, dtype, quantization),
        create_decoding(architecture),
    )
    with closing(
        Engine(network, architecture.family, select_backend("auto", device, dtype, fused=bool(quantization)))
    ) as engine:

        def decode(requests):
            return [trajectory.output_ids for trajectory in decode_all(engine.open(decoding), requests)]

        if engine.device.type == "cuda":
            decode(limit_lengths(requests, 1))  # compiles the kernels, as the probes warm the peers up
        label = f"d3gen, {quantization or 'unquantized'}, batch {engine.batch_size}"
        return decode(sample), *measure_rate(label, decode, requests)


def convert_to_transformers(network, architecture):
    state = network.state_dict()
    tensors = {
        name: state[mapping.parameter][mapping.selection]
        for name, mapping in get_weight_mappings(architecture).items()
    }
    return convert_to_glm4_moe(architecture.config, tensors, network.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", default="cpu")
    parser.add_argument("--device")
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--peer-batches", default="32,64,128")
    parser.add_argument("--peer-experts", default="eager,grouped_mm", help="transformers' implementations")
    parser.add_argument("--quantization", choices=["int8"], help="also time d3gen with this")
    parser.add_argument("--ragged", action="store_true", help="the real job's lengths, not equal ones")
    options = parser.parse_args()

    device = choose_device(options.device)
    dtype = choose_dtype(None, device)
    architecture = read_shape(options.shape)
    decoding = create_decoding(architecture)
    requests = create_requests(decoding, options.requests, equal=not options.ragged)
    sample = limit_lengths(create_requests(decoding, 2, seed=2), 40)
    print(
        f"{device}, {torch.get_num_threads()} threads, {measure_gemm_rate(device, dtype) / 1e9:,.0f} GFLOP/s"
    )

    expected, speed, outputs = time_d3gen(architecture, device, dtype, None, sample, requests)
    if options.quantization:
        time_d3gen(architecture, device, dtype, options.quantization, sample, requests)
    model = convert_to_transformers(create_network(architecture, device, dtype), architecture)

    def decode_with_cache(batch_size, experts, requests):
        model.set_experts_implementation(experts)
        return decode_in_fixed_batches(model, requests, decoding, batch_size)

    def decode_with_diffusers(requests):
        model.set_experts_implementation("grouped_mm")
        return run_diffusers_pipeline(model, requests, decoding)

    implementations = options.peer_experts.split(",")
    for name, decode in [
        ("diffusers", decode_with_diffusers),
        ("transformers", partial(decode_with_cache, 2, implementations[0])),
    ]:
        same = decode(sample) == expected
        print(f"{name} decodes {'the same' if same else 'OTHER'} tokens")
        if not same and dtype == torch.float32:  # in bf16, rounding alone parts them
            raise SystemExit(1)

    settings = list(product(map(int, options.peer_batches.split(",")), implementations))
    # One block after a prompt of one block: all but the prefill is what a full job repeats.
    probe = [replace(request, prompt_ids=request.prompt_ids[:32]) for request in limit_lengths(requests, 32)]
    probes = {
        (size, experts): measure_rate(
            f"  probe: batch {size}, {experts}", partial(decode_with_cache, size, experts), probe[:size]
        )[0]
        for size, experts in settings
    }
    size, experts = max(probes, key=probes.get)

    batch_1_rates = [
        measure_rate("diffusers LLaDA2Pipeline, batch 1, grouped_mm", decode_with_diffusers, requests[:1])[0]
    ]
    for implementation in implementations:
        label = f"transformers with a KV cache, batch 1, {implementation}"
        batch_1_rates.append(
            measure_rate(label, partial(decode_with_cache, 1, implementation), requests[:1])[0]
        )
    label = f"transformers with a KV cache, batch {size}, {experts}"
    batched, peer_outputs = measure_rate(label, partial(decode_with_cache, size, experts), requests)
    num_identical = sum(a == b for a, b in zip(outputs, peer_outputs, strict=True))
    best = max(batched, *batch_1_rates)  # on ragged lengths, padding can put the batch behind
    print(f"d3gen is {speed / best:.2f}x the best peer; {num_identical} of {len(requests)} are identical")


if __name__ == "__main__":
    main()
