# mypy: allow-untyped-defs
"""The router GEMM, then each token's best experts among its best groups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from d3gen.kernels import RouterConfig
from d3gen.kernels.triton.configs import GemmConfigs, next_power_of_2
from d3gen.kernels.triton.gemm import linear
from d3gen.kernels.triton.quantize import get_row_indices

ELEMENTS_PER_PROGRAM = 512  # of one warp, whose reductions need no barrier


@triton.jit
def pop_max(scores, ids):
    """Along the last axis: the maximum, the lowest id that has it, and the scores without that id."""
    max_score = tl.max(scores, -1, keep_dims=True)
    argmax = tl.min(tl.where(scores == max_score, ids, 1 << 30), -1, keep_dims=True)
    return max_score, argmax, tl.where(ids == argmax, float("-inf"), scores)


@triton.jit
def mask_unselected_groups(
    scores, is_valid, NUM_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, TOPK_GROUP: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    """scores [M, BLOCK_G * BLOCK_E]. A group's score is the sum of its best two experts'."""
    BLOCK_M: tl.constexpr = scores.shape[0]
    if TOPK_GROUP < NUM_GROUPS:
        grouped = tl.reshape(scores, (BLOCK_M, BLOCK_G, BLOCK_E))
        group_scores, _, others = pop_max(grouped, tl.arange(0, BLOCK_E)[None, None, :])
        if GROUP_SIZE > 1:
            group_scores += tl.max(others, -1, keep_dims=True)
        group_scores = tl.reshape(group_scores, (BLOCK_M, BLOCK_G))
        for _slot in tl.static_range(TOPK_GROUP):
            group_scores = pop_max(group_scores, tl.arange(0, BLOCK_G)[None, :])[2]
        is_selected = group_scores[:, :, None] == float("-inf")
        scores = tl.reshape(tl.where(is_selected, grouped, -1e38), (BLOCK_M, BLOCK_G * BLOCK_E))
        scores = tl.where(is_valid, scores, float("-inf"))
    return scores


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_topk_kernel(
    logits, bias, topk_ids, topk_weights, num_tokens, scaling_factor,
    NUM_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, TOPK_GROUP: tl.constexpr, TOP_K: tl.constexpr,
    NUM_SHARED: tl.constexpr, SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    NUM_EXPERTS: tl.constexpr = NUM_GROUPS * GROUP_SIZE
    rows = get_row_indices(tl.program_id(0), BLOCK_M)
    logits += tl.minimum(rows, num_tokens - 1) * NUM_EXPERTS
    columns = tl.arange(0, BLOCK_G * BLOCK_E)[None, :]
    experts = columns // BLOCK_E * GROUP_SIZE + columns % BLOCK_E
    is_valid = (columns // BLOCK_E < NUM_GROUPS) & (columns % BLOCK_E < GROUP_SIZE)
    x = tl.load(logits + experts, is_valid, other=float("-inf")).to(tl.float32)
    if SOFTMAX:
        row_max = tl.max(x, 1, keep_dims=True)
        row_sum = tl.sum(tl.exp(x - row_max), 1, keep_dims=True)
    scores = tl.exp(x - row_max) / row_sum if SOFTMAX else tl.sigmoid(x)

    # A valid expert's score is finite until it is popped, so even a NaN row gets valid, distinct experts.
    scores += tl.load(bias + experts, is_valid, other=0.0)
    scores = tl.where(is_valid, tl.where(scores > -1e30, scores, -1e30), float("-inf"))
    scores = mask_unselected_groups(scores, is_valid, NUM_GROUPS, GROUP_SIZE, TOPK_GROUP, BLOCK_G, BLOCK_E)

    slots = tl.arange(0, BLOCK_K)[None, :]
    ids = tl.broadcast_to(slots - TOP_K + NUM_EXPERTS, (BLOCK_M, BLOCK_K))  # right for the shared experts
    for slot in tl.static_range(TOP_K):
        _max_score, argmax, scores = pop_max(scores, tl.where(is_valid, experts, -1))
        ids = tl.where(slots == slot, argmax, ids)

    selected = tl.load(logits + ids, slots < TOP_K, other=float("-inf")).to(tl.float32)
    weights = tl.exp(selected - row_max) / row_sum if SOFTMAX else tl.sigmoid(selected)
    if RENORMALIZE:
        weights = weights / (tl.sum(weights, 1)[:, None] + 1e-20)
    offsets, mask = rows * (TOP_K + NUM_SHARED) + slots, (rows < num_tokens) & (slots < TOP_K + NUM_SHARED)
    tl.store(topk_ids + offsets, ids, mask)
    tl.store(topk_weights + offsets, tl.where(slots < TOP_K, weights * scaling_factor, 1.0), mask)


def select_experts(
    x: Tensor, weight: Tensor, bias: Tensor, config: RouterConfig, configs: GemmConfigs
) -> tuple[Tensor, Tensor]:
    is_softmax = config.scoring_func == "softmax"
    logits = linear(x, weight, configs=configs, output_dtype=x.dtype if is_softmax else torch.float32)
    group_size, num_slots = config.num_experts // config.num_groups, config.top_k + config.num_fused_shared
    topk_ids = x.new_empty(len(x), num_slots, dtype=torch.int64)
    topk_weights = torch.empty_like(topk_ids, dtype=torch.float32)
    block_g, block_e, block_k = map(next_power_of_2, (config.num_groups, group_size, num_slots))
    block_m = max(1, ELEMENTS_PER_PROGRAM // (block_g * block_e))
    _grouped_topk_kernel[(triton.cdiv(len(x), block_m),)](
        logits, bias, topk_ids, topk_weights, len(x), float(config.scaling_factor),
        config.num_groups, group_size, config.topk_group, config.top_k, config.num_fused_shared,
        is_softmax, config.renormalize, block_m, block_g, block_e, block_k, num_warps=1,
    )  # fmt: skip
    return topk_ids, topk_weights
