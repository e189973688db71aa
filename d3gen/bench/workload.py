"""The benchmark's model and requests. Speed does not depend on the weights' values, so they may be random.

No confidence passes a threshold of 1, so a block of 32 takes exactly 12 steps: 2.46 tokens per forward with
the commit counted, as in a real LLaDA2.0-mini run on math. The lengths are that run's too.
With full attention a request's canvas is its output length, rounded up to complete blocks.
"""

import random
from dataclasses import replace
from pathlib import Path

import torch

from d3gen.errors import InputError
from d3gen.kernels import Quantization
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.config import ModelFamily
from d3gen.models.registry import Architecture
from d3gen.models.transformer import Transformer
from d3gen.models.weights import create_random_network, load_network
from d3gen.records import Decoding, Request

PROMPT_LENGTHS = (50, 260)
SHORT_OUTPUT_LENGTHS, LONG_OUTPUT_LENGTHS, SHORT_FRACTION = (100, 190), (468, 512), 0.61
EQUAL_PROMPT_LENGTH, EQUAL_OUTPUT_LENGTH = 128, 256


def read_shape(shape: str) -> Architecture:
    """`shape` is the name of a bundled config, or the path of a config.json."""
    bundled = {path.stem: path for path in (Path(__file__).parent / "shapes").iterdir()}
    if shape not in bundled and not Path(shape).is_file():
        raise InputError(f"shape {shape} is not {', '.join(sorted(bundled))} or a config.json")
    return Architecture.from_file(bundled.get(shape, Path(shape)))


def create_network(
    architecture: Architecture,
    device: torch.device,
    dtype: torch.dtype,
    quantization: Quantization | None = None,
) -> Transformer:
    if isinstance(architecture, Checkpoint):
        return load_network(architecture, device, dtype, quantization)
    return create_random_network(architecture.model_config, device, dtype, quantization=quantization)


def create_decoding(architecture: Architecture) -> Decoding:
    block_length = architecture.block_length
    return Decoding(
        mask_id=min(architecture.family.tokens.released_mask_id, architecture.model_config.vocab_size - 1),
        eos_ids=(),
        block_length=block_length,
        gen_length=LONG_OUTPUT_LENGTHS[1],
        steps=-(-block_length * 12 // 32),
        threshold=1.0 if architecture.family.threshold_rule == "above" else None,
    )


def create_requests(decoding: Decoding, count: int, equal: bool = False, seed: int = 0) -> list[Request]:
    rng, requests = random.Random(seed), []
    for row in range(count):
        # Evenly spread, so that a small job has the same mixture as a large one.
        is_short = round((row + 1) * SHORT_FRACTION) > round(row * SHORT_FRACTION)
        output_lengths = SHORT_OUTPUT_LENGTHS if is_short else LONG_OUTPUT_LENGTHS
        prompt_length = EQUAL_PROMPT_LENGTH if equal else rng.randint(*PROMPT_LENGTHS)
        gen_length = EQUAL_OUTPUT_LENGTH if equal else rng.randint(*output_lengths)
        prompt_ids = rng.choices(range(decoding.mask_id), k=prompt_length)
        requests.append(Request(prompt_ids, 0.0, (row, 0, 0), gen_length))
    return requests


def round_gen_lengths(requests: list[Request], family: ModelFamily, block_length: int) -> list[Request]:
    if family.attention.uses_kv_cache:
        return requests
    return [replace(r, gen_length=-(-(r.gen_length or 0) // block_length) * block_length) for r in requests]
