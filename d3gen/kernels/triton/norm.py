# mypy: allow-untyped-defs
"""The experts' weighted sum, the residual addition, RMSNorm and quantization, in one pass over a token.

Arithmetic is in fp32, rounded wherever the reference rounds.
"""

import triton
import triton.language as tl
from torch import Tensor

from d3gen.kernels.metadata import ExpertOutputs, NormOutput
from d3gen.kernels.quantization import Operand, get_log_hadamard_size
from d3gen.kernels.triton.configs import get_row_tiling
from d3gen.kernels.triton.quantize import allocate_quantized, get_row_indices, store_quantized


@triton.jit
def apply_norm_weight(x, inverse_rms, weight):
    normalized = (x * inverse_rms).to(weight.dtype).to(tl.float32)
    return (normalized * weight.to(tl.float32)).to(weight.dtype)


@triton.jit(do_not_specialize=["num_tokens"])
def _fused_add_rms_norm_kernel(
    x, sorted_indices, topk_weights, residual, weight, residual_out, out, values, scales, num_tokens, eps,
    N: tl.constexpr, TOP_K: tl.constexpr, LOG_HADAMARD_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    rows, columns = get_row_indices(tl.program_id(0), BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
    offsets, mask = rows * N + columns, (rows < num_tokens) & (columns < N)
    dtype = x.dtype.element_ty
    if sorted_indices is None:
        total = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    else:
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for slot in tl.static_range(TOP_K):
            pairs = tl.minimum(rows, num_tokens - 1) * TOP_K + slot
            output = tl.load(x + tl.load(sorted_indices + pairs).to(tl.int64) * N + columns, mask, other=0.0)
            total += output.to(tl.float32) * tl.load(topk_weights + pairs)
        total = total.to(dtype).to(tl.float32)
    if residual is not None:
        total = (total + tl.load(residual + offsets, mask, other=0.0).to(tl.float32)).to(dtype).to(tl.float32)
    tl.store(residual_out + offsets, total, mask)

    inverse_rms = tl.rsqrt(tl.sum(total * total, 1)[:, None] / N + eps)
    normalized = apply_norm_weight(total, inverse_rms, tl.load(weight + columns, columns < N, other=0.0))
    if out is not None:
        tl.store(out + offsets, normalized, mask)
    if values is not None:
        store_quantized(
            normalized, values + offsets, scales + rows, mask, rows < num_tokens, LOG_HADAMARD_SIZE
        )


def fused_add_rms_norm(
    x: Tensor | ExpertOutputs,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    output: NormOutput = "float",
) -> tuple[Operand, Tensor]:
    x, sorted_indices, topk_weights = x if isinstance(x, ExpertOutputs) else (x.contiguous(), None, None)
    num_tokens, top_k = (len(x), 1) if sorted_indices is None else sorted_indices.shape
    n = x.shape[1]
    residual_out = x.new_empty(num_tokens, n)
    normalized = None if output == "int8" else x.new_empty(num_tokens, n)
    quantized = None if output == "float" else allocate_quantized(x, num_tokens, normalized)
    values, scales = (None, None) if quantized is None else (quantized.values, quantized.scales)
    block_m, block_n, num_warps = get_row_tiling(n, elements_per_warp=512)
    _fused_add_rms_norm_kernel[(triton.cdiv(num_tokens, block_m),)](
        x, sorted_indices, topk_weights, None if residual is None else residual.contiguous(), weight,
        residual_out, normalized, values, scales, num_tokens, eps,
        n, top_k, get_log_hadamard_size(n), block_m, block_n, num_warps=num_warps,
    )  # fmt: skip
    result = normalized if quantized is None else quantized
    assert result is not None
    return result, residual_out
