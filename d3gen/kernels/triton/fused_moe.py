"""The experts as two grouped GEMMs. The next norm computes their weighted sum."""

from torch import Tensor

from d3gen.kernels.metadata import ExpertOutputs
from d3gen.kernels.quantization import Operand, QuantizedTensor
from d3gen.kernels.triton.configs import GemmConfigs
from d3gen.kernels.triton.gemm import launch_gemm
from d3gen.kernels.triton.moe_align import moe_align_block_size


def fused_experts(
    x: Operand,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Operand,
    down: Operand,
    shared: Tensor | None,
    configs: GemmConfigs,
) -> ExpertOutputs:
    assert shared is None, "fuse_shared_experts must run first"
    config = configs.select_moe(topk_ids.numel() // len(down), isinstance(down, QuantizedTensor))
    alignment = moe_align_block_size(topk_ids, len(down), config.block_m)
    activations = launch_gemm(x, gate_up, config, is_gated=True, alignment=alignment)
    outputs = launch_gemm(activations, down, config, alignment=alignment)
    return ExpertOutputs(outputs, alignment.sorted_indices, topk_weights)
