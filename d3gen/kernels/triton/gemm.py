# mypy: allow-untyped-defs
"""One GEMM for dense, grouped (MoE) and INT8 operands, with an optional SwiGLU epilogue.

An output element is summed over K in order and by one program, whatever the tile size. So a token's result
does not depend on the rest of the batch.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from d3gen.kernels.quantization import Operand, QuantizedTensor
from d3gen.kernels.triton.configs import GemmConfigs, KernelConfig
from d3gen.kernels.triton.moe_align import ExpertAlignment
from d3gen.kernels.triton.quantize import quantize

GROUP_M = 16  # row tiles that run together, so that they share each weight tile in the L2 cache


@triton.jit
def _load_k_tile(pointers, in_bounds, EVEN_K: tl.constexpr):
    return tl.load(pointers) if EVEN_K else tl.load(pointers, in_bounds, other=0)


@triton.jit(do_not_specialize=["m"])
def _gemm_kernel(
    a, b, c, a_scales, b_scales, bias, token_ids, expert_ids, num_used_tiles, m, n, k,
    GATED: tl.constexpr, USE_TMA: tl.constexpr, PERSISTENT: tl.constexpr, EVEN_K: tl.constexpr,
    STORE_SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """c [m, n] = a [m, k] @ b [n, k].T. With GATED, b is [2n, k] and a tile holds gate and up columns."""
    PARTS: tl.constexpr = 2 if GATED else 1
    OUT_N: tl.constexpr = BLOCK_N // PARTS
    tl.assume(k > 0)
    num_tiles_m = tl.cdiv(m, BLOCK_M) if expert_ids is None else tl.load(num_used_tiles)
    num_tiles_n = tl.cdiv(n, OUT_N)
    offsets_n, offsets_k = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    # Either order leaves a gate in the same thread as its up: in halves for wgmma, alternating for mma.
    part = offsets_n // OUT_N if USE_TMA else offsets_n % PARTS
    column = offsets_n % OUT_N if USE_TMA else offsets_n // PARTS

    for tile in tl.range(tl.program_id(0), num_tiles_m * num_tiles_n, tl.num_programs(0), flatten=PERSISTENT):
        tile_m, tile_n = tl.swizzle2d(0, tile, num_tiles_m, num_tiles_n, GROUP_M)
        start_m, start_n = tile_m * BLOCK_M, tile_n * OUT_N
        expert = 0 if expert_ids is None else tl.load(expert_ids + tile_m)
        rows = start_m + tl.arange(0, BLOCK_M)
        # An index past the end is clamped, so that the loads need no mask.
        a_rows = tl.minimum(rows, m - 1) if token_ids is None else tl.load(token_ids + rows)
        b_rows = (expert * PARTS + part) * n + tl.minimum(start_n + column, n - 1)
        if not USE_TMA or token_ids is not None:  # Hopper's TMA cannot gather
            a_pointers = a + a_rows.to(tl.int64)[:, None] * k + offsets_k[None, :]
        if not USE_TMA:
            b_pointers = b + b_rows.to(tl.int64)[None, :] * k + offsets_k[:, None]

        accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32 if a_scales is None else tl.int32)
        for start_k in tl.range(0, k, BLOCK_K, loop_unroll_factor=UNROLL):
            if USE_TMA and token_ids is None:
                a_tile = a.load([start_m, start_k])
            else:
                a_tile = _load_k_tile(a_pointers + start_k, offsets_k[None, :] < k - start_k, EVEN_K)
            if USE_TMA:
                b_tile = b.load([expert * PARTS, start_n, start_k]).reshape(BLOCK_N, BLOCK_K).T
            else:
                b_tile = _load_k_tile(b_pointers + start_k, offsets_k[:, None] < k - start_k, EVEN_K)
            accumulator = tl.dot(a_tile, b_tile, accumulator, "ieee", out_dtype=accumulator.dtype)

        result = accumulator.to(tl.float32)
        if a_scales is not None:
            result = result * tl.load(a_scales + a_rows)[:, None] * tl.load(b_scales + b_rows)[None, :]
        if bias is not None:
            result += tl.load(bias + b_rows).to(tl.float32)[None, :]
        if GATED:
            gate, up = _split_columns(result) if USE_TMA else result.reshape(BLOCK_M, OUT_N, 2).split()
            result = gate / (1 + tl.exp(-gate)) * up
        if STORE_SPLITS == 2:  # halves the shared memory that the store takes
            left, right = _split_columns(result.to(c.dtype))
            c.store([start_m, start_n], left)
            c.store([start_m, start_n + OUT_N // 2], right)
        elif STORE_SPLITS == 1:
            c.store([start_m, start_n], result.to(c.dtype))
        else:
            columns = start_n + tl.arange(0, OUT_N)[None, :]
            tl.store(
                c + rows.to(tl.int64)[:, None] * n + columns, result, (rows[:, None] < m) & (columns < n)
            )


@triton.jit
def _split_columns(x):
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


def launch_gemm(
    x: Operand,
    weight: Operand,
    config: KernelConfig,
    bias: Tensor | None = None,
    *,
    is_gated: bool = False,
    output_dtype: torch.dtype | None = None,
    alignment: ExpertAlignment | None = None,
) -> Tensor:
    """With `alignment`, `weight` is stacked by expert, the output is in sorted order, and so is `x` unless
    `is_gated`, which gathers its tokens."""
    if isinstance(weight, QuantizedTensor) and isinstance(x, Tensor):
        x = quantize(x)
    (a, a_scales), (b, b_scales) = _unpack_operand(x), _unpack_operand(weight)
    token_ids = alignment.sorted_token_ids if alignment and is_gated else None
    num_parts = 2 if is_gated else 1
    m, n, k = len(a if token_ids is None else token_ids), b.shape[-2] // num_parts, b.shape[-1]
    output = a.new_empty(m, n, dtype=output_dtype or x.dtype)
    config = config.clamp_to(num_parts * n, k)
    block_m, block_n, block_k = config[:3]
    output_n = block_n // num_parts

    operands: list[Tensor | TensorDescriptor] = [a, b, output]
    use_tma = config.use_tma and m > 0 and n % 16 == k % 16 == 0  # TMA needs 16-byte strides
    store_splits = config.store_splits * use_tma
    if use_tma:
        operands[1] = TensorDescriptor.from_tensor(b.view(-1, n, k), [num_parts, output_n, block_k])
        if token_ids is None:
            operands[0] = TensorDescriptor.from_tensor(a, [block_m, block_k])
        if store_splits:
            operands[2] = TensorDescriptor.from_tensor(output, [block_m, output_n // store_splits])
    if store_splits and output.itemsize == 4:  # an fp32 tile takes a pipeline stage's shared memory
        config = config._replace(num_stages=config.num_stages - 1)
    num_programs = triton.cdiv(m, block_m) * triton.cdiv(n, output_n)
    if config.programs_per_sm:
        num_programs = min(num_programs, config.programs_per_sm * get_sm_count(a.device))
    _gemm_kernel[(num_programs,)](
        *operands, a_scales, b_scales, bias, token_ids,
        alignment and alignment.expert_ids, alignment and alignment.num_used_tiles, m, n, k,
        is_gated, use_tma, config.programs_per_sm > 0, k % block_k == 0, store_splits,
        block_m, block_n, block_k, 1 if alignment else GROUP_M, config.unroll,
        num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
    return output


def linear(
    x: Operand,
    weight: Operand,
    bias: Tensor | None = None,
    *,
    configs: GemmConfigs,
    is_gated: bool = False,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    config = configs.select_dense(len(x), len(weight), isinstance(weight, QuantizedTensor))
    return launch_gemm(x, weight, config, bias, is_gated=is_gated, output_dtype=output_dtype)


def _unpack_operand(operand: Operand) -> tuple[Tensor, Tensor | None]:
    return (operand.contiguous(), None) if isinstance(operand, Tensor) else (operand.values, operand.scales)


@cache
def get_sm_count(device: torch.device) -> int:
    """Any number of programs gives the same result, so the interpreter gets a few."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3
