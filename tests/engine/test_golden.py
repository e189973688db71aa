import random

import pytest
from golden_cases import (
    FILES,
    assert_matches,
    get_case_decoding,
    get_checkpoint_directory,
    group_by_decoding,
    read_golden_cases,
)

from d3gen import Engine


@pytest.mark.parametrize("file", FILES)
def test_each_case_alone(file):
    engine = Engine.load(get_checkpoint_directory(file), device="cpu", dtype="float32", batch_size=1)
    for case in read_golden_cases(file):
        [trajectory] = engine.generate([case["prompt_ids"]], get_case_decoding(case))
        assert_matches(trajectory, case)


@pytest.mark.parametrize("file", FILES)
def test_each_case_in_a_ragged_batch_that_outgrows_the_cache(file):
    engine = Engine.load(
        get_checkpoint_directory(file), device="cpu", dtype="float32", batch_size=8, cache_tokens=256
    )
    rng = random.Random(0)
    for decoding, cases in group_by_decoding(read_golden_cases(file)):
        other_prompts = [[rng.randrange(300) for _ in range(rng.randrange(1, 90))] for _ in range(6)]
        prompts = [case["prompt_ids"] for case in cases]
        trajectories = engine.generate(other_prompts[:3] + prompts + other_prompts[3:] + prompts, decoding)
        for case, first, second in zip(cases, trajectories[3:], trajectories[-len(cases) :], strict=False):
            assert_matches(first, case)
            assert_matches(second, case)
