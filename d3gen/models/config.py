"""The hyperparameters and conventions of a model family. All families run on one `Transformer`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from d3gen.errors import InputError
from d3gen.kernels import RouterConfig
from d3gen.records import Decoding

type HfConfig = Mapping[str, Any]  # a checkpoint's config.json

QWEN_TENSOR_NAMES = {
    "embed_tokens": "model.embed_tokens.weight",
    "norm": "model.norm.weight",
    "lm_head": "lm_head.weight",
    "input_layernorm": "model.layers.{layer}.input_layernorm.weight",
    **{f"{name}_proj": f"model.layers.{{layer}}.self_attn.{name}_proj.weight" for name in "qkvo"},
    **{f"{name}_bias": f"model.layers.{{layer}}.self_attn.{name}_proj.bias" for name in "qkv"},
    **{f"{name}_norm": f"model.layers.{{layer}}.self_attn.{name}_norm.weight" for name in "qk"},
    "post_attention_layernorm": "model.layers.{layer}.post_attention_layernorm.weight",
    "mlp": "model.layers.{layer}.mlp.{projection}.weight",
    "router": "model.layers.{layer}.mlp.gate.weight",
    "expert": "model.layers.{layer}.mlp.experts.{expert}.{projection}.weight",
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    max_model_len: int
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int
    rope_theta: float
    rms_norm_eps: float
    tie_word_embeddings: bool
    intermediate_size: int
    qk_norm: bool = True
    qkv_bias: bool = False
    moe_layers: tuple[int, ...] = ()  # layer indices; every other layer has a dense MLP
    router: RouterConfig | None = None
    moe_intermediate_size: int = 0
    shared_intermediate_size: int = 0


class AttentionPolicy(Protocol):
    """Which positions a block attends to, and hence where blocks start and whether a KV cache is exact."""

    uses_kv_cache: bool
    logits_shift: int  # the logits at position i - logits_shift predict the token at i

    def get_first_block_start(self, prompt_length: int, block_length: int) -> int: ...

    def check_gen_length(self, gen_length: int, block_length: int) -> None: ...


class BlockCausalAttention:
    """A block attends to itself and to earlier blocks. AttentionMetadata are aligned to position 0."""

    uses_kv_cache = True
    logits_shift = 0

    def get_first_block_start(self, prompt_length: int, block_length: int) -> int:
        return prompt_length // block_length * block_length

    def check_gen_length(self, gen_length: int, block_length: int) -> None:
        """Any length is valid: the last block is decoded in full and then truncated."""


class FullAttention:
    """Every position attends to the whole canvas: the prompt and exactly gen_length further positions.

    So each step changes every key and value, and gen_length changes the result from the first token on.
    """

    uses_kv_cache = False

    def __init__(self, logits_shift: int = 0) -> None:
        self.logits_shift = logits_shift

    def get_first_block_start(self, prompt_length: int, block_length: int) -> int:
        return prompt_length

    def check_gen_length(self, gen_length: int, block_length: int) -> None:
        if gen_length % block_length:
            raise InputError(
                f"with full attention gen_length must be a multiple of block_length={block_length}, "
                f"not {gen_length}"
            )


@dataclass(frozen=True, kw_only=True)
class SpecialTokens:
    """The special tokens' strings, and their ids in the released checkpoints."""

    mask_tokens: tuple[str, ...]
    stop_tokens: tuple[str, ...]
    released_vocab_size: int
    released_mask_id: int
    released_stop_ids: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    name: str
    model_type: str
    parse_config: Callable[[HfConfig], ModelConfig]
    tensor_names: Mapping[str, str]  # a role in `weight_mapping` -> the vendor's tensor name
    tokens: SpecialTokens
    attention: AttentionPolicy
    mlp_projection_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # Default settings:
    block_length: int
    has_block_variants: bool = False  # a checkpoint's name or its config's block_size overrides block_length
    gen_length: int = 1024
    threshold: float | None
    # What a step unmasks besides its quota: a confidence above threshold, a confidence of at least threshold
    # (which also sets the quota to 1), or an entropy below entropy_threshold (which also ranks the quota).
    threshold_rule: Literal["above", "at_least", "entropy"] = "above"
    clamps_steps: bool = False  # a block takes at most min(steps, gen_length) steps
    supports_editing: bool = False

    def check_decoding(self, decoding: Decoding) -> None:
        """Reject settings that this family's decoding has no use for, or cannot follow."""
        if decoding.editing and not self.supports_editing:
            raise InputError(f"{self.name} has no token editing: leave editing_threshold unset")
        if self.threshold_rule != "entropy" and decoding.entropy_threshold is not None:
            raise InputError(f"{self.name} ranks by confidence: set threshold, not entropy_threshold")
        if self.threshold_rule == "entropy" and decoding.threshold not in (None, Decoding.threshold):
            raise InputError(f"{self.name} ranks by entropy: set entropy_threshold, not threshold")
        if self.attention.uses_kv_cache and decoding.full_canvas:
            raise InputError(f"full_canvas is for full attention, and {self.name} is block-causal")
        self.attention.check_gen_length(decoding.gen_length, decoding.block_length)


def check_config(config: HfConfig, **supported: Any) -> None:
    """Reject a config that sets a field to a value that `Transformer` does not implement."""
    for field, value in supported.items():
        if config.get(field) is not None and config[field] != value:
            raise InputError(f"it sets {field} to {config[field]!r}, and d3gen supports only {value!r}")


def parse_common_fields(config: HfConfig) -> dict[str, Any]:
    """The fields of a `ModelConfig` that have transformers' standard keys."""
    rope = {**config, **(config.get("rope_parameters") or {})}  # transformers 5 nests them when it saves
    check_config(rope, hidden_act="silu", rope_scaling=None, rope_type="default", quantization_config=None)
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return {
        key: config[key] for key in ("vocab_size", "hidden_size", "rms_norm_eps", "intermediate_size")
    } | {
        "max_model_len": config["max_position_embeddings"],
        "num_layers": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config["num_key_value_heads"],
        "head_dim": head_dim,
        "rotary_dim": int(head_dim * rope.get("partial_rotary_factor", 1.0)),
        "rope_theta": rope["rope_theta"],
        "tie_word_embeddings": config.get("tie_word_embeddings", False),
    }
