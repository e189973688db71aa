"""The one-pass training forward and its loss, against decoding and against the formula."""

import numpy as np
import pytest
import torch
from shapes import ODD_CONFIG, compute_block_logits, create_peaked_network
from support import GOLDEN

import d3gen
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.registry import Architecture
from d3gen.models.weights import load_network
from d3gen.training import objective
from d3gen.training.objective import Objective
from d3gen.training.packing import Collator, NoisedSequence

MASK = 201


def pack_sequences(sequences, block_length, mask_id):
    return Collator(block_length, mask_id)(sequences)


def compute_packed_logits(network, batch):
    outputs = []
    with network.lm_head.register_forward_hook(lambda module, inputs, logits: outputs.append(logits)):
        Objective(network)(**batch)
    return torch.cat(outputs)


def create_sequences(block_length):
    rng = np.random.default_rng(0)
    sequences = []
    for blocks, prompt_length in [(4, 3), (1, 2), (3, 2 * block_length), (5, block_length + 1)]:
        masked = rng.random((2, blocks * block_length)) < 0.5
        masked[:, :prompt_length] = False
        scored = masked & (rng.random(masked.shape) < 0.7)
        sequences.append(NoisedSequence(rng.integers(200, size=masked.shape[1]), masked, scored))
    return sequences


def compute_unpacked_logits(network, sequences, block_length):
    """(logits, label, copy) for sequence scored position, in the order of a packed batch."""
    for sequence in sequences:
        for copy in (0, 1):
            for start in range(0, len(sequence.token_ids), block_length):
                block = slice(start, start + block_length)
                state = sequence.token_ids[: block.stop].copy()
                state[block][sequence.masked[copy, block]] = MASK
                logits = compute_block_logits(network, torch.from_numpy(state), block_length)
                for position in start + np.flatnonzero(sequence.scored[copy, block]):
                    yield logits[position], int(sequence.token_ids[position]), int(copy)


@pytest.mark.parametrize("block_length", [4, 7, 32])
def test_one_pass_gives_the_logits_of_each_state_alone(block_length):
    network = create_peaked_network(Architecture.from_config(ODD_CONFIG).model_config)
    sequences = create_sequences(block_length)
    batch = pack_sequences(sequences, block_length, MASK)
    logits, labels, copies = zip(*compute_unpacked_logits(network, sequences, block_length), strict=True)
    torch.testing.assert_close(compute_packed_logits(network, batch), torch.stack(logits), atol=1e-3, rtol=0)
    assert (batch["labels"].tolist(), batch["copies"].tolist()) == (list(labels), list(copies))


@pytest.mark.parametrize("family", ["llada2", "sdar"])
def test_one_pass_gives_the_logits_that_the_engine_computed_at_every_step(family, monkeypatch):
    checkpoint = Checkpoint.open(GOLDEN / family)
    network = load_network(checkpoint, "cpu", torch.float32)
    prompt, block_length, mask_id = list(range(20, 31)), 8, checkpoint.model_config.vocab_size - 5
    engine = d3gen.Engine(network, checkpoint.family, batch_size=1, cache_tokens=256)
    head, computed = network.compute_logits, []

    def recorded(*args, **kwargs):
        computed.append(head(*args, **kwargs))
        return computed[-1].clone()

    with monkeypatch.context() as patch:
        patch.setattr(network, "compute_logits", recorded)
        decoding = d3gen.Decoding(mask_id=mask_id, eos_ids=[], block_length=block_length, gen_length=21)
        [decode] = engine.generate([prompt], decoding)

    # A copy for sequence step: the block that it decoded, with the masks that it saw.
    unmasked_at = np.array([-1] * len(prompt) + decode.step_map)
    blocks = np.arange(len(unmasked_at)) // block_length
    masked = np.stack(
        [(unmasked_at >= step) & (blocks == blocks[unmasked_at == step][0]) for step in range(decode.steps)]
    )
    batch = pack_sequences(
        [NoisedSequence(np.array(prompt + decode.output_ids), masked, masked)], block_length, mask_id
    )
    assert decode.steps > 3  # more than one step a block
    torch.testing.assert_close(compute_packed_logits(network, batch), torch.cat(computed), atol=1e-3, rtol=0)


def test_loss_is_d3llms():
    network = create_peaked_network(Architecture.from_config(ODD_CONFIG).model_config)
    network.lm_head.weight.data *= 0.2
    batch = pack_sequences(create_sequences(8), 8, MASK)
    logits = compute_packed_logits(network, batch).detach()
    batch["labels"][::2] = logits.argmax(1)[::2]
    expected = 0
    for copy in (0, 1):
        copy_logits, labels = logits[batch["copies"] == copy], batch["labels"][batch["copies"] == copy]
        entropy = torch.distributions.Categorical(
            logits=copy_logits[copy_logits.argmax(1) == labels] / 0.5
        ).entropy()
        assert entropy.mean() > 0.1
        expected += (torch.nn.functional.cross_entropy(copy_logits, labels) + entropy.mean()) / 4
    torch.testing.assert_close(Objective(network, entropy_weight=1)(**batch)["loss"], expected)


def test_chunked_loss_keeps_no_logits_and_gives_the_same_gradients(monkeypatch):
    shape = Architecture.from_config(ODD_CONFIG).model_config
    batch = pack_sequences(create_sequences(8), 8, MASK)

    def compute_gradients():
        network, kept = create_peaked_network(shape), []

        def keep(tensor):
            if tensor.shape[-1:] == (shape.vocab_size,) and len(tensor) != shape.hidden_size:
                kept.append(len(tensor))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = Objective(network, entropy_weight=1)(**batch)["loss"]
        return torch.autograd.grad(loss, list(network.parameters())), sum(kept)

    unchunked, kept_unchunked = compute_gradients()
    monkeypatch.setattr(objective, "LOGITS_PER_CHUNK", 20 * shape.vocab_size)
    chunked, kept_chunked = compute_gradients()
    assert kept_unchunked >= len(batch["labels"]) and kept_chunked == 0
    torch.testing.assert_close(chunked, unchunked, atol=1e-4, rtol=1e-4)
