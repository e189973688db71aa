"""GEMMs tuned for inference on a CPU. They record no gradients.

Intra-op threads lose a fifth of a 1 ms GEMM to synchronization, so each pool thread takes whole GEMMs.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, reduce
from threading import Barrier

import torch
from torch import Tensor

from d3gen.kernels import reference
from d3gen.kernels.quantization import Operand

# torch sends fp32 GEMMs to MKL, which leaves AVX-512 unused on AMD processors; oneDNN uses it, for twice
# the rate. With AVX2 alone, or few tokens, MKL is faster.
_USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_MIN_TOKENS, _ONEDNN_TOKEN_MULTIPLE = 32, 16
# MKL parallelizes a GEMM as wide as the LM head badly, so each thread takes chunks of its columns.
_MIN_CHUNKED_COLUMNS, _CHUNK_COLUMNS = 8192, 1024
_MAX_POOL_THREADS = 4  # they share the GIL, so further threads are intra-op threads
_MIN_PARALLEL_MULTIPLY_ADDS = 1 << 25
_OMP_PAUSE_SOFT = 1  # the threads restart, with their settings, when they are next needed
_pause_openmp = getattr(ctypes.CDLL(None), "omp_pause_resource_all", lambda kind: None)  # OpenMP 5.0


def linear(x: Operand, weight: Operand, bias: Tensor | None = None) -> Tensor:
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        return reference.linear(x, weight, bias)
    if _should_use_onednn(x, len(x)):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    if len(weight) < _MIN_CHUNKED_COLUMNS or (num_threads := count_threads(len(x) * weight.numel())) == 1:
        return reference.linear(x, weight, bias)
    output = x.new_empty(len(x), len(weight))
    chunks = list(zip(weight.split(_CHUNK_COLUMNS), output.split(_CHUNK_COLUMNS, 1), strict=True))
    map_partitions(lambda local: [torch.mm(x, w.T, out=out) for w, out in local], chunks, num_threads)
    return output if bias is None else output.add_(bias)


select_experts = partial(reference.select_experts, linear=linear)


def fused_experts(
    x: Operand, topk_ids: Tensor, topk_weights: Tensor, gate_up: Operand, down: Operand, shared: Tensor | None
) -> Tensor:
    if not isinstance(x, Tensor):
        return reference.fused_experts(x, topk_ids, topk_weights, gate_up, down, shared)

    def accumulate_experts(batches: Sequence[tuple[int, Tensor, Tensor]]) -> Tensor:
        output = torch.zeros_like(x, dtype=torch.float32)
        for expert, token_ids, weights in batches:
            activations = reference.silu_and_mul(linear(_gather_tokens(x, token_ids), gate_up[expert]))
            output.index_add_(0, token_ids, linear(activations, down[expert])[: len(token_ids)] * weights)
        return output

    batches = reference.group_by_expert(topk_ids, topk_weights)
    batches.sort(key=lambda batch: len(batch[1]))  # so that the threads get equal work
    num_threads = count_threads(3 * topk_ids.numel() * down.shape[1] * down.shape[2])
    routed = reduce(Tensor.add_, map_partitions(accumulate_experts, batches, num_threads)).to(x.dtype)
    return routed if shared is None else routed + shared


def _gather_tokens(x: Tensor, token_ids: Tensor) -> Tensor:
    """x[token_ids], padded for oneDNN.

    oneDNN generates code for each shape and caches the last 1,024. Every expert has its own token count,
    so without padding a step spends a quarter of its time on code generation.
    """
    if _should_use_onednn(x, len(token_ids)):
        token_ids = torch.cat([token_ids, token_ids[: -len(token_ids) % _ONEDNN_TOKEN_MULTIPLE]])
    return x.index_select(0, token_ids)


def _should_use_onednn(x: Tensor, num_tokens: int) -> bool:
    return _USE_ONEDNN and x.dtype == torch.float32 and num_tokens >= _ONEDNN_MIN_TOKENS


def count_threads(num_multiply_adds: int) -> int:
    is_large = num_multiply_adds >= _MIN_PARALLEL_MULTIPLY_ADDS
    return math.gcd(torch.get_num_threads(), _MAX_POOL_THREADS) if is_large else 1


def map_partitions[Job, Result](
    function: Callable[[Sequence[Job]], Result], jobs: Sequence[Job], num_threads: int
) -> list[Result]:
    """`function` on each thread's jobs. They are assigned round-robin, so no result depends on timing."""
    if num_threads == 1:
        return [function(jobs)]
    pool = _get_thread_pool(num_threads, torch.get_num_threads())
    _pause_openmp(_OMP_PAUSE_SOFT)  # its idle threads would spin for 8 ms, on the cores that the pool needs
    partitions = (jobs[index::num_threads] for index in range(num_threads))
    return list(pool.map(torch.inference_mode()(function), partitions))


@cache
def _get_thread_pool(num_threads: int, total_threads: int) -> ThreadPoolExecutor:
    barrier = Barrier(num_threads)

    def limit_intra_op_threads(_: int) -> None:
        torch.get_num_threads()  # a thread's first call takes the process's setting, and would undo ours
        torch.set_num_threads(total_threads // num_threads)
        barrier.wait()

    pool = ThreadPoolExecutor(num_threads, "gemm")
    list(pool.map(limit_intra_op_threads, range(num_threads)))
    torch.set_num_threads(total_threads)  # the setting is per thread, but new threads inherit the latest
    return pool
