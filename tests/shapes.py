"""Small random models, and an uncached reference forward."""

import json

import torch
from support import GOLDEN
from torch.nn.functional import scaled_dot_product_attention

from d3gen.models.weights import create_random_network

# No size is a power of two, and the head size is not hidden / heads.
ODD_CONFIG = json.loads((GOLDEN / "llada2" / "config.json").read_text()) | {
    "hidden_size": 72,
    "head_dim": 24,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 100,
    "moe_intermediate_size": 20,
    "num_experts": 18,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 5,
    "num_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "rope_theta": 10000,
    "vocab_size": 203,
    "pad_token_id": 200,
}


def create_peaked_network(shape, seed=0):
    """Random weights, large enough that every part matters and confidences are far from ties."""
    network = create_random_network(shape, "cpu", torch.float32, seed)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1:
            tensor.add_(torch.randn(tensor.shape, generator=generator), alpha=0.1)
        else:
            tensor.mul_(30 if name in ("lm_head.weight", "embed_tokens.weight") else 6)
    return network


@torch.no_grad()
def compute_block_logits(network, ids, block_length):
    positions = torch.arange(len(ids), device=ids.device)
    blocks = positions // block_length

    def attend(_, *qkv):
        heads_first = (x.transpose(0, 1) for x in qkv)
        mask = blocks[None] <= blocks[:, None]
        return scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1)

    return network.compute_logits(network(ids, positions, attend))
