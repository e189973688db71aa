"""The JSON schema of `d3gen bench`, and its table. `d3gen report` reads it too: no torch here."""

from typing import Annotated

import msgspec

from d3gen.utils.formatting import format_table

_ROWS = {
    "requests": ("requests", "{:,}".format),
    "seconds": ("seconds", "{:,.1f}".format),
    "tokens_per_second": ("tokens/s", "{:,.1f}".format),
    "tokens_per_forward": ("tokens per forward (output tokens / steps)", "{:.2f}".format),
    "gflop_per_token": ("GFLOP needed per token", "{:.3g}".format),
    "matmul_share": ("fraction of the GEMM rate", "{:.0%}".format),
    "peak_memory_bytes": ("peak memory, GiB", lambda size: f"{size / 2**30:.1f}"),
    "joules_per_token": ("joules per token", "{:.3g}".format),
    "effective_experts": ("effective experts per layer", "{:.0f}".format),
}
OPERATION_LABELS = {  # by JSON key, where the two differ
    "add_norm": "RMSNorm", "rotate": "RoPE", "attend": "attention", "route": "router", "head": "lm_head",
    "pick": "sampling",
}  # fmt: skip


class Point(msgspec.Struct, kw_only=True):
    batch_size: Annotated[int, msgspec.Meta(ge=1)]
    requests: int | None = None
    tokens: int | None = None
    seconds: float | None = None
    tokens_per_second: float
    tokens_per_forward: float | None = None  # output tokens over denoising steps
    gflop_per_token: float | None = None  # that the workload needs, whatever the engine spends
    matmul_share: float | None = None
    joules_per_token: float | None = None
    # Known for the native engine only:
    peak_memory_bytes: int | float | None = None
    operations: dict[str, float] | None = {}  # fractions of a step's time
    effective_experts: float | None = None


class Results(msgspec.Struct, kw_only=True):
    model: str
    device: str
    dtype: str
    quantization: str | None = None
    deterministic: bool = False
    engine: str
    matmul_tflops: float | None = None
    sweep: Annotated[list[Point], msgspec.Meta(min_length=1)]

    @property
    def label(self) -> str:
        return f"{self.model} on {self.device}, {self.quantization or self.dtype}, {self.engine} engine"


def format_sweep(points: list[Point]) -> str:
    rows = []
    for field, (label, format_value) in _ROWS.items():
        values = [getattr(point, field) for point in points]
        rows.append([label, *("-" if value is None else format_value(value) for value in values)])
    profiles = [point.operations or {} for point in points]
    for key in profiles[-1]:
        label = f"time in {OPERATION_LABELS.get(key, key)}"
        rows.append([label, *(f"{profile.get(key, 0):.1%}" for profile in profiles)])
    return format_table(["batch size", *(str(point.batch_size) for point in points)], rows)
