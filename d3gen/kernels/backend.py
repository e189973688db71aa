from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Literal, get_args

import torch
from torch import Tensor

from d3gen.errors import InputError
from d3gen.kernels import Quantization, RouterConfig, cpu, reference
from d3gen.kernels.metadata import AttentionMetadata, ExpertOutputs
from d3gen.kernels.quantization import Operand

type TensorPair = tuple[Tensor, Tensor]
BackendName = Literal["auto", "plain", "triton"]


@dataclass(frozen=True)
class KernelBackend:
    """One implementation of each operation. The defaults, from `reference`, define what each computes."""

    linear: Callable[..., Tensor] = reference.linear
    gated_linear: Callable[..., Tensor] | None = None  # where `linear` and `silu_and_mul` are fused
    fused_add_rms_norm: Callable[..., tuple[Operand, Tensor]] = reference.fused_add_rms_norm
    apply_qk_norm_rope: Callable[..., tuple[Tensor, Tensor, Tensor]] = reference.apply_qk_norm_rope
    paged_attention: Callable[[Tensor, Tensor, Tensor, AttentionMetadata], Tensor] = reference.paged_attention
    varlen_attention: Callable[..., Tensor] = reference.varlen_attention
    silu_and_mul: Callable[[Tensor], Tensor] = reference.silu_and_mul
    select_experts: Callable[[Tensor, Tensor, Tensor, RouterConfig], TensorPair] = reference.select_experts
    fused_experts: Callable[..., Tensor | ExpertOutputs] = reference.fused_experts
    sample_tokens: Callable[[Tensor, int, TensorPair | None], TensorPair] = reference.sample_tokens

    @property
    def uses_triton(self) -> bool:
        return self.paged_attention is not reference.paged_attention


REFERENCE_BACKEND = KernelBackend()
CPU_BACKEND = replace(
    REFERENCE_BACKEND, linear=cpu.linear, select_experts=cpu.select_experts, fused_experts=cpu.fused_experts
)


def select_backend(
    name: BackendName, device: torch.device, dtype: torch.dtype, fused: bool = False
) -> KernelBackend:
    """`auto` is Triton wherever it runs. `plain` is PyTorch operators alone.

    The `fused` Triton kernels are batch-invariant, and the only ones with INT8.
    """
    if name not in get_args(BackendName):
        raise InputError(f"kernels must be auto, plain or triton, not {name!r}")
    if name == "plain" or (name == "auto" and not supports_triton(device)):
        return CPU_BACKEND if device.type == "cpu" else REFERENCE_BACKEND
    if not find_spec("triton"):
        raise InputError("The triton package, which is Linux-only, is not installed. Use --kernels plain.")
    from d3gen.kernels.triton.backend import select_triton_backend

    return select_triton_backend(device, dtype, fused)


def select_decoding_backend(
    name: BackendName,
    device: torch.device,
    dtype: torch.dtype,
    quantization: Quantization | None,
    deterministic: bool,
) -> KernelBackend:
    backend = select_backend(name, device, dtype, fused=deterministic or bool(quantization))
    if deterministic and not backend.uses_triton:
        raise InputError(
            f"deterministic needs the Triton kernels, but kernels={name} on {device} selects PyTorch's, "
            "whose reduction order depends on the batch"
        )
    return backend


def supports_triton(device: torch.device) -> bool:
    """Triton supports NVIDIA GPUs from the A100 on. A ROCm build of torch also calls its devices cuda."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and bool(find_spec("triton"))
