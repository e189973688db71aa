"""The step, under a stand-in for SGLang's scheduler that keeps tokens where that keeps a cache."""

import numpy as np
import pytest
import torch
from golden_cases import FILES, assert_matches, get_checkpoint_directory, group_by_decoding, read_golden_cases
from shapes import compute_block_logits

from d3gen.engine.sglang.denoiser import Denoiser
from d3gen.engine.sglang.protocol import GenerateRequest
from d3gen.engine.unmasking import UnmaskingPolicy
from d3gen.kernels.backend import REFERENCE_BACKEND
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.weights import load_network
from d3gen.records import Request


def decode_prompts(network, policy, prompts):
    length, decoding = policy.decoding.block_length, policy.decoding
    denoiser, cached, finished = Denoiser(policy, REFERENCE_BACKEND, len(prompts)), {}, {}
    for row, prompt in enumerate(prompts):
        message = GenerateRequest(
            row, Request(prompt, 0.0, (row, 0, 0)), decoding, decoding.gen_length, num_slots=0
        )
        denoiser.add_request(str(row), message)
        cached[str(row)] = []
    while cached:
        names, tokens = list(cached), torch.zeros(len(cached), length, dtype=torch.int64)
        step = denoiser.begin(names, np.array([len(ids) for ids in cached.values()]), tokens)
        inputs = [cached[name] + block for name, block in zip(names, tokens.tolist(), strict=True)]
        logits = [compute_block_logits(network, torch.tensor(ids), length)[-length:] for ids in inputs]
        denoiser.apply_logits(step, torch.cat(logits))
        outcome = denoiser.finish(step)
        cached |= {names[row]: inputs[row] for row in np.flatnonzero(outcome.accepted)}
        for name, response in outcome.finished.items():
            del cached[name]
            finished[response.request_id] = response.trajectory
    return [finished[row] for row in range(len(prompts))]


@pytest.mark.parametrize("file", [file for file in FILES if file.startswith(("llada2/", "sdar/"))])
def test_largest_batch_of_golden_cases(file):
    checkpoint = Checkpoint.open(get_checkpoint_directory(file))
    network = load_network(checkpoint, torch.device("cpu"), torch.float32)
    decoding, cases = max(group_by_decoding(read_golden_cases(file)), key=lambda batch: len(batch[1]))
    actual = decode_prompts(
        network, UnmaskingPolicy(decoding, checkpoint.family), [case["prompt_ids"] for case in cases]
    )
    for trajectory, case in zip(actual, cases, strict=True):
        assert_matches(trajectory, case)
