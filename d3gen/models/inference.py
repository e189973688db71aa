"""In-place changes of weight layout for decoding. A model that has had them cannot be trained or saved."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from d3gen.kernels.quantization import quantize
from d3gen.models.transformer import DecoderLayer, Linear, MoELayer


@torch.no_grad()
def fuse_shared_experts(module: nn.Module) -> None:
    """Stack each shared expert after the routed ones, so that one grouped GEMM computes them all."""
    for layer in [layer for layer in module.modules() if isinstance(layer, MoELayer) and layer.shared_expert]:
        assert layer.shared_expert
        size = layer.down_proj.shape[2]  # a shared expert's intermediate size is a multiple of this
        gate_up = layer.shared_expert.gate_up_proj.weight.unflatten(0, (2, -1, size)).transpose(0, 1)
        down = layer.shared_expert.down_proj.weight.unflatten(1, (-1, size)).transpose(0, 1)
        layer.gate_up_proj = nn.Parameter(torch.cat([layer.gate_up_proj, gate_up.flatten(1, 2)]))
        layer.down_proj = nn.Parameter(torch.cat([layer.down_proj, down]))
        layer.router_config = replace(layer.router_config, num_fused_shared=len(down))
        layer.shared_expert = None


@torch.no_grad()
def quantize_weights(module: nn.Module) -> None:
    """Convert every projection to INT8. Embeddings, norms and routers keep their dtype."""
    fuse_shared_experts(module)
    for child in module.modules():
        if isinstance(child, DecoderLayer):
            child.is_quantized = True
        elif isinstance(child, Linear):
            _replace_parameter(child, "weight", quantize(child.weight))
        elif isinstance(child, MoELayer):
            _replace_parameter(child, "gate_up_proj", quantize(child.gate_up_proj))
            _replace_parameter(child, "down_proj", quantize(child.down_proj))


def _replace_parameter(module: nn.Module, name: str, value: Any) -> None:
    delattr(module, name)
    setattr(module, name, value)
