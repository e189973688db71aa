"""A retry that starts from its shared prefix equals the same retry decoded from the first step."""

import random
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch

from d3gen import Decoding, Engine
from d3gen.engine import retry_prefix
from d3gen.engine.interface import decode_all
from d3gen.models.llada2 import LLADA2
from d3gen.records import Request, SharedPrefix

DECODING = Decoding(mask_id=202, eos_ids=[7, 90, 150], block_length=5, gen_length=13, threshold=0.8, seed=3)
TEMPERATURES = (0.0, 0.1, 0.5, 0.0)


def create_requests(temperatures=TEMPERATURES):
    rng = random.Random(0)
    prompts = [rng.choices(range(202), k=rng.randrange(14)) for _ in range(12)]
    return [
        Request(prompt, temperatures[0], (row, 1, 0), retry_temperatures=temperatures[1:])
        for row, prompt in enumerate(prompts)
    ]


def decode_with_retries(stream, requests):
    """Every attempt fails. Returns (request, trajectory) in key order."""
    for request in requests:
        stream.submit(request)
    finished = []
    while len(stream):
        for request, trajectory in stream.step():
            finished.append((request, trajectory))
            if request.retry_temperatures:
                stream.submit(request.create_retry(), high_priority=True)
    return sorted(finished, key=lambda pair: pair[0].key)


def assert_equal_to_full_decodes(engine, decoding, finished):
    requests = [Request(request.prompt_ids, request.temperature, request.key) for request, _ in finished]
    for (_, actual), expected in zip(finished, decode_all(engine.open(decoding), requests), strict=True):
        actual, expected = msgspec.structs.asdict(actual), msgspec.structs.asdict(expected)
        for field in ("confidence", "tail_confidence"):
            assert actual.pop(field) == pytest.approx(expected.pop(field), abs=1e-4)
        assert actual == expected


@pytest.mark.parametrize(
    ("changes", "temperatures"),
    [
        ({}, TEMPERATURES),
        ({"steps": 2}, TEMPERATURES),
        ({"editing_threshold": 0.3, "max_post_steps": 3, "num_to_transfer": 2}, TEMPERATURES),
        ({}, (0.1, 0.2, 0.1)),
    ],
)
def test_retries_equal_full_decodes_and_run_only_their_unshared_steps(network, changes, temperatures):
    engine, decoding = Engine(network, LLADA2, batch_size=5, cache_tokens=128), replace(DECODING, **changes)
    stream = engine.open(decoding)
    finished = decode_with_retries(stream, create_requests(temperatures))
    assert_equal_to_full_decodes(engine, decoding, finished)

    fractions = [request.num_shared_steps / trajectory.steps for request, trajectory in finished]
    assert 1 in fractions and any(0 < fraction < 1 for fraction in fractions)
    assert stream.denoising_steps == sum(t.steps - request.num_shared_steps for request, t in finished)


def test_prefix_ends_at_the_first_step_that_differs(network):
    finished = decode_with_retries(Engine(network, LLADA2).open(DECODING), create_requests((0.0, 0.5)))

    def get_step(trajectory, step):
        tokens = zip(
            trajectory.output_ids + trajectory.tail_ids,
            trajectory.step_map + trajectory.tail_step_map,
            strict=True,
        )
        return [
            (position, token) for position, (token, unmasked_at) in enumerate(tokens) if unmasked_at == step
        ]

    for (_, first), (request, retry) in zip(finished[::2], finished[1::2], strict=True):
        differing = (step for step in range(first.steps) if get_step(first, step) != get_step(retry, step))
        assert request.num_shared_steps == next(differing, first.steps)


def test_decoding_restarts_exactly_from_every_step_of_an_edited_trajectory(network):
    decoding = replace(DECODING, eos_ids=[], editing_threshold=0.0, max_post_steps=2)
    engine, request = Engine(network, LLADA2), Request([3, 4, 5], 1.0, (0, 0, 0))
    [source] = decode_all(engine.open(decoding), [request])
    assert source.edits and source.steps > max(source.step_map + source.tail_step_map) + 1
    restarts = [replace(request, prefix=SharedPrefix(source, step)) for step in range(source.steps + 1)]
    finished = decode_with_retries(engine.open(decoding), restarts)
    for restart, actual in finished:
        assert (actual.output_ids, actual.step_map, actual.steps) == (
            source.output_ids,
            source.step_map,
            source.steps,
        )
        assert (actual.edits, actual.tail_edits) == (source.edits, source.tail_edits)
        shared = np.array(source.step_map) < restart.num_shared_steps
        assert np.array_equal(np.array(actual.confidence)[shared], np.array(source.confidence)[shared])


def test_retries_beyond_the_tracking_limit_are_tracked_by_a_later_attempt(network, monkeypatch):
    monkeypatch.setattr(retry_prefix, "MAX_TRACKED_RETRIES", 1)
    finished = decode_with_retries(Engine(network, LLADA2).open(DECODING), create_requests((0.0,) * 4)[:1])
    assert [request.num_shared_steps > 0 for request, _ in finished] == [False, True, False, True]


def test_non_finite_attempt_gives_no_prefix(network):
    network.embed_tokens.weight.data[9] = torch.nan
    request = Request([9], 0.0, (0, 0, 0), retry_temperatures=(0.1,))
    finished = decode_with_retries(Engine(network, LLADA2).open(DECODING), [request])
    assert [(request.prefix, actual.finish) for request, actual in finished] == [(None, "non_finite")] * 2
