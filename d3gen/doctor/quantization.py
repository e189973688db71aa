"""Compares the quantized model with the unquantized one, on the denoising states that the latter visits."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from d3gen.doctor.results import CheckResult
from d3gen.engine.engine import Engine
from d3gen.errors import InputError
from d3gen.kernels import PAGE_SIZE, Quantization
from d3gen.kernels.backend import TensorPair
from d3gen.run.job import Inputs
from d3gen.utils.devices import choose_dtype

MIN_AGREEMENT = 0.9


def check_quantization(inputs: Inputs, prompts: Sequence[Sequence[int]]) -> CheckResult:
    settings, decoding = inputs.settings, inputs.settings.to_decoding()
    # No request is preempted, so both engines schedule the same forwards.
    cache_tokens = sum(
        len(prompt) + decoding.gen_length + 4 * max(PAGE_SIZE, decoding.block_length) for prompt in prompts
    )

    def collect_samples(quantization: Quantization | None, forced: list[TensorPair]) -> list[TensorPair]:
        """What the model samples in each call, while decoding follows the `forced` samples, if any."""
        samples: list[TensorPair] = []

        engine = Engine.load(
            inputs.checkpoint.directory, settings.device, settings.dtype, len(prompts),
            kernels=settings.kernels, cache_tokens=cache_tokens, quantization=quantization,
        )  # fmt: skip
        kernels = engine.runner.model.kernels

        def record_samples(*arguments: Any) -> TensorPair:
            samples.append(kernels.sample_tokens(*arguments))
            return (forced or samples)[len(samples) - 1]

        with closing(engine), engine.runner.override_kernels(replace(kernels, sample_tokens=record_samples)):
            engine.generate(prompts, decoding)
        return samples

    try:
        expected = collect_samples(None, forced=[])
    except InputError as error:
        advice = "Run this check once on a GPU that holds the unquantized model."
        return CheckResult("int8", "warning", f"not compared with the unquantized model: {error}", advice)
    actual = collect_samples(settings.quantization, forced=expected)
    (token_ids, confidences), (expected_ids, expected_confidences) = (
        map(torch.cat, zip(*samples, strict=True)) for samples in (actual, expected)
    )
    agreement = (token_ids == expected_ids).float().mean().item()
    dtype_name = str(choose_dtype(settings.dtype, token_ids.device)).removeprefix("torch.")
    message = (
        f"top-1 agreement {agreement:.1%} and mean confidence error "
        f"{(confidences - expected_confidences).abs().mean():.4f} against "
        f"{dtype_name}, over {len(token_ids):,} masked positions"
    )
    if agreement < MIN_AGREEMENT:
        return CheckResult("int8", "warning", message, "Compare accuracy with d3gen eval before a long job.")
    return CheckResult("int8", "ok", message)
