"""Token sampling. A random number depends only on (seed, row, sample, attempt, step, position)."""

from collections.abc import Callable

import torch
from torch import Tensor

from d3gen.kernels.backend import KernelBackend, TensorPair


def generate_uniform(seed: Tensor, step: Tensor, position: Tensor) -> Tensor:
    """fp32 in [0, 1): the output at index (step, position) of a SplitMix64 generator."""
    bits = seed + ((step << 32) + position + 1) * _to_signed(0x9E3779B97F4A7C15)
    bits = (bits ^ _shift_right(bits, 30)) * _to_signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift_right(bits, 27)) * _to_signed(0x94D049BB133111EB)
    # The top 24 bits, which the generator's last round does not change. Each such value is exact in fp32.
    return _shift_right(bits, 40).to(torch.float32) / 2**24


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """A logical shift: torch has arithmetic only for signed integers."""
    return (bits >> count) & ((1 << (64 - count)) - 1)


def _to_signed(constant: int) -> int:
    return constant - (1 << 64)


def sample_in_chunks(
    kernels: KernelBackend,
    compute_logits: Callable[[Tensor], Tensor],
    rows: Tensor,
    chunk_size: int,
    mask_id: int,
    sampling_inputs: TensorPair | None,
    with_entropy: bool = False,
) -> tuple[Tensor, ...]:
    """Sampled tokens, confidences and optional entropies, with `chunk_size` rows of logits in memory."""
    outputs = []
    for start in range(0, len(rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        inputs = sampling_inputs and (sampling_inputs[0][..., chunk], sampling_inputs[1][..., chunk])
        logits = compute_logits(rows[chunk])
        entropy = [_compute_entropy(logits)] if with_entropy else []  # first: sampling overwrites the logits
        outputs.append(torch.broadcast_tensors(*kernels.sample_tokens(logits, mask_id, inputs), *entropy))
    return tuple(torch.cat(values, -1) for values in zip(*outputs, strict=True))


def _compute_entropy(logits: Tensor) -> Tensor:
    """In nats at temperature 1, with d3LLM's epsilon. Few rows at a time bound the fp32 temporaries."""
    probabilities = (rows.softmax(-1, dtype=torch.float32) for rows in logits.split(128))
    return -torch.cat([torch.xlogy(p, p + 1e-8).sum(-1) for p in probabilities])
