"""Maps each checkpoint tensor to a slice of a fused or stacked `Transformer` parameter.

Validation, loading and saving all use this mapping.
"""

from collections.abc import Iterator
from typing import NamedTuple

from d3gen.models.config import ModelConfig
from d3gen.models.registry import Architecture


class WeightMapping(NamedTuple):
    parameter: str
    shape: tuple[int, ...]
    row_offset: int = 0
    expert: int | None = None

    @property
    def selection(self) -> tuple[int | slice, ...]:
        rows = slice(self.row_offset, self.row_offset + self.shape[0])
        return (rows,) if self.expert is None else (self.expert, rows)


type _Entries = Iterator[tuple[str, str, WeightMapping]]  # (role, projection name, mapping)


def get_weight_mappings(architecture: Architecture) -> dict[str, WeightMapping]:
    """Keyed by the vendor's tensor names."""
    config, names = architecture.model_config, architecture.family.tensor_names
    mappings = {
        names["embed_tokens"]: WeightMapping("embed_tokens.weight", (config.vocab_size, config.hidden_size)),
        names["norm"]: WeightMapping("norm.weight", (config.hidden_size,)),
    }
    if not config.tie_word_embeddings:
        mappings[names["lm_head"]] = WeightMapping("lm_head.weight", (config.vocab_size, config.hidden_size))
    for layer in range(config.num_layers):
        for role, projection, mapping in _map_layer(config, layer, architecture.family.mlp_projection_names):
            if role in names:
                name = names[role].format(layer=layer, expert=mapping.expert, projection=projection)
                mappings[name] = mapping._replace(parameter=f"layers.{layer}.{mapping.parameter}")
    return mappings


def _map_layer(config: ModelConfig, layer: int, mlp_names: tuple[str, str, str]) -> _Entries:
    """A family names either qkv_proj, or q_proj, k_proj and v_proj."""
    hidden_size, head_dim = config.hidden_size, config.head_dim
    q_size, kv_size = config.num_heads * head_dim, config.num_kv_heads * head_dim
    for role, shape in {
        "input_layernorm": (hidden_size,),
        "qkv_proj": (q_size + 2 * kv_size, hidden_size),
        **dict.fromkeys(("q_norm", "k_norm") if config.qk_norm else (), (head_dim,)),
        "o_proj": (hidden_size, q_size),
        "post_attention_layernorm": (hidden_size,),
    }.items():
        yield role, "", WeightMapping(f"{role}.weight", shape)
    for name, size, offset in (("q", q_size, 0), ("k", kv_size, q_size), ("v", kv_size, q_size + kv_size)):
        yield f"{name}_proj", "", WeightMapping("qkv_proj.weight", (size, hidden_size), offset)
        if config.qkv_bias:
            yield f"{name}_bias", "", WeightMapping("qkv_proj.bias", (size,), offset)

    def map_mlp(role: str, path: str, size: int, expert: int | None = None) -> _Entries:
        gate, up, down = mlp_names
        yield role, gate, WeightMapping(path.format("gate_up_proj"), (size, hidden_size), 0, expert)
        yield role, up, WeightMapping(path.format("gate_up_proj"), (size, hidden_size), size, expert)
        yield role, down, WeightMapping(path.format("down_proj"), (hidden_size, size), 0, expert)

    if config.router is None or layer not in config.moe_layers:
        yield from map_mlp("mlp", "mlp.{}.weight", config.intermediate_size)
        return
    yield "router", "", WeightMapping("mlp.router", (config.router.num_experts, hidden_size))
    yield "router_bias", "", WeightMapping("mlp.router_bias", (config.router.num_experts,))
    for expert in range(config.router.num_experts):
        yield from map_mlp("expert", "mlp.{}", config.moe_intermediate_size, expert)
    if config.shared_intermediate_size:
        yield from map_mlp("shared_expert", "mlp.shared_expert.{}.weight", config.shared_intermediate_size)
