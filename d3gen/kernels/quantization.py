"""The INT8 format of weights and activations, and its PyTorch reference.

A row is multiplied by a block-diagonal Hadamard matrix, then rounded with one scale. The rotation spreads an
outlier channel over its group. It is orthogonal, so rotating both operands leaves a GEMM's result unchanged.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

MAX_HADAMARD_SIZE = 64
_CHUNK_ELEMENTS = 1 << 26  # bounds the fp32 copies of a layer's stacked experts


@dataclass(frozen=True)
class QuantizedTensor:
    values: Tensor  # [..., K] int8
    scales: Tensor  # [...] fp32; NaN or inf for a row that is not finite
    dtype: torch.dtype  # of the original, and of a GEMM's output
    original: Tensor | None = None  # kept for the router, which is not quantized

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int | slice | Tensor) -> Self:
        return replace(self, values=self.values[index], scales=self.scales[index], original=None)

    def dequantize(self) -> Tensor:
        """The rotated rows in fp32."""
        return self.values * self.scales[..., None]


type Operand = Tensor | QuantizedTensor


def get_log_hadamard_size(row_length: int) -> int:
    """log2 of the largest power of two, up to the maximum, that divides `row_length`."""
    return min(MAX_HADAMARD_SIZE, row_length & -row_length).bit_length() - 1


def rotate_rows(x: Tensor) -> Tensor:
    """x [M, K] -> fp32 [M, K], by Sylvester's Hadamard matrix."""
    matrix = x.new_ones(1, 1, dtype=torch.float32)
    for _ in range(get_log_hadamard_size(x.shape[1])):
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return (x.float().reshape(-1, len(matrix)) @ (matrix / len(matrix) ** 0.5)).view(x.shape)


def quantize(x: Tensor) -> QuantizedTensor:
    values, scales = [], []
    for chunk in x.flatten(0, -2).split(max(1, _CHUNK_ELEMENTS // x.shape[-1])):
        rotated = rotate_rows(chunk)
        scales.append(rotated.abs().amax(1) / 127)
        values.append(rotated.div_(scales[-1][:, None].clamp(min=1e-30)).round_().to(torch.int8))
    return QuantizedTensor(torch.cat(values).view(x.shape), torch.cat(scales).view(x.shape[:-1]), x.dtype)


def quantized_linear(x: Operand, weight: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    x = x if isinstance(x, QuantizedTensor) else quantize(x)
    output = (x.values.float() @ weight.values.float().T) * x.scales[:, None] * weight.scales
    return (output if bias is None else output + bias).to(x.dtype)
