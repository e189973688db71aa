"""The network with its loss: the module that a Trainer trains."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from d3gen.kernels.backend import REFERENCE_BACKEND, supports_triton
from d3gen.models.transformer import Transformer
from d3gen.training.attention import create_attention, create_sdpa_attention
from d3gen.training.kernels import TRAINING_BACKEND, compile_on_gpu

NUM_COPIES = 2  # a mask and its complement
LOGITS_PER_CHUNK = 1 << 28  # 512 MiB in bf16


class Objective(nn.Module):
    """d3LLM's loss: cross-entropy + entropy_weight x entropy, summed over a mask and its complement, over 4.

    The entropy is that of the sharpened prediction, where the argmax is already correct.
    With a weight of 0 this is plain masked diffusion, which is how the demo teacher learns.
    """

    def __init__(
        self,
        network: Transformer,
        entropy_weight: float = 0.0,
        entropy_temperature: float = 0.5,
        use_reference: bool = False,
    ):
        super().__init__()
        self.network = network
        self.entropy_weight = entropy_weight
        self.entropy_temperature = entropy_temperature
        self.use_reference = use_reference  # the reference kernels, and no compilation

    def tie_weights(self) -> None:
        """accelerate calls this after each move that would untie the head from the embedding."""
        self.network.tie_weights()

    def forward(
        self,
        input_ids: Tensor,  # [T]
        positions: Tensor,  # [T]
        key_ranges: Tensor,  # [4, T]: see `training.attention`
        segment_lengths: list[list[int]],  # per sequence: the tokens of its clean blocks, and of each copy
        scored_indices: Tensor,  # [S]: the tokens whose logits the loss reads
        labels: Tensor,  # [S]
        copies: Tensor,  # [S]: the noised copy that each belongs to
    ) -> dict[str, Tensor]:
        if self.use_reference:
            attention, kernels = create_sdpa_attention(key_ranges, segment_lengths), REFERENCE_BACKEND
        else:
            attention = create_attention(key_ranges, segment_lengths, self.network.config.head_dim)
            kernels = TRAINING_BACKEND
        hidden_states = self.network(input_ids, positions, attention, scored_indices, kernels)
        entropy = self.entropy_weight, self.entropy_temperature
        loss = compute_loss(self.network.lm_head, hidden_states, labels, copies, *entropy, self.use_reference)
        return {"loss": loss}


def compute_loss(
    lm_head: nn.Linear,
    hidden_states: Tensor,
    labels: Tensor,
    copies: Tensor,
    entropy_weight: float,
    entropy_temperature: float,
    use_reference: bool = False,
) -> Tensor:
    """Only one chunk of logits exists at a time: the backward pass recomputes each."""

    is_compiled = supports_triton(labels.device) and not use_reference
    function = _compiled_token_terms if is_compiled else _compute_token_terms

    def compute_terms(hidden_states: Tensor, labels: Tensor) -> Tensor:
        temperature = entropy_temperature if entropy_weight else None
        return function(lm_head(hidden_states), labels[:, None], temperature)

    # Without compilation a chunk has several fp32 copies, so it is smaller.
    max_logits = LOGITS_PER_CHUNK if is_compiled else LOGITS_PER_CHUNK // 4
    num_chunks = -(-len(labels) * lm_head.out_features // max_logits)
    if num_chunks <= 1:
        terms = compute_terms(hidden_states, labels)
    else:
        chunks = zip(hidden_states.chunk(num_chunks), labels.chunk(num_chunks), strict=True)
        terms = torch.cat([checkpoint(compute_terms, *chunk, use_reentrant=False) for chunk in chunks])
    cross_entropy, entropy, is_correct = terms.unbind(1)
    in_copy = copies == torch.arange(NUM_COPIES, device=copies.device)[:, None]  # [copies, S]
    entropy = _compute_masked_mean(entropy, in_copy & (is_correct > 0))
    return (_compute_masked_mean(cross_entropy, in_copy) + entropy_weight * entropy).sum() / 4


def _compute_token_terms(logits: Tensor, labels: Tensor, temperature: float | None) -> Tensor:
    """logits [S, V], labels [S, 1] -> [S, 3]: cross-entropy, entropy, and 1 where the argmax is correct."""
    logits = logits.float()
    cross_entropy = nn.functional.cross_entropy(logits, labels[:, 0], reduction="none")
    entropy = is_correct = torch.zeros_like(cross_entropy)
    if temperature is not None:
        sharpened = (logits / temperature).log_softmax(-1)
        entropy = -(sharpened.exp() * sharpened).sum(-1)
        is_correct = (logits.argmax(-1) == labels[:, 0]).float()
    return torch.stack([cross_entropy, entropy, is_correct], dim=1)


_compiled_token_terms = compile_on_gpu(_compute_token_terms)


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum(-1) / mask.sum(-1).clamp(min=1)
