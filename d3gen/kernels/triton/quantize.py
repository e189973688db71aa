# mypy: allow-untyped-defs
"""Hadamard rotation and INT8 rounding of activations: `quantization.quantize` in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from d3gen.kernels.quantization import QuantizedTensor, get_log_hadamard_size
from d3gen.kernels.triton.configs import get_row_tiling

# In fp32, adding 1.5 * 2^23 rounds to the nearest even integer and leaves it in the low bits.
ROUNDING_OFFSET = tl.constexpr(12582912.0)


@triton.jit
def get_row_indices(tile, BLOCK_M: tl.constexpr):
    """[BLOCK_M, 1], in int64 because a row's offset can exceed 2^31."""
    return tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]


@triton.jit
def store_quantized(x, values, scales, mask, row_mask, LOG_HADAMARD_SIZE: tl.constexpr):
    """x [M, N] is zero outside `mask`. `values` [M, N] and `scales` [M, 1] are pointers."""
    rotated = x.to(tl.float32)
    for stage in tl.static_range(LOG_HADAMARD_SIZE):
        # One butterfly of the fast Walsh-Hadamard transform: (a, b) -> (a + b, a - b).
        pairs = rotated.reshape(x.numel >> (stage + 1), 2, 1 << stage)
        rotated = tl.sum(pairs, 1, keep_dims=True) - pairs * (2.0 * tl.arange(0, 2))[None, :, None]
    rotated = rotated.reshape(x.shape)
    # As integers, because NaN then ranks highest, whereas a GPU's float max ignores it.
    row_max = tl.max(rotated.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    row_max = row_max.to(tl.float32, bitcast=True)
    rounded = rotated * (127 / tl.maximum(row_max, 1e-30)) + ROUNDING_OFFSET
    tl.store(values, rounded.to(tl.int32, bitcast=True).to(tl.int8), mask)
    tl.store(scales, row_max * (2 ** (-LOG_HADAMARD_SIZE / 2) / 127), row_mask)


@triton.jit(do_not_specialize=["num_rows"])
def _quantize_kernel(
    x, values, scales, num_rows, N: tl.constexpr, LOG_HADAMARD_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    rows, columns = get_row_indices(tl.program_id(0), BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
    offsets, mask = rows * N + columns, (rows < num_rows) & (columns < N)
    tile = tl.load(x + offsets, mask, other=0.0)
    store_quantized(tile, values + offsets, scales + rows, mask, rows < num_rows, LOG_HADAMARD_SIZE)


def allocate_quantized(like: Tensor, num_rows: int, original: Tensor | None = None) -> QuantizedTensor:
    values = like.new_empty(num_rows, like.shape[1], dtype=torch.int8)
    return QuantizedTensor(values, like.new_empty(num_rows, dtype=torch.float32), like.dtype, original)


def quantize(x: Tensor) -> QuantizedTensor:
    """For the outputs of attention and SwiGLU, where a row's maximum spans several producer tiles."""
    (num_rows, n), output = x.shape, allocate_quantized(x, len(x))
    block_m, block_n, num_warps = get_row_tiling(n, elements_per_warp=1024)
    _quantize_kernel[(triton.cdiv(num_rows, block_m),)](
        x.contiguous(), output.values, output.scales, num_rows, n, get_log_hadamard_size(n),
        block_m, block_n, num_warps=num_warps,
    )  # fmt: skip
    return output
