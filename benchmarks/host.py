"""The host's work per step with 1,024 sequences in flight, under a model that costs nothing.

    python benchmarks/host.py

"Host" is scheduling, paging, building the batch and recording results. "Policy" is the uploads, the unmasking
policy and the device-to-host copy, which a GPU would compute; here the CPU does, so it is an upper bound.
"""

import time
from types import SimpleNamespace

import numpy as np
import torch

from d3gen.bench.workload import create_decoding, create_requests, read_shape
from d3gen.engine.engine import NativeStream
from d3gen.engine.kv_cache import PagedModelRunner
from d3gen.engine.memory import get_max_num_batched_tokens
from d3gen.engine.unmasking import UnmaskingPolicy

NUM_SEQS, WARM_STEPS, STEPS = 1024, 300, 1000


class ZeroCostModel:
    num_pages = 32 * NUM_SEQS

    def __init__(self, config):
        self.network = SimpleNamespace(config=config, device=torch.device("cpu"))
        self._confidence = torch.rand(get_max_num_batched_tokens(NUM_SEQS))

    def forward(self, input_ids, metadata, output_indices):
        return output_indices

    def sample(self, hidden, mask_id, inputs, with_entropy):
        return hidden, self._confidence[: len(hidden)]


class TimedRunner(PagedModelRunner):
    def execute_step(self, batch, policy):
        begin = time.thread_time()
        blocks = super().execute_step(batch, policy)
        self.seconds = time.thread_time() - begin
        return blocks


def main():
    torch.set_num_threads(1)
    architecture = read_shape("llada2-mini")
    decoding = create_decoding(architecture)
    requests = iter(create_requests(decoding, 20 * NUM_SEQS))
    runner = TimedRunner(
        ZeroCostModel(architecture.model_config),
        NUM_SEQS,
        get_max_num_batched_tokens(NUM_SEQS),
        use_graphs=False,
    )
    stream = NativeStream(runner, UnmaskingPolicy(decoding, architecture.family))
    times = []
    for _ in range(WARM_STEPS + STEPS):
        begin = time.thread_time()
        while stream.capacity:
            stream.submit(next(requests))
        stream.step()
        total = time.thread_time() - begin
        times.append((total - runner.seconds, runner.seconds, total))
    for name, column in zip(("host", "policy", "both"), 1000 * np.array(times[WARM_STEPS:]).T, strict=True):
        print(f"{name}: {column.mean():.2f} ms a step, 99th percentile {np.percentile(column, 99):.2f} ms")


if __name__ == "__main__":
    main()
