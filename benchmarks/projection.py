"""Counts the FLOPs and bytes of one output token of LLaDA2.0-mini, and projects tokens/s from them.

    python benchmarks/projection.py

Nothing here is timed. The one fitted constant, the GEMMs' fraction of the peak rate, makes the
unfused H100 figure equal the measured one. Time is GEMM FLOPs at that rate, plus the bytes that the other
kernels move, plus a fixed part.
"""

from dataclasses import replace

from d3gen.bench.flops import count_flops, count_tokens
from d3gen.bench.workload import create_decoding, create_requests, read_shape

MEASURED_H100_TOKENS_PER_S = 16_994
# Attention, which INT8 leaves alone, and the host, as measured fractions of that run.
ATTENTION_FRACTION, HOST_FRACTION = 0.04, 0.02
# NVIDIA's dense bf16 FLOP/s, and 90% of the memory bandwidth, for the 80 GB SXM boards.
GPUS = {"H100": (989e12, 0.9 * 3.35e12), "A100": (312e12, 0.9 * 2.04e12)}
INT8_SPEEDUPS = 1.5, 1.9  # of a GEMM over bf16; the tensor cores' own ratio is 2


def count_layer_bytes(config, variant):
    """What the kernels between the GEMMs read and write, for one token in an MoE layer."""
    hidden, top_k, intermediate = config.hidden_size, config.router.top_k, config.moe_intermediate_size
    query, key = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    norms = 2 * 4 * hidden  # two, each with two inputs and two outputs
    rope_and_cache = 2 * (query + 2 * key)
    expert_sum = (top_k + 1) * hidden
    if variant == "unfused":  # the keys' second copy, the shared expert's SwiGLU, and the sum's output
        return 2 * (norms + rope_and_cache + 2 * key + 3 * intermediate + expert_sum + hidden)
    fused = 2 * (norms + rope_and_cache + expert_sum - hidden)
    # The norms write as many bytes as before in all. Attention's and SwiGLU's outputs take a second pass.
    return fused + (3 * (query + (top_k + 1) * intermediate) if variant == "int8" else 0)


def main():
    architecture = read_shape("llada2-mini")
    config, decoding = architecture.model_config, create_decoding(architecture)
    requests = create_requests(decoding, 3072)
    counts, num_outputs = count_tokens(requests, decoding), sum(request.gen_length for request in requests)
    flops = count_flops(config, replace(counts, num_attention_pairs=0)) / num_outputs

    def count_bytes(variant):
        layers = counts.num_tokens * config.num_layers * count_layer_bytes(config, variant)
        return (layers + counts.num_logits * 2 * config.vocab_size) / num_outputs

    measured, (h100_peak, h100_bandwidth) = 1 / MEASURED_H100_TOKENS_PER_S, GPUS["H100"]
    gemm_seconds = (
        measured * (1 - ATTENTION_FRACTION - HOST_FRACTION) - count_bytes("unfused") / h100_bandwidth
    )
    efficiency = flops / gemm_seconds / h100_peak
    print(f"{flops / 1e9:.1f} GFLOP of GEMMs per output token, at {efficiency:.0%} of the peak rate")
    for variant in ("unfused", "fused", "int8"):
        line = f"{variant:8}{count_bytes(variant) / 1e6:6.1f} MB"
        for name, (peak, bandwidth) in GPUS.items():
            other_seconds = count_bytes(variant) / bandwidth
            other_seconds += measured * (ATTENTION_FRACTION * h100_peak / peak + HOST_FRACTION)
            speedups = INT8_SPEEDUPS if variant == "int8" else [1]
            rates = (1 / (flops / (efficiency * peak * speedup) + other_seconds) for speedup in speedups)
            line += f"   {name} " + " to ".join(f"{rate:,.0f}" for rate in rates)
        print(line)


if __name__ == "__main__":
    main()
