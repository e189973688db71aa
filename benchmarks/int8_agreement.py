"""How often INT8 and bf16 agree with fp32, on real pretrained weights run through d3gen's layers.

    python benchmarks/int8_agreement.py gsm8k_test.jsonl [--problems 12]

The model is a small Llama with real activation outliers. It reads each question and worked answer with causal
attention, and every position counts.
"""

import argparse
import json
from itertools import islice
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoTokenizer

from d3gen.kernels.backend import select_backend
from d3gen.models.config import ModelConfig, parse_common_fields
from d3gen.models.registry import Architecture
from d3gen.models.sdar import SDAR
from d3gen.models.weight_mapping import get_weight_mappings
from d3gen.models.weights import create_empty_network
from d3gen.utils.devices import choose_device


def load_llama(directory, device, dtype, quantization):
    """Llama's tensors have SDAR's names, without QK-norm."""
    config, tensors = (
        json.loads((directory / "config.json").read_text()),
        load_file(directory / "model.safetensors"),
    )
    model_config = ModelConfig(**parse_common_fields(config), qk_norm=False)
    mappings = get_weight_mappings(Architecture(config, SDAR, model_config))

    def load_state(state):
        for name, mapping in mappings.items():
            if mapping.parameter in state:
                state[mapping.parameter][mapping.selection].copy_(tensors[name])

    return create_empty_network(model_config, device, dtype, load_state, quantization)


def compute_causal_attention(layer_index, *qkv):
    heads_first = (x.transpose(0, 1) for x in qkv)
    return scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(0, 1)


def compute_log_probabilities(network, sequences):
    kernels, outputs = select_backend("auto", network.device, network.dtype, fused=True), []
    for input_ids in sequences:
        positions = torch.arange(len(input_ids), device=network.device)
        hidden_states = network(input_ids, positions, compute_causal_attention, kernels=kernels)
        outputs.append(network.compute_logits(hidden_states, kernels).float().log_softmax(-1))
    return torch.cat(outputs)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="JSON Lines with question and answer")
    parser.add_argument("--problems", type=int, default=12)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id")
    options = parser.parse_args()

    directory = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"]))
    tokenizer, device, sequences = AutoTokenizer.from_pretrained(directory), choose_device(None), []
    with options.data.open() as file:
        for row in map(json.loads, islice(file, options.problems)):
            turns = [
                {"role": "user", "content": row["question"]},
                {"role": "assistant", "content": row["answer"]},
            ]
            sequences.append(torch.tensor(tokenizer.apply_chat_template(turns)["input_ids"], device=device))

    expected = compute_log_probabilities(load_llama(directory, device, torch.float32, None), sequences)
    targets = torch.cat([input_ids.roll(-1) for input_ids in sequences])
    accuracy = (expected.argmax(1) == targets).float().mean()
    print(f"{len(expected)} positions on {device}; fp32 predicts {accuracy:.1%} of the next tokens")
    print(f"{'':16}{'top-1 agreement':>16}{'KL':>8}{'confidence error':>18}")
    for dtype, quantization in [(torch.bfloat16, None), (torch.bfloat16, "int8"), (torch.float32, "int8")]:
        actual = compute_log_probabilities(load_llama(directory, device, dtype, quantization), sequences)
        agreement = (actual.argmax(1) == expected.argmax(1)).float().mean()
        divergence = (expected.exp() * (expected - actual)).sum(1).mean()
        confidence_error = (actual.amax(1).exp() - expected.amax(1).exp()).abs().mean()
        label = f"{str(dtype).removeprefix('torch.')} {quantization or ''}"
        print(f"{label:16}{agreement:16.1%}{divergence:8.4f}{confidence_error:18.4f}", flush=True)


if __name__ == "__main__":
    main()
