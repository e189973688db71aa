"""LoRA: adding adapters to a `Transformer`, and saving them merged and as a PEFT adapter."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from torch import Tensor, nn

from d3gen.kernels.backend import KernelBackend
from d3gen.models.registry import Architecture
from d3gen.models.transformer import MoELayer, Transformer
from d3gen.models.weight_mapping import get_weight_mappings
from d3gen.models.weights import save_tensors
from d3gen.training.kernels import fused_experts

_PROJECTIONS = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
_EXPERT_PROJECTIONS = ["gate_up_proj", "down_proj"]
_WEIGHT = "default.weight"  # of PEFT's default adapter


class ExpertLoRA(nn.Module):
    """One adapter per routed expert, applied with grouped GEMMs.

    PEFT's `target_parameters` would add B A to every expert's weight in each forward, and so would also
    compute each expert's full weight gradient.
    """

    def __init__(self, base_layer: MoELayer, rank: int, scaling: float) -> None:
        super().__init__()
        self.base_layer, self.scaling = base_layer, scaling
        self.lora_A, self.lora_B = nn.ParameterDict(), nn.ParameterDict()
        for name in _EXPERT_PROJECTIONS:
            weight = base_layer.get_parameter(name)
            num_experts, out_features, in_features = weight.shape
            bound = 1 / math.sqrt(in_features)  # PEFT's default initialization
            lora_a = torch.empty(num_experts, rank, in_features, device=weight.device).uniform_(-bound, bound)
            self.lora_A[name] = nn.Parameter(lora_a)
            self.lora_B[name] = nn.Parameter(lora_a.new_zeros(num_experts, out_features, rank))

    def forward(self, x: Tensor, kernels: KernelBackend) -> Tensor:
        adapters = [(self.lora_A[name], self.lora_B[name]) for name in _EXPERT_PROJECTIONS]

        def apply_merged(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *rest: Any) -> Any:
            weights = [
                (w + self.scaling * b @ a).to(w.dtype) for w, (a, b) in zip(rest, adapters, strict=False)
            ]
            return kernels.fused_experts(x, topk_ids, topk_weights, *weights, rest[2])

        apply_factors = partial(fused_experts, adapters=adapters, scaling=self.scaling)
        experts = apply_factors if kernels.fused_experts is fused_experts else apply_merged
        return self.base_layer(x, replace(kernels, fused_experts=experts))


def add_adapters(network: Transformer, rank: int, alpha: int, include_experts: bool) -> None:
    """Freeze `network`, and add fp32 adapters to its attention and MLP projections."""
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules=_PROJECTIONS), network)
    for module in network.modules():
        if isinstance(module, LoraLayer):
            module.lora_A.float()
            module.lora_B.float()
            module.cast_input_dtype_enabled = False  # autocast casts the adapter instead of the activations
    for layer in network.layers:
        if include_experts and isinstance(layer.mlp, MoELayer):
            layer.mlp = ExpertLoRA(layer.mlp, rank, alpha / rank)


def get_base_name(name: str) -> str:
    """A name without the wrappers of LoRA and gradient checkpointing."""
    return name.replace("._checkpoint_wrapped_module", "").replace(".base_layer", "")


def iterate_adapters(network: Transformer) -> Iterator[tuple[str, Tensor, Tensor]]:
    """(name of the base parameter, lora_A [..., r, in], lora_B [..., out, r])"""
    for path, module in network.named_modules():
        if isinstance(module, LoraLayer):
            yield (
                f"{get_base_name(path)}.weight",
                module.lora_A.get_parameter(_WEIGHT),
                module.lora_B.get_parameter(_WEIGHT),
            )
        elif isinstance(module, ExpertLoRA):
            for name in _EXPERT_PROJECTIONS:
                yield f"{get_base_name(path)}.{name}", module.lora_A[name], module.lora_B[name]


@torch.no_grad()
def merge_adapters(network: Transformer, scaling: float) -> dict[str, Tensor]:
    """Add the adapters to the base weights in place, and return a plain `Transformer`'s state dict."""
    state = {get_base_name(key): value for key, value in network.state_dict().items() if ".lora_" not in key}
    for name, lora_a, lora_b in iterate_adapters(network):
        state[name].copy_((lora_b @ lora_a).mul_(scaling).add_(state[name]))  # in fp32, rounded once
    return state


def save_adapter(
    network: Transformer,
    architecture: Architecture,
    directory: Path,
    base_model: str,
    rank: int,
    alpha: int,
) -> None:
    """Write a PEFT adapter for the vendor's model. The parts of a fused projection share its lora_A."""
    adapters = {name: (a.detach().cpu(), b.detach().cpu()) for name, a, b in iterate_adapters(network)}
    tensors, modules = {}, []
    for name, mapping in get_weight_mappings(architecture).items():
        if mapping.parameter in adapters:
            lora_a, lora_b = adapters[mapping.parameter]
            modules.append(name.removesuffix(".weight"))
            prefix = f"base_model.model.{modules[-1]}"
            tensors[f"{prefix}.lora_A.weight"] = lora_a[mapping.selection[:-1]].clone()
            tensors[f"{prefix}.lora_B.weight"] = lora_b[mapping.selection].clone()
    pattern = "|".join(sorted({re.sub(r"\d+", r"\\d+", re.escape(module)) for module in modules}))
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=pattern, base_model_name_or_path=base_model)
    config.save_pretrained(str(directory))
    save_tensors(tensors, directory / SAFETENSORS_WEIGHTS_NAME)
