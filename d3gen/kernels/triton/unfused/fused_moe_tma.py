# mypy: allow-untyped-defs
"""The experts' grouped GEMM for large batches on Hopper. It computes what `grouped_gemm` does.

TMA fetches the operands, and the kernel is persistent, so that a
tile's loads begin while the last one is being stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from d3gen.kernels.triton.configs import KernelConfig
from d3gen.kernels.triton.unfused.elementwise import apply_swiglu
from d3gen.kernels.triton.unfused.moe_align import ExpertAlignment


@triton.jit
def _grouped_gemm_tma_kernel(
    x, weight, out, sorted_token_ids, tile_table, num_tiles, K: tl.constexpr, N: tl.constexpr,
    GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    num_halves: tl.constexpr = 2 if GATED else 1
    output_columns: tl.constexpr = BLOCK_N // num_halves
    num_tiles_n: tl.constexpr = N // output_columns
    for tile_id in tl.range(
        tl.program_id(0), tl.load(num_tiles) * num_tiles_n, tl.num_programs(0), flatten=True
    ):
        tile, start_n = tile_table + 3 * (tile_id // num_tiles_n), tile_id % num_tiles_n * output_columns
        expert, first, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        sorted_index = first + tl.arange(0, BLOCK_M)
        if GATED:  # Hopper's TMA cannot gather
            row = tl.load(sorted_token_ids + tl.minimum(sorted_index, end - 1)).to(tl.int64)
            gathered = x + row[:, None] * K + tl.arange(0, BLOCK_K)[None, :]

        accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, K, BLOCK_K):
            a = tl.load(gathered + k) if GATED else x.load([first, k])
            accumulator = tl.dot(
                a, weight.load([num_halves * expert, start_n, k]).reshape(BLOCK_N, BLOCK_K).T, accumulator
            )
        result = accumulator.to(out.dtype.element_ty)
        if GATED:
            gate, up = tl.split(tl.permute(tl.reshape(result, (BLOCK_M, 2, output_columns)), (0, 2, 1)))
            result = apply_swiglu(gate, up)
        column = start_n + tl.arange(0, output_columns)[None, :]
        tl.store(out + sorted_index.to(tl.int64)[:, None] * N + column, result, sorted_index[:, None] < end)


def supports_tma(config: KernelConfig, down: Tensor) -> bool:
    """Whole tiles must cover both GEMMs, since only the rows are masked."""
    _, hidden, width = down.shape
    return config.use_tma and hidden % config.block_n == 0 and width % (config.block_n // 2) == 0


def grouped_gemm_tma(
    x: Tensor, weight: Tensor, alignment: ExpertAlignment, config: KernelConfig, *, is_gated: bool
) -> Tensor:
    x, num_halves = x.contiguous(), 2 if is_gated else 1
    weight = weight.contiguous().unflatten(1, (num_halves, -1)).flatten(0, 1)
    _, width, inner = weight.shape
    out = x.new_empty(len(alignment.sorted_token_ids), width)
    # Any number of programs is right, so the interpreter gets a few.
    num_programs = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 3
    _grouped_gemm_tma_kernel[(num_programs,)](
        x if is_gated else TensorDescriptor.from_tensor(x, [config.block_m, config.block_k]),
        TensorDescriptor.from_tensor(weight, [num_halves, config.block_n // num_halves, config.block_k]),
        out, alignment.sorted_token_ids, alignment.tile_table, alignment.num_tiles, inner, width, is_gated,
        config.block_m, config.block_n, config.block_k, num_warps=config.num_warps,
        num_stages=config.num_stages,
    )  # fmt: skip
    return out
