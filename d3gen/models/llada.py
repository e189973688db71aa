"""LLaDA-8B and LLaDA-1.5: Llama's layers with full attention."""

from d3gen.models.config import (
    FullAttention,
    HfConfig,
    ModelConfig,
    ModelFamily,
    SpecialTokens,
    check_config,
    parse_common_fields,
)

_UNSUPPORTED_OPTIONS = (
    "alibi", "attention_layer_norm", "include_bias", "include_qkv_bias", "bias_for_layer_norm",
    "input_emb_norm", "scale_logits", "weight_tying", "multi_query_attention",
)  # fmt: skip


def parse_config(config: HfConfig) -> ModelConfig:
    check_config(config, block_type="llama", activation_type="silu", layer_norm_type="rms")
    check_config(config, rope=True, layer_norm_with_affine=True, block_group_size=1)
    check_config(config, **dict.fromkeys(_UNSUPPORTED_OPTIONS, False))
    standard_keys = {
        "vocab_size": config.get("embedding_size") or config["vocab_size"],
        "max_position_embeddings": config["max_sequence_length"],
        "num_hidden_layers": config["n_layers"],
        "hidden_size": config["d_model"],
        "num_attention_heads": config["n_heads"],
        "num_key_value_heads": config.get("n_kv_heads") or config["n_heads"],
        "intermediate_size": config.get("mlp_hidden_size") or config["mlp_ratio"] * config["d_model"],
        "tie_word_embeddings": False,  # the vendor's code reads weight_tying instead
    }
    return ModelConfig(**parse_common_fields({**config, **standard_keys}), qk_norm=False)


LLADA = ModelFamily(
    name="LLaDA",
    model_type="llada",
    parse_config=parse_config,
    tensor_names={
        "embed_tokens": "model.transformer.wte.weight",
        "norm": "model.transformer.ln_f.weight",
        "lm_head": "model.transformer.ff_out.weight",
        "input_layernorm": "model.transformer.blocks.{layer}.attn_norm.weight",
        "q_proj": "model.transformer.blocks.{layer}.q_proj.weight",
        "k_proj": "model.transformer.blocks.{layer}.k_proj.weight",
        "v_proj": "model.transformer.blocks.{layer}.v_proj.weight",
        "o_proj": "model.transformer.blocks.{layer}.attn_out.weight",
        "post_attention_layernorm": "model.transformer.blocks.{layer}.ff_norm.weight",
        "mlp": "model.transformer.blocks.{layer}.{projection}.weight",
    },
    mlp_projection_names=("ff_proj", "up_proj", "ff_out"),
    tokens=SpecialTokens(
        mask_tokens=("<|mdm_mask|>",),
        stop_tokens=("<|eot_id|>", "<|endoftext|>"),
        released_vocab_size=126464,
        released_mask_id=126336,
        released_stop_ids=(126348, 126081),
    ),
    attention=FullAttention(),
    block_length=32,
    gen_length=256,
    threshold=None,
    threshold_rule="at_least",
)
