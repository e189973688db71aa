"""Full-attention decoding beside transformers' Llama, decoded as d3LLM does it.

    python benchmarks/full_attention_peer.py [--requests 5] [--steps 4]

The peer decodes one sequence at a time, computes every position's logits, and always fills the whole canvas.
Both get the same random weights, the job's prompts and a canvas of 512. Random weights write no stop token,
so d3gen is timed twice: on the whole canvas, and ending at the block that holds each answer's length.
"""

import argparse
import time
from dataclasses import replace
from unittest.mock import patch

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from d3gen import Engine
from d3gen.bench.workload import create_decoding, create_network, create_requests, read_shape
from d3gen.engine.interface import decode_all
from d3gen.engine.sequence_state import SequenceTable
from d3gen.kernels.backend import select_backend
from d3gen.models.dream import DREAM
from d3gen.models.registry import Architecture
from d3gen.models.weight_mapping import get_weight_mappings
from d3gen.utils.devices import choose_device, choose_dtype

# LLaDA-8B with every width divided by 16, which keeps each part's fraction of the weights.
CPU_WIDTHS = {"d_model": 256, "n_heads": 2, "n_kv_heads": 2, "mlp_hidden_size": 768, "embedding_size": 7904}


def create_llama(network, architecture):
    config = network.config
    llama = LlamaForCausalLM._from_config(
        LlamaConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_hidden_layers=config.num_layers,
            num_attention_heads=config.num_heads,
            rms_norm_eps=config.rms_norm_eps,
            rope_parameters={"rope_type": "default", "rope_theta": config.rope_theta},
            is_causal=False,
        ),
    )
    state = network.state_dict()
    mappings = get_weight_mappings(replace(architecture, family=DREAM))  # whose tensor names are Llama's
    tensors = {name: state[mapping.parameter][mapping.selection] for name, mapping in mappings.items()}
    llama.load_state_dict(tensors, assign=True)
    return llama.to(network.device).eval()


@torch.inference_mode()
def decode_with_llama(llama, request, decoding):
    prompt_length, length = len(request.prompt_ids), decoding.block_length
    canvas = torch.tensor(request.prompt_ids + [decoding.mask_id] * decoding.gen_length, device=llama.device)
    quotient, remainder = divmod(length, decoding.steps)
    for start in range(prompt_length, len(canvas), length):
        block = canvas[start : start + length]
        for step in range(decoding.steps):
            logits = llama(canvas[None], use_cache=False).logits[0, start : start + length]
            probabilities = logits.float().softmax(-1)
            probabilities[:, decoding.mask_id] = 0
            confidence, candidates = probabilities.max(-1)
            selected = confidence.where(block == decoding.mask_id, -1).topk(quotient + (step < remainder))[1]
            block[selected] = candidates[selected]
    return canvas[prompt_length:].tolist()


def end_at_answer_lengths(requests):
    """Treats the block that holds a request's `gen_length` as if it had a stop token."""
    store_blocks = SequenceTable._store_blocks

    def store_and_stop(table, seq_indices, blocks):
        originals = (requests[table._requests[index].key[0]] for index in seq_indices)
        ends = [len(request.prompt_ids) + request.gen_length for request in originals]
        return store_blocks(table, seq_indices, blocks) | (blocks.start + blocks.tokens.shape[1] >= ends)

    return patch.object(SequenceTable, "_store_blocks", store_and_stop)


def time_decoder(label, decode):
    start, start_cpu = time.perf_counter(), time.process_time()
    outputs = decode()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu
    print(f"{label:<36}{seconds:8.1f} s{cpu_seconds:8.1f} CPU s", flush=True)
    return outputs, seconds, cpu_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--requests", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="per block of 32; each costs the same")
    options = parser.parse_args()

    device, architecture = choose_device(options.device), read_shape("llada-8b")
    if device.type == "cpu":
        architecture = Architecture.from_config({**architecture.config, **CPU_WIDTHS})
    dtype, decoding = choose_dtype(None, device), replace(create_decoding(architecture), steps=options.steps)
    requests = create_requests(decoding, options.requests)
    canvases = [replace(request, gen_length=None) for request in requests]
    network = create_network(architecture, device, dtype)
    llama = create_llama(network, architecture)
    engine = Engine(network, architecture.family, select_backend("auto", device, dtype))

    def decode():
        return [trajectory.output_ids for trajectory in decode_all(engine.open(decoding), canvases)]

    expected, *peer_times = time_decoder(
        "transformers, batch 1", lambda: [decode_with_llama(llama, request, decoding) for request in canvases]
    )
    results = {"whole canvas": time_decoder("d3gen, whole canvas", decode)}
    with end_at_answer_lengths(requests):
        results["the job's lengths"] = time_decoder("d3gen, the job's lengths", decode)
    for label, (outputs, *times) in results.items():
        num_equal = sum(ids == peer_ids[: len(ids)] for ids, peer_ids in zip(outputs, expected, strict=True))
        wall, cpu = (peer / seconds for peer, seconds in zip(peer_times, times, strict=True))
        print(
            f"{label}: {wall:.2f}x ({cpu:.2f}x by CPU time); {num_equal} of {len(outputs)} outputs are equal"
        )


if __name__ == "__main__":
    main()
