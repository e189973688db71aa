"""A step's time by operation, and the device's GEMM rate."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from d3gen.engine.engine import Engine
from d3gen.kernels.backend import KernelBackend, select_backend
from d3gen.records import Decoding, Request

_UNTIMED_STEPS, _TIMED_STEPS = 6, 13  # past the first prefill, then one block and its commit
_JSON_KEYS = {
    "fused_add_rms_norm": "add_norm", "apply_qk_norm_rope": "rotate", "paged_attention": "attend",
    "silu_and_mul": "swiglu", "gated_linear": "swiglu", "varlen_attention": "attend",
    "select_experts": "route", "fused_experts": "experts", "sample_tokens": "pick",
}  # fmt: skip


class DeviceTimer:
    """Timestamps in the device's stream, recorded without synchronizing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def record(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def get_elapsed(self, start: Any, end: Any) -> float:
        if self._device.type == "cpu":
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000


@torch.inference_mode()
def measure_gemm_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of a large square GEMM: the median of several, after a first that warms up."""
    size, timer, times = 2048 if device.type == "cpu" else 8192, DeviceTimer(device), []
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    linear = select_backend("plain", device, dtype).linear
    for _ in range(10):
        start = timer.record()
        linear(matrix, matrix)
        times.append(timer.get_elapsed(start, timer.record()))
    return 2 * size**3 / sorted(times[1:])[4]


def profile_steps(
    engine: Engine, requests: list[Request], decoding: Decoding
) -> tuple[dict[str, float], float | None]:
    """Each operation's fraction of a few full steps, and the mean of `_count_effective_experts` over them."""
    timer, model = DeviceTimer(engine.device), engine.runner.model
    spans: list[tuple[str, Any, Any]] = []
    routed_ids: list[Tensor] = []

    def wrap_timed(name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start = timer.record()
            result = operation(*arguments)
            is_head = name == "linear" and arguments[1] is model.network.lm_head.weight
            spans.append(("head" if is_head else _JSON_KEYS.get(name, name), start, timer.record()))
            if name == "select_experts":
                routed_ids.append(result[0])
            return result

        return run

    stream = engine.open(decoding)
    for request in requests[: engine.batch_size]:
        stream.submit(request)
    for _ in range(_UNTIMED_STEPS):
        stream.step()
    kernels = KernelBackend(**{name: wrap_timed(name, op) for name, op in vars(model.kernels).items() if op})
    with engine.runner.override_kernels(kernels):
        start = timer.record()
        for _ in range(_TIMED_STEPS):
            stream.step()
        total = timer.get_elapsed(start, timer.record())

    seconds: Counter[str] = Counter()
    for name, start, end in spans:
        seconds.update({name: timer.get_elapsed(start, end)})
    fractions = {name: spent / total for name, spent in seconds.most_common()}
    effective_experts = (
        sum(map(_count_effective_experts, routed_ids)) / len(routed_ids) if routed_ids else None
    )
    return fractions | {"other": 1 - sum(fractions.values())}, effective_experts


def _count_effective_experts(topk_ids: Tensor) -> float:
    """exp(entropy) of tokens_per_expert: all of its experts if even, top_k if the routing is degenerate."""
    return torch.special.entr(topk_ids.flatten().bincount() / topk_ids.numel()).sum().exp().item()
