from dataclasses import replace

import pytest
import torch
from shapes import compute_block_logits

from d3gen import Decoding, Engine
from d3gen.engine.interface import decode_all
from d3gen.engine.sampler import generate_uniform
from d3gen.engine.sequence_state import derive_seed
from d3gen.models.llada2 import LLADA2
from d3gen.records import Request

MASK = 202
DECODING = Decoding(mask_id=MASK, eos_ids=[], block_length=4, gen_length=8, threshold=0.9)


@pytest.mark.parametrize("temperature", [2.0, 4.0])
def test_samples_follow_the_tempered_softmax_and_confidence_is_untempered(network, temperature):
    logits = compute_block_logits(network, torch.tensor([7, MASK]), 2)[1]
    expected = (logits / temperature).index_fill(0, torch.tensor(MASK), -torch.inf).softmax(0)
    decoding = replace(DECODING, block_length=2, gen_length=1, temperature=temperature)
    actual = Engine(network, LLADA2, batch_size=1024).generate([[7]] * 4000, decoding)

    tokens = torch.tensor([trajectory.output_ids[0] for trajectory in actual])
    observed = tokens.bincount(minlength=len(logits)) / len(tokens)
    assert (observed.cumsum(0) - expected.cumsum(0)).abs().max() < 0.03  # Kolmogorov-Smirnov, p = 0.002
    confidence = [trajectory.confidence[0] for trajectory in actual]
    assert confidence == pytest.approx(logits.softmax(0)[tokens].tolist(), abs=1e-4)


def test_sample_depends_on_its_key_and_seed_but_not_on_the_batch(network):
    def decode(requests, batch_size, seed=0):
        stream = Engine(network, LLADA2, batch_size=batch_size).open(replace(DECODING, seed=seed))
        return [(actual.output_ids, actual.step_map) for actual in decode_all(stream, requests)]

    keys = [(0, 0, 0), (0, 0, 1), (0, 1, 0), (1, 0, 0)]
    requests = [Request([3, 4, 5], 3.0, key) for key in keys] + [Request([3, 4, 5], 0.0, (2, 0, 0))]
    batched = decode(requests, 5)
    assert decode(requests[::-1], 1) == batched
    assert len({repr(actual) for actual in batched}) == 5
    reseeded = decode(requests, 5, seed=1)
    assert [a == b for a, b in zip(batched, reseeded, strict=True)] == [False] * 4 + [True]


def test_uniform_numbers_are_splitmix64():
    """Stored runs resume with these random numbers. They are the generator's published first outputs."""
    zero = torch.zeros(3, dtype=torch.int64)
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert generate_uniform(zero + 1234567, zero, torch.arange(3)).tolist() == [
        (x >> 40) / 2**24 for x in published
    ]
    assert derive_seed(0, (1, 2, 3)) == 8039201830801555756
