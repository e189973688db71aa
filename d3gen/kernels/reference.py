"""The reference implementation of each operation: any device, and differentiable except `sample_tokens`.

Shapes: T tokens, H hidden size, A query heads, Akv key/value heads, D head dim, R rotary dim,
E experts, K experts per token, F an MLP's intermediate size, V vocabulary.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from d3gen.kernels import RouterConfig
from d3gen.kernels.metadata import AttentionMetadata, ExpertOutputs, KVCache, NormOutput, VarlenMetadata
from d3gen.kernels.quantization import Operand, QuantizedTensor, quantize, quantized_linear


def linear(x: Operand, weight: Operand, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, QuantizedTensor):
        return quantized_linear(x, weight, bias)
    assert isinstance(x, Tensor)
    return functional.linear(x, weight, bias)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x_fp32 = x.float()
    return weight * (x_fp32 * torch.rsqrt(x_fp32.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def fused_add_rms_norm(
    x: Tensor | ExpertOutputs,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    output: NormOutput = "float",
) -> tuple[Operand, Tensor]:
    """[T, H] each -> the norm of their sum, in the `output` format, and the sum."""
    x = x.reduce() if isinstance(x, ExpertOutputs) else x
    residual = x if residual is None else residual + x
    x = rms_norm(residual, weight, eps)
    return x if output == "float" else replace(
        quantize(x), original=x if output == "both" else None
    ), residual


def apply_qk_norm_rope(
    qkv: Tensor,
    num_kv_heads: int,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    cache: KVCache | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """qkv [T, A + 2 Akv, D] -> queries, keys and values. cos and sin [T, R/2] are fp32.

    With a `cache`, the keys and values are stored in it, and its whole tensors are returned.
    """

    def apply_norm_rope(x: Tensor, weight: Tensor | None) -> Tensor:
        half = cos.shape[-1]
        x = x if weight is None else rms_norm(x, weight, eps)
        x1, x2, x_pass = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
        rotated = x1 * cos[:, None] - x2 * sin[:, None], x2 * cos[:, None] + x1 * sin[:, None]
        return torch.cat([*rotated, x_pass], dim=-1).to(qkv.dtype)

    query, keys, values = qkv.split([qkv.shape[1] - 2 * num_kv_heads, num_kv_heads, num_kv_heads], dim=1)
    query, keys = apply_norm_rope(query, q_weight), apply_norm_rope(keys, k_weight)
    return query, *store_kv(keys, values, cache)


def store_kv(keys: Tensor, values: Tensor, cache: KVCache | None) -> tuple[Tensor, Tensor]:
    if cache is None:
        return keys, values
    # The time of index_copy_ is per element, so it copies the widest type that divides a head.
    copy_dtype = torch.int64 if keys.shape[2] % 4 == 0 else keys.dtype
    for destination, source in ((cache.keys, keys), (cache.values, values)):
        destination.view(copy_dtype).index_copy_(0, cache.slot_mapping, source.view(copy_dtype))
    return cache.keys, cache.values


def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, metadata: AttentionMetadata
) -> Tensor:
    """query [T, A, D] over one layer's caches [num_slots, Akv, D] -> [T, A, D]."""
    query = query.unflatten(0, (-1, metadata.block_length))
    output = torch.empty_like(query)
    for block_indices, slots, mask in metadata.length_buckets:
        q = query.index_select(0, block_indices).transpose(1, 2)
        k, v = (
            cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
            for cache in (key_cache, value_cache)
        )
        bucket_output = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        output.index_copy_(0, block_indices, bucket_output.transpose(1, 2))
    return output.flatten(0, 1)


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, metadata: VarlenMetadata) -> Tensor:
    """query [T, A, D] over key and value [T, Akv, D], within each packed sequence -> [T, A, D]."""
    sequences = (x[None].transpose(1, 2).split(metadata.seq_lens, dim=2) for x in (query, key, value))
    attention = partial(functional.scaled_dot_product_attention, enable_gqa=True)
    return torch.cat([output[0].transpose(0, 1) for output in map(attention, *sequences)])


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """[T, 2F], gate first -> [T, F]"""
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def gated_linear(x: Operand, gate_up: Operand) -> Tensor:
    return silu_and_mul(linear(x, gate_up))


def select_experts(
    x: Tensor, weight: Tensor, bias: Tensor, config: RouterConfig, linear: Callable = linear
) -> tuple[Tensor, Tensor]:
    """x [T, H], weight [E, H], bias [E] fp32 -> topk_ids [T, K] and fp32 topk_weights [T, K]."""
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        scores = compute_router_scores(linear(x.float(), weight.float()), x.dtype, config)
    biased_scores = (scores.detach() + bias).unflatten(1, (config.num_groups, -1))
    group_scores, best = biased_scores.max(-1)
    if biased_scores.shape[-1] > 1:  # the sum of the best two, in a third of topk's time on a CPU
        group_scores = group_scores + biased_scores.scatter(-1, best[..., None], -torch.inf).amax(-1)
    mask = torch.full_like(group_scores, -torch.inf).scatter(1, group_scores.topk(config.topk_group)[1], 0)
    topk_ids = (biased_scores + mask[..., None]).flatten(1).topk(config.top_k).indices
    topk_weights = scores.gather(1, topk_ids)
    if config.renormalize:
        topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
    topk_weights = topk_weights * config.scaling_factor
    if not config.num_fused_shared:
        return topk_ids, topk_weights
    shared_ids = config.num_experts + torch.arange(config.num_fused_shared, device=x.device).expand(
        len(x), -1
    )
    return torch.cat([topk_ids, shared_ids], 1), functional.pad(
        topk_weights, (0, config.num_fused_shared), value=1
    )


def compute_router_scores(logits: Tensor, dtype: torch.dtype, config: RouterConfig) -> Tensor:
    """The vendors' softmax routers multiply in the model's dtype, and their sigmoid routers in fp32."""
    return logits.to(dtype).float().softmax(-1) if config.scoring_func == "softmax" else logits.sigmoid()


def group_by_expert(topk_ids: Tensor, topk_weights: Tensor) -> list[tuple[int, Tensor, Tensor]]:
    """(expert id, token ids [n], routing weights [n, 1]) of each expert that has tokens."""
    order = topk_ids.flatten().argsort(stable=True)
    tokens_per_expert = topk_ids.flatten().bincount().tolist()
    token_ids = (order // topk_ids.shape[1]).split(tokens_per_expert)
    weights = topk_weights.flatten()[order, None].split(tokens_per_expert)
    return [(expert, ids, weights[expert]) for expert, ids in enumerate(token_ids) if len(ids)]


def fused_experts(
    x: Operand, topk_ids: Tensor, topk_weights: Tensor, gate_up: Operand, down: Operand, shared: Tensor | None
) -> Tensor:
    """The weighted sum [T, H] of each token's experts plus `shared`. gate_up: [E, 2F, H]; down: [E, H, F]."""
    output = topk_weights.new_zeros(x.shape)
    for expert, token_ids, weights in group_by_expert(topk_ids, topk_weights):
        activations = gated_linear(x[token_ids], gate_up[expert])
        output.index_add_(0, token_ids, linear(activations, down[expert]) * weights)
    return output.to(x.dtype) if shared is None else output.to(x.dtype) + shared


def sample_tokens(
    logits: Tensor, mask_id: int, sampling: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    """logits [T, V], which may be overwritten -> token ids and their fp32 confidences.

    `sampling` holds fp32 temperatures and uniform numbers in [0, 1): [T], or [S, T] for S samples each.
    The results have the same shape. None means the argmax of each row.
    The mask token is never sampled, but it counts in the softmax that gives the confidence.
    A row with a NaN or +inf logit gets some valid token and the confidence NaN.
    """
    logits = logits.float()
    probabilities = logits.softmax(-1)
    logits[:, mask_id] = -torch.inf
    row_max, token_ids = logits.max(-1)
    if sampling is not None:
        is_sampled = sampling[0] > 0
        rows = is_sampled.nonzero()[:, -1]
        temperature, uniform = (values[is_sampled][:, None] for values in sampling)
        # A CPU's exp is slow where it underflows. Only the uniform number 0 can resolve so little mass.
        floor = torch.where(uniform > 0, -80.0, -torch.inf)
        cdf = logits[rows].sub_(row_max[rows, None]).div_(temperature).clamp_(min=floor).exp_().cumsum_(-1)
        sampled = torch.searchsorted(cdf, uniform * cdf[:, -1:], right=True)[:, 0]
        # Only rounding or a non-finite row can put a sample on the mask token or past the end.
        sampled = sampled.where((sampled != mask_id) & (sampled < cdf.shape[1]), token_ids[rows])
        token_ids = token_ids.expand_as(is_sampled).masked_scatter(is_sampled, sampled)
    return token_ids, probabilities[torch.arange(len(logits), device=logits.device), token_ids]
