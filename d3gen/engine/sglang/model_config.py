"""The model directory that SGLang loads: links to the validated weights, and a generated config.

SGLang never sees the checkpoint's code or pickles. Nor does it see fields that the vendor's code ignores
and SGLang would obey, such as `norm_topk_prob` and `router_dtype`.
"""

from pathlib import Path
from typing import Any

from d3gen.engine.sglang.protocol import MODEL_TYPE
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.registry import Architecture
from d3gen.utils.atomic_io import write_json

# SGLang's, by model_type
MODEL_CLASSES = {
    "llada2_moe": "LLaDA2MoeModelLM",
    "sdar": "SDARForCausalLM",
    "sdar_moe": "SDARMoeForCausalLM",
}


def write_model_directory(checkpoint: Checkpoint, block_length: int, directory: Path) -> None:
    directory.mkdir()
    for index, file in enumerate(sorted({tensor.file for tensor in checkpoint.tensors.values()})):
        (directory / f"model-{index:05d}.safetensors").symlink_to(file.resolve())
    write_json(directory / "config.json", _build_config(checkpoint, block_length))


def get_max_request_length(architecture: Architecture, block_length: int) -> int:
    """The last block may pass max_model_len, and SGLang requires a block and six slots beyond that."""
    return architecture.model_config.max_model_len + 2 * block_length + 8


def _build_config(architecture: Architecture, block_length: int) -> dict[str, Any]:
    model, model_type = architecture.model_config, architecture.family.model_type
    config = {
        "model_type": MODEL_TYPE,
        "architectures": [MODEL_CLASSES[model_type]],
        "vocab_size": model.vocab_size,
        "max_position_embeddings": get_max_request_length(architecture, block_length),
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_heads,
        "num_key_value_heads": model.num_kv_heads,
        "head_dim": model.head_dim,
        "rotary_dim": model.rotary_dim,
        "rope_theta": model.rope_theta,
        "rms_norm_eps": model.rms_norm_eps,
        "tie_word_embeddings": model.tie_word_embeddings,
        "intermediate_size": model.intermediate_size,
        "hidden_act": "silu",
        "use_bias": False,
        "use_qkv_bias": False,
    }
    if router := model.router:
        config |= {
            "first_k_dense_replace": model.num_layers - len(model.moe_layers),
            "moe_intermediate_size": model.moe_intermediate_size,
            "num_shared_experts": model.shared_intermediate_size // model.moe_intermediate_size,
            "num_experts": router.num_experts,
            "num_experts_per_tok": router.top_k,
            "n_group": router.num_groups,
            "topk_group": router.topk_group,
            "routed_scaling_factor": router.scaling_factor,
            "norm_topk_prob": router.renormalize,
            "moe_router_enable_expert_bias": True,
            "score_function": router.scoring_func,
            "router_dtype": "fp32",
        }
    return config
