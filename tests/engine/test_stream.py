from dataclasses import replace

import pytest
import torch

from d3gen import Decoding, Engine, InputError
from d3gen.engine import cuda_graph
from d3gen.models.llada2 import LLADA2
from d3gen.models.sdar import SDAR
from d3gen.records import Request

DECODING = Decoding(mask_id=202, eos_ids=[], block_length=6, gen_length=10, threshold=0.9)


def get_compared_fields(trajectories):
    return [(actual.output_ids, actual.step_map, actual.steps, actual.finish) for actual in trajectories]


def test_non_finite_logits_affect_no_other_sequence_or_reused_page(network):
    prompts = [[1, 2, 3], [4] * 20, [5], [6, 7]]
    expected = get_compared_fields(Engine(network, LLADA2).generate(prompts, DECODING))
    nan_token = next(token for token in range(100, 200) if str(token) not in repr(expected))
    network.embed_tokens.weight.data[nan_token] = torch.nan
    engine = Engine(network, LLADA2, batch_size=2, cache_tokens=160)
    bad, *others = engine.generate([[nan_token] * 60, *prompts], DECODING)
    assert (bad.finish, bad.output_ids) == ("non_finite", [])
    assert get_compared_fields(others) == expected


def test_max_model_len_truncates_outputs_and_rejects_long_prompts(network):
    network.config = replace(network.config, max_model_len=20)
    actual = Engine(network, LLADA2).generate([[1] * 20, [1] * 17, [1] * 2], DECODING)
    assert [(t.finish, len(t.output_ids)) for t in actual] == [("too_long", 0), ("length", 3), ("length", 10)]


def test_prompt_longer_than_a_forward_is_prefilled_in_several(network):
    prompt = [token % 200 for token in range(100)]
    engine = Engine(network, LLADA2, batch_size=1)
    expected = get_compared_fields(engine.generate([prompt], DECODING))
    engine.runner.max_num_batched_tokens = 18
    assert get_compared_fields(engine.generate([prompt], DECODING)) == expected


def test_high_priority_request_is_scheduled_first(network):
    stream = Engine(network, LLADA2, batch_size=1).open(DECODING)
    assert stream.capacity == 1
    for row in range(3):
        stream.submit(Request([1, 2], 0.0, (row, 0, 0)), high_priority=row == 2)
    assert (stream.capacity, len(stream)) == (0, 3)
    ended = []
    while len(stream):
        ended += stream.step()
    assert [request.key[0] for request, _ in ended] == [2, 0, 1]
    assert stream.tokens_unmasked == 30
    assert stream.denoising_steps == sum(trajectory.steps for _, trajectory in ended)


def test_padded_graph_replays_match_eager_forwards(network, monkeypatch):
    class ReplayingPool:
        """Like a CUDA graph, it runs the same operations on the same buffers again."""

        def capture(self, forward):
            output = torch.empty_like(forward())
            return lambda: output.copy_(forward()), output

    prompts = [[token] * (7 * token + 1) for token in range(6)]
    engine = Engine(network, LLADA2, batch_size=4)
    expected = get_compared_fields(engine.generate(prompts, DECODING))
    monkeypatch.setattr(cuda_graph, "GraphPool", ReplayingPool)
    engine.runner = type(engine.runner)(engine.runner.model, 4, 2048, use_graphs=True)
    assert get_compared_fields(engine.generate(prompts, DECODING)) == expected
    assert len(engine.runner._graphs._graphs) > 1


@pytest.mark.parametrize(
    ("prompt", "change", "message"),
    [
        ([1, 203], {}, "token 203"),
        ([-1], {}, "token -1"),
        ("some text", {}, "not a list of token ids"),
        ([1.5], {}, "not a list of token ids"),
        ([1], {"mask_id": 156895}, "156895"),
        ([1], {"block_length": 10**6}, "block_length"),
        ([1], {"gen_length": 100}, "cache_tokens=64"),
        ([1], {"editing_threshold": 0.5}, "SDAR has no token editing"),
    ],
)
def test_bad_input_is_rejected_with_its_cause(network, prompt, change, message):
    engine = Engine(network, SDAR, cache_tokens=64)
    with pytest.raises(InputError, match=message):
        engine.generate([prompt], replace(DECODING, **change))
    assert len(engine.generate([[1]], DECODING)[0].output_ids) == 10


def test_older_stream_cannot_use_the_cache_of_a_newer(network):
    engine = Engine(network, LLADA2)
    older = engine.open(DECODING)
    older.submit(Request([1], 0.0, (0, 0, 0)))
    engine.open(DECODING)
    with pytest.raises(RuntimeError, match="one at a time"):
        older.step()
