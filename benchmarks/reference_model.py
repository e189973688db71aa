"""A LLaDA2 checkpoint as transformers' Glm4MoeForCausalLM, which computes the same function.

The peers run on it, and the tests compare d3gen's network with it. It uses none of d3gen's code.
"""

import json

import torch
from safetensors.torch import load_file
from transformers import Glm4MoeConfig, Glm4MoeForCausalLM

SAME_FIELDS = [
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "moe_intermediate_size", "num_experts_per_tok", "n_group",
    "first_k_dense_replace", "routed_scaling_factor", "partial_rotary_factor", "rope_theta", "rms_norm_eps",
    "topk_group", "norm_topk_prob", "max_position_embeddings", "tie_word_embeddings",
]  # fmt: skip
RENAMES = {
    "word_embeddings": "embed_tokens",
    ".attention.": ".self_attn.",
    ".dense.": ".o_proj.",
    "query_layernorm": "q_norm",
    "key_layernorm": "k_norm",
    "expert_bias": "e_score_correction_bias",
}


def load_glm4_moe(directory):
    files = directory.glob("model*.safetensors")
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    return convert_to_glm4_moe(json.loads((directory / "config.json").read_text()), tensors, "cpu")


def convert_to_glm4_moe(vendor, tensors, device):
    """From the vendor's config and tensors."""
    config = Glm4MoeConfig(
        **{field: vendor[field] for field in SAME_FIELDS},
        n_routed_experts=vendor["num_experts"],
        n_shared_experts=vendor["num_shared_experts"],
        use_qk_norm=True,
        attention_bias=False,
    )
    rows = [
        heads * config.head_dim for heads in (config.num_attention_heads, *[config.num_key_value_heads] * 2)
    ]
    state = {}
    for name, tensor in tensors.items():
        for old, new in RENAMES.items():
            name = name.replace(old, new)
        if "query_key_value" in name:
            for part, piece in zip(("q_proj", "k_proj", "v_proj"), tensor.split(rows), strict=True):
                state[name.replace("query_key_value", part)] = piece
        else:
            state[name] = tensor
    model, loading = Glm4MoeForCausalLM.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=state["model.norm.weight"].dtype,
        device_map=device,
        experts_implementation="eager",
        output_loading_info=True,
    )
    if any(loading.values()):
        raise ValueError(f"the tensors do not fit Glm4MoeForCausalLM: {loading}")
    return model.eval()


def create_additive_mask(start, end, block_length):
    """[1, 1, end - start, end]: 0 where a position from `start` on may look, -inf elsewhere."""
    blocks = torch.arange(end) // block_length
    return torch.where(blocks[None] <= blocks[start:, None], 0.0, -torch.inf)[None, None]
