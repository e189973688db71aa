import os
from functools import partial

import torch
import triton

from d3gen.errors import InputError
from d3gen.kernels.backend import KernelBackend
from d3gen.kernels.triton.configs import get_gpu_configs
from d3gen.kernels.triton.fused_moe import fused_experts
from d3gen.kernels.triton.gemm import linear
from d3gen.kernels.triton.norm import fused_add_rms_norm
from d3gen.kernels.triton.paged_attention import paged_attention
from d3gen.kernels.triton.rope import apply_qk_norm_rope
from d3gen.kernels.triton.router import select_experts
from d3gen.kernels.triton.sampling import sample_tokens
from d3gen.kernels.triton.unfused.backend import create_unfused_backend
from d3gen.kernels.triton.varlen_attention import varlen_attention


def select_triton_backend(device: torch.device, dtype: torch.dtype, fused: bool) -> KernelBackend:
    is_interpreted = triton.knobs.runtime.interpret
    if device.type == "cpu" and not is_interpreted:
        raise InputError("The Triton kernels need a CUDA device. Use --kernels plain on the CPU.")
    if is_interpreted and dtype == torch.bfloat16:
        raise InputError("Triton's interpreter is wrong in bfloat16. Unset TRITON_INTERPRET, or use float32.")
    as_a100 = device.type != "cuda" or os.environ.get("D3GEN_AS_A100") == "1"
    return create_triton_backend(8 if as_a100 else torch.cuda.get_device_capability(device)[0], dtype, fused)


def create_triton_backend(capability_major: int, dtype: torch.dtype, fused: bool) -> KernelBackend:
    configs = get_gpu_configs(capability_major, dtype)
    backend = KernelBackend(
        linear=partial(linear, configs=configs.gemm),
        gated_linear=partial(linear, configs=configs.gemm, is_gated=True),
        fused_add_rms_norm=fused_add_rms_norm,
        apply_qk_norm_rope=apply_qk_norm_rope,
        paged_attention=partial(paged_attention, config=configs.attention),
        varlen_attention=partial(varlen_attention, config=configs.attention),
        select_experts=partial(select_experts, configs=configs.gemm),
        fused_experts=partial(fused_experts, configs=configs.gemm),
        sample_tokens=sample_tokens,
    )
    return backend if fused else create_unfused_backend(backend, capability_major, dtype)
