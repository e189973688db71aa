"""The hot operations: a PyTorch reference, a CPU backend and a Triton backend behind one interface."""

from dataclasses import dataclass
from typing import Literal

# Defined here so that the scheduler, the settings and the model configs need no torch.
PAGE_SIZE = 32  # positions in a KV cache page
Quantization = Literal["int8"]


@dataclass(frozen=True)
class RouterConfig:
    """A token takes its best `top_k` experts among the best `topk_group` of `num_groups` groups."""

    num_experts: int
    top_k: int
    num_groups: int = 1
    topk_group: int = 1
    scaling_factor: float = 1.0
    scoring_func: Literal["sigmoid", "softmax"] = "sigmoid"
    renormalize: bool = True
    num_fused_shared: int = (
        0  # shared experts stacked after the routed ones; every token takes each, weight 1
    )
