import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from d3gen.kernels import cpu, reference


@pytest.fixture(autouse=True)
def _use_two_threads():
    num_threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(num_threads)


def test_pool_threads_are_single_threaded_and_other_threads_keep_their_setting():
    barrier = threading.Barrier(2, timeout=30)

    def get_thread_count(jobs):
        barrier.wait()
        return jobs, torch.get_num_threads()

    assert cpu.map_partitions(get_thread_count, [0, 1, 2], 2) == [([0, 2], 1), ([1], 1)]
    with ThreadPoolExecutor(1) as executor:
        assert torch.get_num_threads() == executor.submit(torch.get_num_threads).result() == 2


@torch.inference_mode()
def test_parallel_experts_and_lm_head_match_reference():
    torch.manual_seed(0)
    x, lm_head = torch.randn(300, 256), torch.randn(9001, 256) / 16
    topk_weights, topk_ids = torch.rand(300, 7).topk(3)
    inputs = x, topk_ids, topk_weights, torch.randn(9, 256, 256) / 16, torch.randn(9, 256, 128) / 16, None
    assert cpu.count_threads(300 * 3 * 3 * 256 * 128) == 2
    torch.testing.assert_close(cpu.fused_experts(*inputs), reference.fused_experts(*inputs))
    torch.testing.assert_close(cpu.linear(x, lm_head), x @ lm_head.T)
