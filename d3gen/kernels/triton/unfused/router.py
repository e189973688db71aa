# mypy: allow-untyped-defs
"""The router GEMM, then each token's best experts among its best groups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from d3gen.kernels import RouterConfig
from d3gen.kernels.triton.configs import KernelConfig, next_power_of_2
from d3gen.kernels.triton.quantize import get_row_indices
from d3gen.kernels.triton.router import ELEMENTS_PER_PROGRAM, mask_unselected_groups, pop_max
from d3gen.kernels.triton.unfused.gemm import compute_dot_products


@triton.jit(do_not_specialize=["num_tokens"])
def _router_gemm_kernel(
    x, router, scores, num_tokens, K: tl.constexpr, NUM_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    num_tiles_n: tl.constexpr = (NUM_EXPERTS + BLOCK_N - 1) // BLOCK_N
    row = (tl.program_id(0) // num_tiles_n).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    expert = tl.program_id(0) % num_tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
    a_rows, b_rows = x + tl.minimum(row, num_tokens - 1) * K, router + tl.minimum(expert, NUM_EXPERTS - 1) * K
    logits = compute_dot_products(a_rows, b_rows, K, BLOCK_K)
    mask = (row[:, None] < num_tokens) & (expert[None, :] < NUM_EXPERTS)
    tl.store(scores + row[:, None] * NUM_EXPERTS + expert[None, :], 1 / (1 + tl.exp(-logits)), mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_topk_kernel(
    scores, bias, topk_ids, topk_weights, num_tokens, scale,
    NUM_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, TOPK_GROUP: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row = get_row_indices(tl.program_id(0), BLOCK_M)
    row_scores = scores + tl.minimum(row, num_tokens - 1) * (NUM_GROUPS * GROUP_SIZE)
    column = tl.arange(0, BLOCK_G * BLOCK_E)[None, :]
    expert = column // BLOCK_E * GROUP_SIZE + column % BLOCK_E
    is_valid = (column // BLOCK_E < NUM_GROUPS) & (column % BLOCK_E < GROUP_SIZE)

    # A valid expert's score is finite until it is popped, so even a NaN row gets valid, distinct experts.
    biased = tl.load(row_scores + expert, is_valid, other=0.0) + tl.load(bias + expert, is_valid, other=0.0)
    biased = tl.where(is_valid, tl.where(biased > -1e30, biased, -1e30), float("-inf"))

    biased = mask_unselected_groups(biased, is_valid, NUM_GROUPS, GROUP_SIZE, TOPK_GROUP, BLOCK_G, BLOCK_E)

    index = tl.arange(0, BLOCK_K)[None, :]
    selected = tl.zeros((BLOCK_M, BLOCK_K), tl.int32)
    for step in tl.static_range(TOP_K):
        _max_value, argmax, biased = pop_max(biased, tl.where(is_valid, expert, -1))
        selected = tl.where(index == step, argmax, selected)

    weights = tl.load(row_scores + selected, index < TOP_K, other=0.0)
    if TOP_K > 1:
        weights = weights / (tl.sum(weights, 1)[:, None] + 1e-20)
    mask = (row < num_tokens) & (index < TOP_K)
    tl.store(topk_ids + row * TOP_K + index, selected, mask)
    tl.store(topk_weights + row * TOP_K + index, weights * scale, mask)


def select_experts(
    x: Tensor, router: Tensor, bias: Tensor, config: RouterConfig, *, kernel_config: KernelConfig
) -> tuple[Tensor, Tensor]:
    (num_tokens, hidden), experts = x.shape, config.num_experts
    scores = x.new_empty(num_tokens, experts, dtype=torch.float32)
    block_m, block_n, block_k, num_warps, num_stages = kernel_config.clamp_to(experts, hidden)[:5]
    _router_gemm_kernel[(triton.cdiv(num_tokens, block_m) * triton.cdiv(experts, block_n),)](
        x.contiguous(), router.contiguous(), scores, num_tokens, hidden, experts,
        block_m, block_n, block_k, num_warps=num_warps, num_stages=num_stages,
    )  # fmt: skip

    groups, group_size, top_k = config.num_groups, experts // config.num_groups, config.top_k
    topk_weights = scores.new_empty(num_tokens, top_k)
    topk_ids = torch.empty_like(topk_weights, dtype=torch.int64)
    block_m = max(1, ELEMENTS_PER_PROGRAM // (next_power_of_2(groups) * next_power_of_2(group_size)))
    _grouped_topk_kernel[(triton.cdiv(num_tokens, block_m),)](
        scores, bias, topk_ids, topk_weights, num_tokens, float(config.scaling_factor),
        groups, group_size, config.topk_group, top_k,
        block_m, next_power_of_2(groups), next_power_of_2(group_size), next_power_of_2(top_k), num_warps=1,
    )  # fmt: skip
    return topk_ids, topk_weights
