"""The engine against a reference decoder: one sequence, no cache, a position at a time."""

import random

import pytest
import torch
from shapes import compute_block_logits

from d3gen import Decoding, Engine
from d3gen.models.llada2 import LLADA2

MASK = 202


def decode_reference(network, prompt, decoding):
    """(token, step, confidence) for each decoded position, the edits, and the number of steps."""
    length, prompt_length = decoding.block_length, len(prompt)
    ids, unmasked, edits, step = list(prompt), {}, [], 0
    quotient, remainder = divmod(length, min(decoding.steps, decoding.gen_length))
    while len(ids) < prompt_length + decoding.gen_length and not set(ids[prompt_length:]) & set(
        decoding.eos_ids
    ):
        block = range(len(ids), (len(ids) // length + 1) * length)
        ids += [MASK] * len(block)
        first_step, post_steps = step, 0
        while True:
            probabilities = compute_block_logits(network, torch.tensor(ids), length).softmax(-1)
            probabilities[:, MASK] = 0
            confidence, candidate = (values.tolist() for values in probabilities.max(-1))
            masked = sorted((i for i in block if i not in unmasked), key=lambda i: -confidence[i])
            num_transfer_tokens = (
                decoding.num_to_transfer if decoding.editing else quotient + (step - first_step < remainder)
            )
            selected = masked[
                : max(num_transfer_tokens, sum(confidence[i] > decoding.threshold for i in masked))
            ]
            edited = [
                i
                for i in block
                if decoding.editing and i in unmasked and candidate[i] != ids[i]
                if confidence[i] > decoding.editing_threshold
            ]
            edits += [[step, i - prompt_length, candidate[i], ids[i]] for i in edited]
            unmasked |= {i: (step, confidence[i]) for i in selected}
            for i in selected + edited:
                ids[i] = candidate[i]
            step, post_steps = step + 1, post_steps + (not masked)
            is_converged = (
                not decoding.editing or not selected + edited or post_steps >= decoding.max_post_steps
            )
            if len(selected) == len(masked) and is_converged:
                break
    return [(ids[i], *unmasked[i]) for i in range(prompt_length, len(ids))], edits, step


@pytest.mark.parametrize("seed", range(8))
def test_random_settings_match_the_reference_decoder(network, seed):
    rng = random.Random(seed)
    length = [1, 3, 5, 7, 12, 32, 33, 48][seed]
    decoding = Decoding(
        mask_id=MASK,
        eos_ids=rng.sample(range(MASK), 2),
        block_length=length,
        gen_length=rng.randint(1, 40),
        steps=rng.randint(1, length + 2),
        threshold=rng.choice([0.6, 0.9]),
        editing_threshold=0.5 if seed % 2 else None,
        max_post_steps=rng.randint(0, 3),
        num_to_transfer=rng.randint(1, 3),
    )
    # One prompt is empty, and one holds the mask and a stop token, which are only text there.
    prompts = [[], [5, MASK, decoding.eos_ids[0], 9], rng.choices(range(MASK), k=45)]
    engine = Engine(network, LLADA2, batch_size=3, cache_tokens=192)
    for prompt, actual in zip(prompts, engine.generate(prompts, decoding), strict=True):
        positions, edits, steps = decode_reference(network, prompt, decoding)
        ids, step_map, confidence = map(list, zip(*positions, strict=True))
        assert actual.output_ids + actual.tail_ids == ids
        assert actual.step_map + actual.tail_step_map == step_map
        assert actual.confidence + actual.tail_confidence == pytest.approx(confidence, abs=1e-3)
        assert sorted(actual.edits + actual.tail_edits) == edits
        assert actual.steps == steps


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("mask_logit", [0.0, 1000.0])
def test_every_block_ends_under_flat_logits_and_logits_that_favour_the_mask(network, mask_logit, temperature):
    logits = torch.zeros(network.config.vocab_size)
    logits[MASK] = mask_logit
    network.compute_logits = lambda hidden, kernels: logits.repeat(len(hidden), 1)
    decoding = Decoding(mask_id=MASK, eos_ids=[], block_length=4, gen_length=10, temperature=temperature)
    [actual] = Engine(network, LLADA2).generate([[1, 2]], decoding)
    assert actual.step_map == list(range(10))  # ties go to the lowest position
    assert MASK not in actual.output_ids
    assert (actual.output_ids == [0] * 10) == (temperature == 0)  # and to the lowest token
