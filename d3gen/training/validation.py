"""Compares the training kernels' outputs and gradients with the reference's on this GPU, before training."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from d3gen.errors import Stopped
from d3gen.kernels import reference
from d3gen.kernels.validation import TOLERANCE
from d3gen.models.config import ModelConfig
from d3gen.training import attention, kernels

MAX_NUM_EXPERTS = 32  # bounds the memory of the fp32 reference
NUM_TOKENS = 700


def validate_training_kernels(
    config: ModelConfig, batch: dict[str, Any], device: torch.device, dtype: torch.dtype
) -> None:
    """On random inputs of the model's sizes. `batch`, from a `Collator`, provides the attention mask."""
    generator = torch.Generator(device).manual_seed(0)

    def create_input(*shape: int, std: float = 1.0) -> Tensor:
        return (std * torch.randn(shape, generator=generator, device=device)).to(dtype)

    key_ranges, segment_lengths = batch["key_ranges"].to(device), batch["segment_lengths"]
    head_counts = config.num_heads, config.num_kv_heads, config.num_kv_heads
    _compare_gradients(
        "attention",
        partial(attention.create_attention(key_ranges, segment_lengths, config.head_dim), 0),
        partial(attention.create_sdpa_attention(key_ranges, segment_lengths), 0),
        [create_input(key_ranges.shape[1], count, config.head_dim) for count in head_counts],
    )
    if config.router:
        num_experts, hidden, size = (
            min(config.router.num_experts, MAX_NUM_EXPERTS),
            config.hidden_size,
            config.moe_intermediate_size,
        )
        scores = create_input(NUM_TOKENS, num_experts).float()
        scores[:, 1] = -torch.inf  # an expert with no tokens
        topk_ids = scores.topk(min(config.router.top_k, num_experts - 1)).indices
        inputs = [
            create_input(NUM_TOKENS, hidden),
            create_input(*topk_ids.shape).float(),
            create_input(num_experts, 2 * size, hidden, std=hidden**-0.5),
            create_input(num_experts, hidden, size, std=size**-0.5),
        ]
        _compare_gradients(
            "experts",
            lambda x, *weights: kernels.fused_experts(x, topk_ids, weights[0], weights[1], weights[2], None),
            lambda x, *weights: reference.fused_experts(
                x, topk_ids, weights[0], weights[1], weights[2], None
            ),
            inputs,
        )


def _compare_gradients(name: str, kernel: Callable, reference_kernel: Callable, inputs: list[Tensor]) -> None:
    results = []
    for function, tensors in ((kernel, inputs), (reference_kernel, [x.float() for x in inputs])):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = function(*leaves)
        results.append((output.detach(), *torch.autograd.grad(output.float().square().sum(), leaves)))
    for index, (actual, expected) in enumerate(zip(*results, strict=True)):
        error = float((actual - expected).norm() / expected.norm())
        if not error <= TOLERANCE[inputs[0].dtype]:
            quantity = f"gradient of input {index - 1}" if index else "output"
            raise Stopped(
                f"the training kernel '{name}' differs from its reference: relative error {error:.3g} in the "
                f"{quantity}. Run again with --kernels plain, which is slower, and please report this"
            )
