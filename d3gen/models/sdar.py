"""SDAR and SDAR-MoE: the layers of Qwen3 and Qwen3-MoE with block-causal attention."""

from dataclasses import replace

from d3gen.kernels import RouterConfig
from d3gen.models.config import (
    QWEN_TENSOR_NAMES,
    BlockCausalAttention,
    HfConfig,
    ModelConfig,
    ModelFamily,
    SpecialTokens,
    check_config,
    parse_common_fields,
)


def parse_config(config: HfConfig) -> ModelConfig:
    check_config(config, attention_bias=False, use_sliding_window=False)
    return ModelConfig(**parse_common_fields(config))


SDAR = ModelFamily(
    name="SDAR",
    model_type="sdar",
    parse_config=parse_config,
    tensor_names=QWEN_TENSOR_NAMES,
    tokens=SpecialTokens(
        mask_tokens=("<|MASK|>", "<MASK>"),
        stop_tokens=("<|im_end|>", "<|endoftext|>"),
        released_vocab_size=151936,
        released_mask_id=151669,
        released_stop_ids=(151645, 151643),
    ),
    attention=BlockCausalAttention(),
    block_length=4,
    has_block_variants=True,
    threshold=0.85,
)


def parse_moe_config(config: HfConfig) -> ModelConfig:
    dense_layers, period = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step", 1)
    layers = range(period - 1, config["num_hidden_layers"], period)
    return replace(
        parse_config(config),
        moe_layers=tuple(layer for layer in layers if layer not in dense_layers),
        moe_intermediate_size=config["moe_intermediate_size"],
        router=RouterConfig(
            num_experts=config["num_experts"],
            top_k=config["num_experts_per_tok"],
            scoring_func="softmax",
            renormalize=config.get("norm_topk_prob", False),
        ),
    )


SDAR_MOE = replace(SDAR, name="SDAR-MoE", model_type="sdar_moe", parse_config=parse_moe_config)
