from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from d3gen.kernels import RouterConfig, reference
from d3gen.kernels.backend import KernelBackend, TensorPair
from d3gen.kernels.metadata import KVCache
from d3gen.kernels.triton import rope
from d3gen.kernels.triton.configs import KernelConfig
from d3gen.kernels.triton.unfused import elementwise, router, sampling
from d3gen.kernels.triton.unfused.fused_moe import fused_experts

# By the minimum mean number of tokens per expert. The H100's are tuned; the A100's large ones are vLLM's.
A100_MOE = {
    0: KernelConfig(32, 128, 128, 4, 3),
    16: KernelConfig(64, 256, 64, 4, 3),
    512: KernelConfig(128, 256, 64, 8, 3),
}
H100_MOE = {0: A100_MOE[0], 16: KernelConfig(64, 128, 64, 4, 4), 64: KernelConfig(128, 256, 64, 8, 4, True)}
FP32_MOE = {0: KernelConfig(32, 64, 32, 4, 2), 16: KernelConfig(64, 64, 32, 8, 2)}


def create_unfused_backend(fused: KernelBackend, capability_major: int, dtype: torch.dtype) -> KernelBackend:
    """`fused` supplies attention, and the variants that only LLaDA-8B, Dream and SDAR-MoE need."""
    is_fp32 = dtype == torch.float32
    router_tile = FP32_MOE[16] if is_fp32 else KernelConfig(64, 128, 64, 4, 4)

    def select_experts(x: Tensor, weight: Tensor, bias: Tensor, config: RouterConfig) -> TensorPair:
        if (
            config.scoring_func == "softmax"
            or config.num_fused_shared
            or config.renormalize != (config.top_k > 1)
        ):
            return fused.select_experts(x, weight, bias, config)
        return router.select_experts(x, weight, bias, config, kernel_config=router_tile)

    return replace(
        fused,
        linear=reference.linear,
        gated_linear=None,
        fused_add_rms_norm=fused_add_rms_norm,
        apply_qk_norm_rope=apply_qk_norm_rope,
        silu_and_mul=elementwise.silu_and_mul,
        select_experts=select_experts,
        fused_experts=partial(
            fused_experts, configs=FP32_MOE if is_fp32 else H100_MOE if capability_major == 9 else A100_MOE
        ),
        sample_tokens=sample_tokens,
    )


def fused_add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, output: str = "float"
) -> TensorPair:
    assert output == "float", "INT8 needs the fused kernels"
    return elementwise.fused_add_rms_norm(x, residual, weight, eps)


def apply_qk_norm_rope(
    qkv: Tensor, num_kv_heads: int, q_weight: Tensor | None, k_weight: Tensor | None, eps: float,
    cos: Tensor, sin: Tensor, cache: KVCache | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    if q_weight is None or k_weight is None:
        return rope.apply_qk_norm_rope(qkv, num_kv_heads, q_weight, k_weight, eps, cos, sin, cache)
    query, keys, values = qkv.split([qkv.shape[1] - 2 * num_kv_heads, num_kv_heads, num_kv_heads], dim=1)
    query = elementwise.apply_qk_norm_rope(query, q_weight, eps, cos, sin)
    keys = elementwise.apply_qk_norm_rope(keys, k_weight, eps, cos, sin)
    return query, *reference.store_kv(keys, values, cache)


def sample_tokens(logits: Tensor, mask_id: int, inputs: TensorPair | None) -> TensorPair:
    """One pass over the logits per sample."""
    if inputs is None or inputs[0].ndim == 1:
        return sampling.sample_tokens(logits, mask_id, inputs)
    token_ids, confidences = zip(
        *(
            sampling.sample_tokens(logits, mask_id, sample_inputs)
            for sample_inputs in zip(*inputs, strict=True)
        ),
        strict=True,
    )
    return torch.stack(token_ids), torch.stack(confidences)
