"""Dream: Qwen2's layers with full attention. Its logits are shifted, and it ranks masks by entropy."""

from d3gen.models.config import (
    QWEN_TENSOR_NAMES,
    FullAttention,
    HfConfig,
    ModelConfig,
    ModelFamily,
    SpecialTokens,
    check_config,
    parse_common_fields,
)


def parse_config(config: HfConfig) -> ModelConfig:
    check_config(config, tie_word_embeddings=False)
    return ModelConfig(**parse_common_fields(config), qk_norm=False, qkv_bias=True)


DREAM = ModelFamily(
    name="Dream",
    model_type="Dream",
    parse_config=parse_config,
    tensor_names=QWEN_TENSOR_NAMES,
    tokens=SpecialTokens(
        mask_tokens=("<|mask|>",),
        stop_tokens=("<|im_end|>", "<|endoftext|>"),
        released_vocab_size=152064,
        released_mask_id=151666,
        released_stop_ids=(151643,),
    ),
    attention=FullAttention(logits_shift=1),
    block_length=32,
    gen_length=512,
    threshold=None,
    threshold_rule="entropy",
)
