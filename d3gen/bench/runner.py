"""Runs the workload at each batch size, on either engine."""

import resource
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from d3gen.bench.flops import count_flops, count_tokens
from d3gen.bench.profiler import profile_steps
from d3gen.bench.results import Point
from d3gen.bench.workload import create_decoding, create_network, create_requests, round_gen_lengths
from d3gen.engine.engine import Engine
from d3gen.engine.interface import EngineProtocol, RequestStream, decode_all
from d3gen.engine.memory import check_free_memory
from d3gen.kernels import Quantization
from d3gen.kernels.backend import BackendName, select_decoding_backend
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.registry import Architecture
from d3gen.models.weights import save_weights
from d3gen.power.sampler import PowerSampler
from d3gen.records import Request


@dataclass(frozen=True)
class BenchmarkRunner:
    architecture: Architecture
    device: torch.device
    dtype: torch.dtype
    gemm_rate: float
    batch_sizes: list[int | None]  # None: the default
    requests: int | None
    equal_lengths: bool

    def run_native(
        self, kernels: BackendName, quantization: Quantization | None = None, deterministic: bool = False
    ) -> Iterator[Point]:
        backend = select_decoding_backend(kernels, self.device, self.dtype, quantization, deterministic)
        check_free_memory(self.architecture, self.device, self.dtype, quantization=quantization)
        network = create_network(self.architecture, self.device, self.dtype, quantization)
        decoding = create_decoding(self.architecture)
        for size in self.batch_sizes:
            with closing(Engine(network, self.architecture.family, backend, size)) as engine:
                point = self._measure(engine)
                point.peak_memory_bytes = self._get_peak_memory()
                full_batch = self._create_requests(engine.batch_size)
                point.operations, point.effective_experts = profile_steps(engine, full_batch, decoding)
            yield point

    def run_sglang(self, kernels: BackendName, tensor_parallel: int) -> Iterator[Point]:
        from d3gen.engine.sglang.engine import SglangEngine

        with ExitStack() as stack:
            if isinstance(self.architecture, Checkpoint):
                directory = self.architecture.directory
            else:
                directory = Path(stack.enter_context(TemporaryDirectory(prefix="d3gen-bench-")))
                state = create_network(self.architecture, self.device, self.dtype).state_dict()
                save_weights(state, self.architecture, directory, self.dtype)
                del state
            torch.cuda.empty_cache()
            for size in self.batch_sizes:
                engine = SglangEngine.load(
                    directory,
                    create_decoding(self.architecture),
                    device=str(self.device),
                    dtype=str(self.dtype).removeprefix("torch."),
                    batch_size=size,
                    tensor_parallel=tensor_parallel,
                    kernels=kernels,
                )
                with closing(engine):
                    yield self._measure(engine)

    def _measure(self, engine: EngineProtocol) -> Point:
        """Times the workload from the first prefill until the last request finishes."""
        decoding, on_gpu = create_decoding(self.architecture), self.device.type == "cuda"
        attention = self.architecture.family.attention
        count = self.requests or max(2, engine.batch_size * (4 if on_gpu and attention.uses_kv_cache else 1))
        requests = self._create_requests(count)
        stream = engine.open(decoding)
        if on_gpu:
            self._warm_up(stream, engine.batch_size)
        with PowerSampler(engine.gpu_uuids, None) as power:
            start = time.perf_counter()
            trajectories = decode_all(stream, requests)
            seconds = time.perf_counter() - start
        tokens = sum(len(trajectory.output_ids) for trajectory in trajectories)
        num_flops = count_flops(
            self.architecture.model_config, count_tokens(requests, decoding, attention.uses_kv_cache)
        )
        return Point(
            batch_size=engine.batch_size,
            requests=count,
            tokens=tokens,
            seconds=seconds,
            tokens_per_second=tokens / seconds,
            tokens_per_forward=tokens / sum(trajectory.steps for trajectory in trajectories),
            gflop_per_token=num_flops / tokens / 1e9,
            matmul_share=num_flops / seconds / self.gemm_rate / max(1, len(engine.gpu_uuids)),
            joules_per_token=None if power.energy_j is None else power.energy_j / tokens,
        )

    def _warm_up(self, stream: RequestStream, batch_size: int) -> None:
        """A short job that drains through every size, so that kernels and graphs are built beforehand."""
        decode_all(stream, self._create_requests(batch_size, is_warmup=True))

    def _create_requests(self, count: int, is_warmup: bool = False) -> list[Request]:
        decoding = create_decoding(self.architecture)
        requests = create_requests(decoding, count, self.equal_lengths and not is_warmup, seed=int(is_warmup))
        if is_warmup:
            requests = [replace(request, gen_length=1 + request.key[0] % 48) for request in requests]
        return round_gen_lengths(requests, self.architecture.family, decoding.block_length)

    def _get_peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # the process's, so far
