"""The transformer that every family runs on, for decoding and for training.

It takes a flat batch of T tokens. The caller's `attention` function decides what each token attends to.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from d3gen.kernels import RouterConfig
from d3gen.kernels.backend import REFERENCE_BACKEND, KernelBackend
from d3gen.kernels.metadata import ExpertOutputs, KVCache
from d3gen.kernels.quantization import Operand, QuantizedTensor
from d3gen.models.config import ModelConfig

# (layer index, queries [T, A, D], keys [T, Akv, D], values [T, Akv, D]) -> [T, A, D]
# With a KV cache, the keys and values are the layer's whole cache, which by then holds the batch's.
type AttentionFunction = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class ForwardContext(NamedTuple):
    attention: AttentionFunction
    kernels: KernelBackend
    cos: Tensor  # [T, rotary_dim / 2] fp32
    sin: Tensor
    kv_cache: KVCache | None


class Linear(nn.Linear):
    """Multiplies with the kernel backend's GEMM. PEFT's wrappers pass `kernels` on to their base layer."""

    def forward(self, x: Operand, kernels: KernelBackend = REFERENCE_BACKEND) -> Tensor:
        return kernels.linear(x, self.weight, self.bias)


class MLP(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_up_proj = Linear(hidden_size, 2 * intermediate_size, bias=False)
        self.down_proj = Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Operand, kernels: KernelBackend) -> Tensor:
        if kernels.gated_linear:
            return self.down_proj(kernels.gated_linear(x, self.gate_up_proj.weight), kernels)
        return self.down_proj(kernels.silu_and_mul(self.gate_up_proj(x, kernels)), kernels)


class MoELayer(nn.Module):
    router_bias: Tensor

    def __init__(self, config: ModelConfig, router: RouterConfig) -> None:
        super().__init__()
        hidden_size, size = config.hidden_size, config.moe_intermediate_size
        self.router_config = router
        self.router = nn.Parameter(torch.empty(router.num_experts, hidden_size))
        self.register_buffer("router_bias", torch.empty(router.num_experts))  # fp32 for any weight dtype
        self.gate_up_proj = nn.Parameter(torch.empty(router.num_experts, 2 * size, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(router.num_experts, hidden_size, size))
        shared_size = config.shared_intermediate_size
        self.shared_expert = MLP(hidden_size, shared_size) if shared_size else None

    def forward(self, x: Operand, kernels: KernelBackend) -> Tensor | ExpertOutputs:
        router_input = x.original if isinstance(x, QuantizedTensor) else x
        assert router_input is not None
        topk_ids, topk_weights = kernels.select_experts(
            router_input, self.router, self.router_bias, self.router_config
        )
        shared = None if self.shared_expert is None else self.shared_expert(x, kernels)
        return kernels.fused_experts(x, topk_ids, topk_weights, self.gate_up_proj, self.down_proj, shared)


class DecoderLayer(nn.Module):
    is_quantized = False

    def __init__(self, config: ModelConfig, layer_index: int) -> None:
        super().__init__()
        self.config, self.layer_index = config, layer_index
        hidden_size, head_dim, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        num_qkv_heads = config.num_heads + 2 * config.num_kv_heads
        self.input_layernorm = nn.RMSNorm(hidden_size, eps)
        self.qkv_proj = Linear(hidden_size, num_qkv_heads * head_dim, bias=config.qkv_bias)
        # Without QK-norm their weights are None, which makes the kernel skip the norm.
        self.q_norm = nn.RMSNorm(head_dim, eps, elementwise_affine=config.qk_norm)
        self.k_norm = nn.RMSNorm(head_dim, eps, elementwise_affine=config.qk_norm)
        self.o_proj = Linear(config.num_heads * head_dim, hidden_size, bias=False)
        self.post_attention_layernorm = nn.RMSNorm(hidden_size, eps)
        router = config.router if layer_index in config.moe_layers else None
        self.mlp = MoELayer(config, router) if router else MLP(hidden_size, config.intermediate_size)

    def forward(
        self,
        x: Tensor | ExpertOutputs,
        residual: Tensor | None,
        context: ForwardContext,
        output_indices: Tensor | None,
    ) -> tuple[Tensor | ExpertOutputs, Tensor]:
        """The hidden state is residual + x: each addition is fused into the norm that follows it."""
        attention, kernels, cos, sin, cache = context
        config, eps, index = self.config, self.config.rms_norm_eps, self.layer_index
        cache = cache and KVCache(cache.keys[index], cache.values[index], cache.slot_mapping)
        qkv_format = mlp_format = "int8" if self.is_quantized else "float"
        if self.is_quantized and isinstance(self.mlp, MoELayer):
            mlp_format = "both"

        normed, residual = kernels.fused_add_rms_norm(
            x, residual, self.input_layernorm.weight, eps, qkv_format
        )
        qkv = self.qkv_proj(normed, kernels).unflatten(1, (-1, config.head_dim))
        queries, keys, values = kernels.apply_qk_norm_rope(
            qkv, config.num_kv_heads, self.q_norm.weight, self.k_norm.weight, eps, cos, sin, cache
        )
        attended = attention(index, queries, keys, values).flatten(1)
        if output_indices is not None:
            attended, residual = attended[output_indices], residual[output_indices]

        x, weight = self.o_proj(attended, kernels), self.post_attention_layernorm.weight
        normed, residual = kernels.fused_add_rms_norm(x, residual, weight, eps, mlp_format)
        return self.mlp(normed, kernels), residual


class Transformer(nn.Module):
    """Create one with the functions of `weights`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        # Optimizer checkpoints index the parameters in this order.
        self.embed_tokens = nn.Embedding.from_pretrained(
            torch.empty(config.vocab_size, config.hidden_size), freeze=False
        )
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        self.layers = nn.ModuleList(DecoderLayer(config, index) for index in range(config.num_layers))

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.weight.dtype

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        attention: AttentionFunction,
        output_indices: Tensor | None = None,
        kernels: KernelBackend = REFERENCE_BACKEND,
        kv_cache: KVCache | None = None,
    ) -> Tensor:
        """input_ids, positions [T] -> final hidden states [len(output_indices), H]; all T by default.

        The last layer computes only `output_indices` after its attention.
        """
        rotary_dim = self.config.rotary_dim
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device=input_ids.device) / rotary_dim
        angles = positions[:, None] * (1 / torch.full_like(exponents, self.config.rope_theta) ** exponents)
        context = ForwardContext(attention, kernels, angles.cos(), angles.sin(), kv_cache)

        x, residual = self.embed_tokens(input_ids), None
        for depth, layer in enumerate(self.layers, start=1):
            x, residual = layer(x, residual, context, output_indices if depth == len(self.layers) else None)
        return cast(
            Tensor, kernels.fused_add_rms_norm(x, residual, self.norm.weight, self.config.rms_norm_eps)[0]
        )

    def compute_logits(self, hidden_states: Tensor, kernels: KernelBackend = REFERENCE_BACKEND) -> Tensor:
        return self.lm_head(hidden_states, kernels)
