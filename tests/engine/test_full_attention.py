"""LLaDA and Dream, beyond the golden cases."""

import json
import math
from dataclasses import replace

import pytest
import torch
from shapes import compute_block_logits, create_peaked_network
from support import GOLDEN, get_shared_path

from d3gen import Decoding, Engine, InputError
from d3gen.bench.workload import read_shape
from d3gen.engine import memory
from d3gen.engine.interface import decode_all
from d3gen.errors import RequestTooLong
from d3gen.models.llada2 import LLADA2
from d3gen.models.registry import Architecture
from d3gen.models.weight_mapping import get_weight_mappings
from d3gen.records import Request

DECODING = Decoding(mask_id=317, eos_ids=[], block_length=3, gen_length=9, threshold=None)
PROMPTS = [[], [5, 317, 9], list(range(40))]


def read_architecture(family, **changes):
    return Architecture.from_config(json.loads((GOLDEN / family / "config.json").read_text()) | changes)


def create_engine(family, batch_size=3, **changes):
    architecture = read_architecture(family, **changes)
    return Engine(
        create_peaked_network(architecture.model_config), architecture.family, batch_size=batch_size
    )


def get_compared_fields(trajectories):
    return [(actual.output_ids, actual.step_map, actual.steps, actual.finish) for actual in trajectories]


def decode_dream_reference(network, prompt, decoding):
    """One canvas, with every position's logits. Returns the tokens and their steps."""
    canvas, step_map, step = prompt + [317] * decoding.gen_length, {}, 0
    for start in range(len(prompt), len(canvas), decoding.block_length):
        while masks := [i for i in range(start, start + decoding.block_length) if i not in step_map]:
            logits = compute_block_logits(network, torch.tensor(canvas), len(canvas))
            probabilities = torch.cat([logits[:1], logits[:-1]]).softmax(-1)
            entropy = -(probabilities * (probabilities + 1e-8).log()).sum(-1)
            probabilities[:, 317] = 0
            for rank, i in enumerate(sorted(masks, key=lambda i: entropy[i])):
                if rank == 0 or entropy[i] < decoding.entropy_threshold:
                    canvas[i], step_map[i] = int(probabilities[i].argmax()), step
            step += 1
    return canvas[len(prompt) :], [step_map[i] for i in sorted(step_map)]


def test_dream_with_seven_query_heads_per_kv_head_matches_the_written_rule():
    engine = create_engine("dream", hidden_size=84, num_attention_heads=7, num_key_value_heads=1)
    decoding = replace(DECODING, entropy_threshold=1.5)
    trajectories = engine.generate(PROMPTS, decoding)
    for prompt, actual in zip(PROMPTS, trajectories, strict=True):
        expected = decode_dream_reference(engine.runner.model.network, prompt, decoding)
        assert (actual.output_ids, actual.step_map) == expected
    assert 9 < sum(actual.steps for actual in trajectories) < 27


@pytest.mark.parametrize(("threshold", "steps", "expected"), [(1.0, 3, 3), (None, 2, 6), (None, None, 9)])
def test_llada_unmasks_a_confidence_equal_to_the_threshold(threshold, steps, expected):
    engine = create_engine("llada")
    certain = 1000 * torch.eye(320)[4]
    engine.runner.model.network.compute_logits = lambda hidden, kernels: certain.repeat(len(hidden), 1)
    assert engine.generate([[1]], replace(DECODING, threshold=threshold, steps=steps))[0].steps == expected


def test_llada_has_no_minimum_count_with_a_threshold():
    decoding = replace(DECODING, threshold=1.0, steps=1)
    engine = create_engine("llada")
    engine.runner.model.network.lm_head.weight.data *= 0.1
    assert engine.generate([[1]], decoding)[0].steps == 9


def test_canvases_are_packed_without_padding_within_the_token_budget():
    engine = create_engine("llada")
    expected = get_compared_fields(engine.generate(PROMPTS, DECODING))
    network, shapes = engine.runner.model.network, set()
    network.register_forward_hook(lambda _, inputs, output: shapes.add((len(inputs[0]), len(output) <= 6)))
    engine.runner.max_num_batched_tokens = 30
    assert get_compared_fields(engine.generate(PROMPTS, DECODING)) == expected
    assert shapes == {(9 + 12, True), (49, True)}  # a canvas over the budget runs alone


def test_full_canvas_puts_the_blocks_after_a_stop_token_in_the_tail():
    engine = create_engine("llada")
    [unstopped] = engine.generate([[1, 2]], DECODING)
    decoding = replace(DECODING, eos_ids=unstopped.output_ids[:1])
    [stopped], [full] = (engine.generate([[1, 2]], replace(decoding, full_canvas=x)) for x in (False, True))
    assert (stopped.output_ids, stopped.finish) == (full.output_ids, full.finish) == (decoding.eos_ids, "eos")
    assert (stopped.steps, full.steps) == (3, 9)
    assert full.output_ids + full.tail_ids == unstopped.output_ids


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_retry_from_its_prefix_equals_a_full_decode(family):
    engine = create_engine(family, batch_size=8)
    stream = engine.open(DECODING)
    for row in range(8):
        stream.submit(Request([row, 7], 0.0, (row, 0, 0), retry_temperatures=(0.4,)))
    retries = []
    while len(stream):
        retries += [request.create_retry() for request, _ in stream.step()]
    assert any(0 < retry.num_shared_steps < 9 for retry in retries)
    expected = decode_all(stream, [replace(retry, prefix=None) for retry in retries])
    assert get_compared_fields(decode_all(stream, retries)) == get_compared_fields(expected)


def test_canvas_is_never_shortened_to_fit_the_context():
    trajectories = create_engine("llada", max_sequence_length=20).generate([[1] * 12, [1] * 11], DECODING)
    assert [(len(actual.output_ids), actual.finish) for actual in trajectories] == [
        (0, "too_long"),
        (9, "length"),
    ]


def test_canvas_beyond_the_memory_is_rejected(monkeypatch):
    monkeypatch.setattr("d3gen.engine.engine.get_free_bytes", lambda *_: 1 << 20)
    with pytest.raises(RequestTooLong, match="canvas of 1009 tokens"):
        create_engine("llada").generate([[1] * 1000], DECODING)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llada", {"gen_length": 10}, "multiple of block_length=3"),
        ("llada", {"entropy_threshold": 0.5}, "set threshold, not entropy_threshold"),
        ("llada", {"editing_threshold": 0.5}, "LLaDA has no token editing"),
        ("dream", {"threshold": 0.5}, "set entropy_threshold, not threshold"),
        ("dream", {"entropy_threshold": -1}, "entropy_threshold must be 0 or more"),
    ],
)
def test_settings_that_the_family_cannot_follow_are_rejected(family, changes, message):
    with pytest.raises(InputError, match=message):
        create_engine(family).generate([[1]], replace(DECODING, **changes))


def test_full_canvas_is_rejected_for_block_causal_attention():
    with pytest.raises(InputError, match="LLaDA2 is block-causal"):
        LLADA2.check_decoding(replace(DECODING, full_canvas=True))


@pytest.mark.parametrize(
    "changes", [{"block_type": "sequential"}, {"rope": False}, {"scale_logits": True}, {"weight_tying": True}]
)
def test_other_networks_of_the_llada_class_are_rejected(changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        read_architecture("llada", **changes)


def test_released_llada_config_is_the_bundled_shape():
    released = Architecture.from_file(get_shared_path("golden/configs/LLaDA-8B-Instruct.json"))
    assert released.model_config == read_shape("llada-8b").model_config
    tensors = get_weight_mappings(released).values()
    assert (len(tensors), sum(math.prod(tensor.shape) for tensor in tensors)) == (291, 8_015_581_184)


@pytest.mark.parametrize("gpu_gib", [22, 79])
def test_llada_8b_gets_a_compute_bound_batch(gpu_gib):
    llada = read_shape("llada-8b")
    free_bytes = gpu_gib * 2**30 - memory.get_weight_bytes(llada, torch.bfloat16)
    _, max_num_tokens, _ = memory.plan_canvas_batch(llada.model_config, torch.bfloat16, free_bytes, "cuda")
    assert 16384 <= max_num_tokens <= 32768
