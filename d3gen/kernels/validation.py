"""Compares each kernel with its reference on the loaded model, before any request is decoded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from d3gen.errors import Stopped
from d3gen.kernels import RouterConfig, reference
from d3gen.kernels.backend import REFERENCE_BACKEND, KernelBackend, TensorPair
from d3gen.kernels.metadata import AttentionMetadata, ExpertOutputs
from d3gen.kernels.quantization import QuantizedTensor

# A row's relative error: far above rounding, and in fp32 above TF32's too.
TOLERANCE = {torch.bfloat16: 0.05, torch.float16: 0.01, torch.float32: 0.005, torch.int8: 0.05}
TIE_MARGIN = 1e-3  # between two experts' scores, or between a uniform number and a step of the CDF
TOKEN_COUNTS = (16, 64, 1024, 4096, 16384)  # with the forward's own, these reach every tile size
MAX_OUTPUT_ELEMENTS = 1 << 27
SHORT_BLOCK_LENGTH = 4  # SDAR's
NUM_SAMPLED_ROWS = 64  # the reference sampler makes several fp32 copies of its logits


class KernelError(Stopped):
    def __init__(self, kernel_name: str, error_message: str) -> None:
        super().__init__(
            f"The Triton kernel '{kernel_name}' {error_message}. Run again with --kernels plain, which is "
            "slower, and please report this with your GPU model and your torch and triton versions."
        )


def validate_backend(
    backend: KernelBackend,
    run_forward: Callable[[KernelBackend], object],
    token_counts: Sequence[int] = TOKEN_COUNTS,
) -> None:
    """`run_forward` runs a small batch through the model with the backend that it is passed.

    A kernel and its reference get the same inputs, so that errors do not accumulate over the layers.
    """
    wrappers: dict[str, Any] = {
        name: partial(_validate_kernel, name, kernel)
        for name, kernel in vars(backend).items()
        if kernel is not getattr(REFERENCE_BACKEND, name)
    }
    for name in wrappers.keys() & {"linear", "gated_linear", "fused_experts"}:
        kernel = getattr(backend, name)
        wrappers[name] = partial(_validate_tile_sizes, name, kernel, token_counts, set())
    if validate := wrappers.get("paged_attention"):
        wrappers["paged_attention"] = partial(_validate_short_blocks, validate)
    run_forward(replace(backend, **wrappers))


def _validate_short_blocks(
    validate: Callable, query: Tensor, key_cache: Tensor, value_cache: Tensor, metadata: AttentionMetadata
) -> Tensor:
    """Short blocks get another tile size, and end inside a page."""
    if metadata.block_length > SHORT_BLOCK_LENGTH:
        short_query = query.unflatten(0, (-1, metadata.block_length))[:, :SHORT_BLOCK_LENGTH].flatten(0, 1)
        validate(short_query, key_cache, value_cache, replace(metadata, block_length=SHORT_BLOCK_LENGTH))
    return validate(query, key_cache, value_cache, metadata)


def _validate_tile_sizes(
    name: str, kernel: Callable, token_counts: Sequence[int], validated_shapes: set, *inputs: Any
) -> Any:
    """A GEMM's tile size changes with the batch, so the first of each shape repeats its tokens."""
    result = _validate_kernel(name, kernel, *inputs)
    weight_indices = (3, 4) if name == "fused_experts" else (1, 2)  # the other inputs have a row per token
    if (shape := inputs[weight_indices[0]].shape) not in validated_shapes:
        validated_shapes.add(shape)
        [expected] = _flatten_outputs(result)
        for count in (count for count in token_counts if count * expected.shape[1] <= MAX_OUTPUT_ELEMENTS):
            rows = torch.arange(count, device=expected.device) % len(expected)
            repeated = (x if i in weight_indices or x is None else x[rows] for i, x in enumerate(inputs))
            [output] = _flatten_outputs(_launch_kernel(name, kernel, *repeated))
            if error := _compare_rows(output, expected[rows], TOLERANCE[expected.dtype]):
                raise KernelError(name, f"is wrong for a batch of {count} tokens: {error}")
    return result


def _flatten_outputs(result: Any) -> Iterator[Tensor]:
    if isinstance(result, ExpertOutputs):
        yield result.reduce()
    elif isinstance(result, QuantizedTensor):
        yield from _flatten_outputs((result.dequantize(), result.original))
    elif isinstance(result, tuple):
        for item in result:
            yield from _flatten_outputs(item)
    elif result is not None:
        yield result


def _launch_kernel(name: str, kernel: Callable, *inputs: Any) -> Any:
    try:
        result = kernel(*inputs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # so that an error is attributed to its own kernel
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler, the C compiler that it calls, or the driver
        raise KernelError(name, f"could not run ({type(error).__name__}: {error})") from error
    return result


def _validate_kernel(name: str, kernel: Callable, *inputs: Any) -> Any:
    launch = partial(_launch_kernel, name, kernel)
    if name == "sample_tokens":
        error = _compare_samples(launch, *inputs[:2])
        result = launch(*inputs)
    elif name == "select_experts":
        result = launch(*inputs)
        error = _compare_routing(result, *inputs)
    else:
        outputs = result = launch(*inputs)
        if name == "apply_qk_norm_rope" and (cache := inputs[-1]):
            # The reference gets no cache, so that it cannot supply what the kernel failed to store.
            outputs, inputs = (result[0], *(x[cache.slot_mapping] for x in cache[:2])), inputs[:-1]
        expected = getattr(reference, name)(*inputs)
        is_int8 = any(isinstance(x, QuantizedTensor) for x in (*inputs, expected[0]))
        errors = (
            _compare_rows(output, target, TOLERANCE[torch.int8 if is_int8 else target.dtype])
            for output, target in zip(_flatten_outputs(outputs), _flatten_outputs(expected), strict=True)
        )
        error = next(filter(None, errors), None)
    if error:
        raise KernelError(name, f"differs from its reference: {error}")
    return result


def _compare_rows(result: Tensor, expected: Tensor, tolerance: float) -> str | None:
    """Row by row and in the 1-norm, so that an outlier row or channel neither hides an error nor fakes one.

    A row that cancels to almost zero is compared at the scale of the median row.
    """
    is_finite = expected.isfinite().all(-1)
    result, expected = result[is_finite].float(), expected[is_finite].float()
    norms = expected.abs().sum(-1)
    is_close = (result - expected).abs().sum(-1) <= tolerance * norms.clamp(min=norms.median())
    return _format_mismatches(~is_close, f"are off by more than {tolerance:.1%}")


def _compare_routing(
    result: TensorPair, x: Tensor, weight: Tensor, bias: Tensor, config: RouterConfig
) -> str | None:
    """A selection is correct if the reference makes it too, once biased toward it by `TIE_MARGIN`."""
    shared_ids = config.num_experts + torch.arange(config.num_fused_shared, device=x.device)
    is_shared = (result[0][:, config.top_k :] == shared_ids) & (result[1][:, config.top_k :] == 1)
    config = replace(config, num_fused_shared=0)
    ids, order = result[0][:, : config.top_k].sort()
    is_invalid = (ids[:, 0] < 0) | (ids[:, -1] >= config.num_experts) | (ids.diff() == 0).any(-1)
    if error := _format_mismatches(is_invalid, "have a duplicate or out-of-range expert id"):
        return error
    scores = reference.compute_router_scores(x.float() @ weight.float().T, x.dtype, config) + bias
    # A softmax router's logits are rounded to the model's dtype, so its scores can differ by that rounding.
    rtol = 0.01 + (config.scoring_func == "softmax") * 16 * torch.finfo(x.dtype).eps
    margin = torch.zeros_like(scores).scatter(1, ids, TIE_MARGIN + (rtol - 0.01) * scores.gather(1, ids))
    expected_ids, expected_weights = reference.select_experts(x, weight, bias + margin, config)
    expected_ids, expected_order = expected_ids.sort()
    is_close = result[1].gather(1, order).isclose(expected_weights.gather(1, expected_order), rtol, 1e-4)

    is_unambiguous = scores.isfinite().all(-1)
    if config.topk_group < config.num_groups:
        # No margin breaks a tie between groups when the winner has none of the selected experts.
        groups = scores.unflatten(1, (config.num_groups, -1))
        best = groups.topk(min(2, groups.shape[-1])).values.sum(-1).topk(config.topk_group + 1).values
        is_unambiguous &= best[:, -2] - best[:, -1] > TIE_MARGIN
    is_correct = ((ids == expected_ids) & is_close).all(-1) & is_shared.all(-1)
    return _format_mismatches(is_unambiguous & ~is_correct, "have other experts or weights")


def _compare_samples(kernel: Callable[..., TensorPair], logits: Tensor, mask_id: int) -> str | None:
    """Tests greedy and sampled rows, whichever the batch requested."""
    logits = logits[:NUM_SAMPLED_ROWS]
    rows = torch.arange(len(logits), device=logits.device)
    temperature, uniform = (rows % 3) / 2, (rows * 0.618 + 0.3) % 1 * 0.98 + 0.01
    probabilities = logits.float().softmax(-1)
    for is_greedy in (True, False):
        low, high = (
            reference.sample_tokens(logits.clone(), mask_id, None if is_greedy else (temperature, shifted))[0]
            for shifted in (uniform - TIE_MARGIN, uniform + TIE_MARGIN)
        )
        ids, confidence = kernel(logits.clone(), mask_id, None if is_greedy else (temperature, uniform))
        expected = probabilities.gather(1, ids.clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
        is_correct = (low <= ids) & (ids <= high) & confidence.isclose(expected, rtol=1e-3, atol=1e-9)
        if error := _format_mismatches(expected.isfinite() & ~is_correct, "have another token or confidence"):
            return error
    return None


def _format_mismatches(is_wrong: Tensor, description: str) -> str | None:
    return f"{int(is_wrong.sum())} of {len(is_wrong)} rows {description}" if is_wrong.any() else None
