"""One LoRA update in d3gen and in transformers' Glm4MoeForCausalLM with PEFT, on the same weights and tokens.

python benchmarks/training_step.py d3gen:16:256+profile peer:8:256
"""

import argparse
import copy
import gc
import os
import time
import traceback

import torch
from peft import LoraConfig, inject_adapter_in_model
from reference_model import convert_to_glm4_moe
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from d3gen.bench import training_step as bench
from d3gen.bench.workload import read_shape
from d3gen.models.weight_mapping import get_weight_mappings
from d3gen.models.weights import create_random_network
from d3gen.training.attention import create_dense_mask
from d3gen.training.lora import add_adapters
from d3gen.training.objective import Objective, compute_loss
from d3gen.utils.devices import choose_device, choose_dtype

PEAK_TFLOPS = {"H100": 989, "H200": 989, "A100": 312}  # NVIDIA's dense bf16 figures for the SXM boards


class PeerObjective(nn.Module):
    """Each sequence is one padded row with a 4-D mask. The head and the loss are d3gen's chunked ones."""

    def __init__(self, network, architecture, rank, include_experts):
        super().__init__()
        state, tensors = network.state_dict(), {}
        for name, mapping in get_weight_mappings(architecture).items():
            if mapping.expert is None:
                tensors[name] = state[mapping.parameter][mapping.selection]
            else:  # transformers stacks the experts as d3gen does
                tensors["model." + mapping.parameter.replace("mlp.", "mlp.experts.")] = state[
                    mapping.parameter
                ]
        self.model = convert_to_glm4_moe(architecture.config, tensors, network.device).train()
        self.model.set_experts_implementation("grouped_mm")
        modules = [name for name, module in self.model.model.named_modules() if isinstance(module, nn.Linear)]
        parameters = ["experts.gate_up_proj", "experts.down_proj"] if include_experts else []
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=modules, target_parameters=parameters)
        self.model.requires_grad_(False)
        inject_adapter_in_model(config, self.model.model)
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()

    def forward(self, input_ids, positions, key_ranges, segment_lengths, scored_indices, labels, copies):
        seq_lengths = [sum(segments) for segments in segment_lengths]
        indices = torch.arange(len(input_ids), device=input_ids.device).split(seq_lengths)
        dense_masks = map(create_dense_mask, key_ranges.split(seq_lengths, 1), indices)
        width = max(seq_lengths)
        mask = torch.eye(width, dtype=torch.bool, device=input_ids.device).repeat(len(seq_lengths), 1, 1, 1)
        for row, dense_mask in zip(mask, dense_masks, strict=True):
            row[0, : len(dense_mask), : len(dense_mask)] = dense_mask
        input_ids, positions = (pad_sequence(x.split(seq_lengths), True) for x in (input_ids, positions))
        outputs = self.model.model(input_ids, mask, positions, use_cache=False).last_hidden_state
        hidden_states = torch.cat([row[:length] for row, length in zip(outputs, seq_lengths, strict=True)])
        return {
            "loss": compute_loss(self.model.lm_head, hidden_states[scored_indices], labels, copies, 1.0, 0.5)
        }


def share_weights(network):
    """A copy of the modules with the same weight tensors, so that each variant can add its own adapters."""
    return copy.deepcopy(
        network, {id(tensor): tensor for tensor in [*network.parameters(), *network.buffers()]}
    )


def print_profile(update, batch):
    with torch.profiler.profile() as profiler:
        update(batch).item()
    kernels = [event for event in profiler.key_averages() if event.device_type.name == "CUDA"]
    print(
        f"  {sum(k.count for k in kernels)} kernels, {sum(k.device_time_total for k in kernels) / 1e3:.1f} ms"
    )
    for kernel in sorted(kernels, key=lambda kernel: -kernel.device_time_total)[:32]:
        print(f"  {kernel.device_time_total / 1e3:6.1f} ms {kernel.count:4} {kernel.key[:110]}")


def measure_variant(base, architecture, variant, options):
    """`variant` is implementation:batch size:rank, with +experts or +a100 after it."""
    description, *flags = variant.split("+")
    implementation, batch_size, rank = description.split(":")
    os.environ["D3GEN_AS_A100"] = str(int("a100" in flags))
    network = share_weights(base)
    add_adapters(network, int(rank), int(rank), "experts" in flags)
    if implementation == "peer":
        model = PeerObjective(base, architecture, int(rank), "experts" in flags)
    else:
        model = Objective(network, entropy_weight=1.0)
    batches = bench.create_batches(base.config.vocab_size, int(batch_size), options.steps, base.device)
    update = bench.create_update(model, base.device, base.dtype == torch.bfloat16)
    start_time = time.perf_counter()
    first_loss = update(batches[0]).item()
    first_seconds = time.perf_counter() - start_time
    seconds, peak_bytes = bench.time_updates(update, batches)
    tflops = sum(bench.count_lora_flops(network, batch) for batch in batches) / len(batches) / seconds / 1e12
    num_tokens = sum(len(batch["input_ids"]) for batch in batches) / len(batches)
    line = f"{variant}: {seconds * 1e3:.1f} ms, {int(batch_size) / seconds:.2f} seq/s, {tflops:.3g} TFLOP/s"
    if base.device.type == "cuda":
        peaks = [peak for name, peak in PEAK_TFLOPS.items() if name in torch.cuda.get_device_name()]
        line += (
            "".join(f", MFU {tflops / peak:.1%}" for peak in peaks) + f", peak {peak_bytes / 2**30:.1f} GiB"
        )
    print(
        f"{line}; {num_tokens:.0f} tokens; first loss {first_loss:.4f} in {first_seconds:.1f} s", flush=True
    )
    if "profile" in flags:
        print_profile(update, batches[-1])
    if "nosync" in flags:
        torch.cuda.set_sync_debug_mode("error")
        try:
            update(batches[-1])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        print("  no host synchronization")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "variants",
        nargs="+",
        help="d3gen:BATCH:RANK or peer:BATCH:RANK, then any of +experts +a100 +profile +nosync",
    )
    parser.add_argument("--shape", default="llada2-mini")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    architecture, device = read_shape(options.shape), choose_device(None)
    base = create_random_network(architecture.model_config, device, choose_dtype(None, device))
    for variant in options.variants:
        try:
            measure_variant(base, architecture, variant, options)
        except Exception:  # the other variants still run, after an out-of-memory error for one
            print(f"{variant}: FAILED\n{traceback.format_exc(-6)[-1800:]}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
