"""The FLOPs that the workload needs, counted from its lengths and the model's config."""

from collections.abc import Iterable
from dataclasses import dataclass

from d3gen.models.config import ModelConfig
from d3gen.records import Decoding, Request


@dataclass
class TokenCounts:
    num_tokens: int = 0  # through the transformer: prefill, commits and steps
    num_logits: int = 0  # also through the last layer's MLP and lm_head
    num_attention_pairs: int = 0


def count_tokens(requests: Iterable[Request], decoding: Decoding, uses_kv_cache: bool = True) -> TokenCounts:
    """For a decoding in which no confidence passes the threshold and only gen_length ends a sequence."""
    length, counts = decoding.block_length, TokenCounts()
    quotient, remainder = divmod(length, decoding.steps or length)
    for request in requests:
        prompt_length = len(request.prompt_ids)
        end = prompt_length + (request.gen_length or decoding.gen_length)
        for start in range(0 if uses_kv_cache else prompt_length, end, length):
            num_masks, steps = min(length, start + length - prompt_length), 0
            while num_masks > 0:
                counts.num_logits += num_masks
                num_masks -= quotient + (steps < remainder)
                steps += 1
            num_commits = start + length < end  # the last block needs none
            num_tokens = (steps + num_commits) * length if uses_kv_cache else steps * end
            counts.num_tokens += num_tokens
            counts.num_attention_pairs += num_tokens * (start + length if uses_kv_cache else end)
    return counts


def count_flops(config: ModelConfig, counts: TokenCounts) -> int:
    q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    after_attention = [q_size + _get_mlp_width(config, layer) for layer in range(config.num_layers)]
    per_token = config.num_layers * (q_size + 2 * kv_size) + sum(after_attention[:-1])
    per_logit = after_attention[-1] + config.vocab_size
    gemms = config.hidden_size * (counts.num_tokens * per_token + counts.num_logits * per_logit)
    return 2 * (gemms + counts.num_attention_pairs * config.num_layers * 2 * q_size)


def _get_mlp_width(config: ModelConfig, layer: int) -> int:
    """Active weights per token and hidden channel."""
    if config.router is None or layer not in config.moe_layers:
        return 3 * config.intermediate_size
    active_size = config.router.top_k * config.moe_intermediate_size + config.shared_intermediate_size
    return config.router.num_experts + 3 * active_size
