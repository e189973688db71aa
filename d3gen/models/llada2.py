"""LLaDA2.0 and 2.1: a mixture of experts with grouped, bias-corrected sigmoid routing."""

from d3gen.errors import InputError
from d3gen.kernels import RouterConfig
from d3gen.models.config import (
    BlockCausalAttention,
    HfConfig,
    ModelConfig,
    ModelFamily,
    SpecialTokens,
    check_config,
    parse_common_fields,
)


def parse_config(config: HfConfig) -> ModelConfig:
    if config.get("expert_capacity"):
        raise InputError(
            "it is LLaDA2.2 (it sets expert_capacity), which routes and decodes by other rules than "
            "LLaDA2.0 and 2.1; its weights would load and give wrong results"
        )
    check_config(config, use_qk_norm=True, use_bias=False, use_qkv_bias=False)
    return ModelConfig(
        **parse_common_fields(config),
        moe_layers=tuple(range(config["first_k_dense_replace"], config["num_hidden_layers"])),
        router=RouterConfig(
            num_experts=config["num_experts"],
            top_k=config["num_experts_per_tok"],
            num_groups=config["n_group"],
            topk_group=config["topk_group"],
            scaling_factor=config["routed_scaling_factor"],
            renormalize=config["num_experts_per_tok"] > 1,
        ),
        moe_intermediate_size=config["moe_intermediate_size"],
        shared_intermediate_size=config["moe_intermediate_size"] * (config.get("num_shared_experts") or 0),
    )


LLADA2 = ModelFamily(
    name="LLaDA2",
    model_type="llada2_moe",
    parse_config=parse_config,
    tensor_names={
        "embed_tokens": "model.word_embeddings.weight",
        "norm": "model.norm.weight",
        "lm_head": "lm_head.weight",
        "input_layernorm": "model.layers.{layer}.input_layernorm.weight",
        "qkv_proj": "model.layers.{layer}.attention.query_key_value.weight",
        "q_norm": "model.layers.{layer}.attention.query_layernorm.weight",
        "k_norm": "model.layers.{layer}.attention.key_layernorm.weight",
        "o_proj": "model.layers.{layer}.attention.dense.weight",
        "post_attention_layernorm": "model.layers.{layer}.post_attention_layernorm.weight",
        "mlp": "model.layers.{layer}.mlp.{projection}.weight",
        "router": "model.layers.{layer}.mlp.gate.weight",
        "router_bias": "model.layers.{layer}.mlp.gate.expert_bias",
        "expert": "model.layers.{layer}.mlp.experts.{expert}.{projection}.weight",
        "shared_expert": "model.layers.{layer}.mlp.shared_experts.{projection}.weight",
    },
    tokens=SpecialTokens(
        mask_tokens=("<|mask|>",),
        stop_tokens=("<|endoftext|>", "<|role_end|>"),
        released_vocab_size=157184,
        released_mask_id=156895,
        released_stop_ids=(156892,),
    ),
    attention=BlockCausalAttention(),
    block_length=32,
    threshold=0.95,
    clamps_steps=True,
    supports_editing=True,
)
