"""The time, FLOP rate and peak memory of one LoRA update of `d3gen distill`, on random sequences."""

import resource
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from d3gen.bench.flops import TokenCounts, count_flops
from d3gen.bench.workload import create_network
from d3gen.models.registry import Architecture
from d3gen.models.transformer import Transformer
from d3gen.training.data import Example, mask_example
from d3gen.training.lora import add_adapters, iterate_adapters
from d3gen.training.objective import Objective
from d3gen.training.packing import Collator
from d3gen.utils.formatting import format_table

type Batch = dict[str, Any]

BLOCK_LENGTH = 32
LORA_RANK = 256


class TrainingPoint(msgspec.Struct):
    batch_size: int
    tokens: int  # packed, per step
    step_seconds: float
    tflops: float  # of model FLOPs
    matmul_share: float
    peak_memory_bytes: int


def create_batches(vocab_size: int, batch_size: int, num_batches: int, device: torch.device) -> list[Batch]:
    """Prompts of 50 to 260 tokens and answers of 100 to 190, like the real job's correct trajectories."""
    rng, collator, batches = np.random.default_rng(0), Collator(BLOCK_LENGTH, vocab_size - 1), []
    for _ in range(num_batches):
        sequences = []
        for prompt_length in rng.integers(50, 261, batch_size).tolist():
            length = prompt_length + int(rng.integers(100, 191))
            length += -length % BLOCK_LENGTH
            blocks = np.arange(prompt_length, length) // BLOCK_LENGTH
            ranks = (blocks + rng.random(len(blocks))).argsort().argsort()
            example = Example(rng.integers(vocab_size - 1, size=length), prompt_length, ranks)
            sequences.append(mask_example(example, BLOCK_LENGTH, BLOCK_LENGTH, (0.1, 0.8), rng))
        batch = collator(sequences)
        batches.append({k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()})
    return batches


def count_lora_flops(network: Transformer, batch: Batch) -> int:
    """Model FLOPs: frozen weights need no weight gradient, and recomputation does not count."""
    config, ranges = network.config, batch["key_ranges"].long()
    num_tokens, num_scored = len(batch["input_ids"]), len(batch["labels"])
    num_pairs = int((ranges[1::2] - ranges[::2]).sum())
    total = 2 * count_flops(config, TokenCounts(num_tokens, num_scored))
    total += 3 * count_flops(config, TokenCounts(num_attention_pairs=num_pairs))
    for name, lora_a, lora_b in iterate_adapters(network):
        num_weights = lora_a.numel() + lora_b.numel()
        if config.router and lora_a.ndim == 3:
            num_weights = num_weights // config.router.num_experts * config.router.top_k
        is_scored_only = name.startswith(f"layers.{config.num_layers - 1}.") and "qkv" not in name
        total += 6 * num_weights * (num_scored if is_scored_only else num_tokens)
    return total


def create_update(model: nn.Module, device: torch.device, bf16: bool) -> Callable[[Batch], Tensor]:
    """Trainer's update: forward, backward, gradient clipping and fused AdamW."""
    torch.backends.cuda.matmul.allow_tf32 = bf16  # as `distill` sets it
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=2e-5, fused=True)

    def update(batch: Batch) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = model(**batch)["loss"]
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return update


def time_updates(update: Callable[[Batch], Tensor], batches: Sequence[Batch]) -> tuple[float, int]:
    """Mean seconds per update in a second pass, and peak bytes: reserved on a GPU, else resident."""
    is_cuda = batches[0]["input_ids"].is_cuda
    for batch in batches:  # compiles
        update(batch).item()
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    start_time = time.perf_counter()
    losses = [update(batch) for batch in batches]
    losses[-1].item()  # waits for the device
    seconds = (time.perf_counter() - start_time) / len(losses)
    if is_cuda:
        return seconds, torch.cuda.max_memory_reserved()
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_training(
    architecture: Architecture,
    device: torch.device,
    dtype: torch.dtype,
    batch_sizes: list[int],
    gemm_rate: float,
) -> list[TrainingPoint]:
    """With the presets' adapters: rank 256, and none on routed experts."""
    network = create_network(architecture, device, dtype)
    add_adapters(network, LORA_RANK, LORA_RANK, include_experts=False)
    update = create_update(Objective(network, entropy_weight=1.0), device, bf16=dtype == torch.bfloat16)
    points = []
    for size in batch_sizes:
        batches = create_batches(network.config.vocab_size, size, 5 if device.type == "cuda" else 1, device)
        seconds, peak_bytes = time_updates(update, batches)
        num_tokens = sum(len(batch["input_ids"]) for batch in batches) // len(batches)
        rate = sum(count_lora_flops(network, batch) for batch in batches) / len(batches) / seconds
        points.append(TrainingPoint(size, num_tokens, seconds, rate / 1e12, rate / gemm_rate, peak_bytes))
    return points


def format_training_table(points: list[TrainingPoint]) -> str:
    header = ("Sequences", "Packed tokens", "Step, ms", "TFLOP/s", "Of the GEMM rate", "Peak memory, GiB")
    rows = [
        (
            p.batch_size,
            p.tokens,
            f"{p.step_seconds * 1e3:,.1f}",
            f"{p.tflops:.3g}",
            f"{p.matmul_share:.0%}",
            f"{p.peak_memory_bytes / 2**30:.1f}",
        )
        for p in points
    ]
    return format_table(header, rows)
