"""The training step's gradients against the reference kernels'. On a GPU this runs the compiled step."""

import copy
import os
import statistics
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from shapes import ODD_CONFIG, create_peaked_network
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from d3gen.bench.training_step import create_batches
from d3gen.bench.workload import read_shape
from d3gen.errors import Stopped
from d3gen.kernels.backend import REFERENCE_BACKEND
from d3gen.models.registry import Architecture
from d3gen.models.weights import create_empty_network, create_random_network
from d3gen.training import attention, kernels
from d3gen.training.lora import add_adapters, iterate_adapters, merge_adapters
from d3gen.training.objective import Objective
from d3gen.training.validation import validate_training_kernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ODD = Architecture.from_config(ODD_CONFIG).model_config
MINI = read_shape("llada2-mini").model_config


def create_batch_mask(batch):
    return attention.create_dense_mask(
        batch["key_ranges"], torch.arange(len(batch["input_ids"]), device=DEVICE)
    )


def compute_reference_gradients(network, batch):
    """One expert at a time, one dense attention matrix, and every logit in memory."""
    mask = create_batch_mask(batch)

    def attend(_, *qkv):
        inputs = (x.transpose(0, 1) for x in qkv)
        return functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True).transpose(0, 1)

    hidden_states = network(batch["input_ids"], batch["positions"], attend, None, REFERENCE_BACKEND)
    all_logits, loss = network.compute_logits(hidden_states)[batch["scored_indices"]].float(), 0
    for index in (0, 1):
        logits, labels = all_logits[batch["copies"] == index], batch["labels"][batch["copies"] == index]
        entropy = torch.distributions.Categorical(logits=logits / 0.5).entropy()[logits.argmax(1) == labels]
        loss += (functional.cross_entropy(logits, labels) + entropy.sum() / max(1, len(entropy))) / 4
    names, parameters = zip(*network.named_parameters(), strict=True)
    batch["predictions"] = all_logits.argmax(1)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def compute_relative_errors(network, lora_rank=None, bf16=False, use_reference=False):
    """Per trained tensor, against the fp32 reference at the same (merged) weights."""
    [batch] = create_batches(network.config.vocab_size, 2, 1, DEVICE)
    reference = copy.deepcopy(network).float()
    if lora_rank:
        add_adapters(network, lora_rank, 2 * lora_rank, include_experts=True)
        for _, _, lora_b in iterate_adapters(network):
            torch.nn.init.normal_(lora_b, std=0.01)
        reference.load_state_dict(merge_adapters(copy.deepcopy(network).float(), 2))
    if not bf16:  # some correct predictions, for the entropy term. Rounding would change which they are
        compute_reference_gradients(reference, batch)
        batch["labels"][::2] = batch["predictions"][::2]
    expected = compute_reference_gradients(reference, batch)
    del batch["predictions"]
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
        loss = Objective(network, entropy_weight=1, use_reference=use_reference)(**batch)["loss"]
    loss.backward()
    if lora_rank:
        pairs = {}
        for name, lora_a, lora_b in iterate_adapters(network):
            pairs[f"{name}.A"] = lora_a.grad, 2 * lora_b.detach().mT @ expected[name]
            pairs[f"{name}.B"] = lora_b.grad, 2 * expected[name] @ lora_a.detach().mT
    else:
        pairs = {name: (parameter.grad, expected[name]) for name, parameter in network.named_parameters()}
    errors = {name: float((actual - right).norm() / right.norm()) for name, (actual, right) in pairs.items()}
    print(f"errors: median {statistics.median(errors.values()):.2g}, max {max(errors.values()):.2g}")
    return errors


@pytest.mark.parametrize(("lora_rank", "use_reference"), [(None, False), (5, False), (5, True)])
def test_fp32_gradients_equal_the_reference(lora_rank, use_reference):
    torch.manual_seed(0)
    network = create_peaked_network(ODD).to(DEVICE)
    network.lm_head.weight.data *= 0.1
    errors = compute_relative_errors(network, lora_rank, use_reference=use_reference)
    assert all(error < 1e-3 for error in errors.values()), errors


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("as_a100", ["0", "1"])
def test_bf16_lora_gradients_are_near_the_fp32_reference_at_the_real_width(as_a100, monkeypatch):
    """Rounding changes some tokens' experts, which bounds the agreement."""
    monkeypatch.setenv("D3GEN_AS_A100", as_a100)
    torch.manual_seed(0)
    network = create_random_network(replace(MINI, num_layers=2), DEVICE, torch.bfloat16)
    errors = compute_relative_errors(network, lora_rank=16, bf16=True)
    assert all(error < 0.3 for error in errors.values()), errors


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_startup_check_passes_and_stops_at_a_wrong_gradient(dtype, monkeypatch):
    [batch] = create_batches(100, 1, 1, DEVICE)
    validate_training_kernels(ODD, batch, DEVICE, dtype)
    grouped_linear = kernels.grouped_linear

    def halve_weight_gradient(x, weight, offsets):
        return grouped_linear(x, (weight + weight.detach()) / 2, offsets)

    monkeypatch.setattr(kernels, "grouped_linear", halve_weight_gradient)
    with pytest.raises(Stopped, match=r"'experts' differs .* gradient of input 2.*--kernels plain"):
        validate_training_kernels(ODD, batch, DEVICE, dtype)


def test_real_shape_needs_no_host_synchronization_and_no_call_per_expert():
    """The meta device fails on any read of a tensor's values."""

    class OperatorCounter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **kwargs or {})

    [batch], counts = create_batches(MINI.vocab_size, 1, 1, torch.device("meta")), []
    for router in (MINI.router, replace(MINI.router, num_experts=32)):
        network = create_empty_network(replace(MINI, num_layers=2, router=router), "meta", torch.bfloat16)
        with OperatorCounter() as counter:
            Objective(network, entropy_weight=1)(**batch)["loss"].backward()
        counts.append(counter.count)
    assert counts[0] == counts[1] > 0


def test_block_mask_lists_exactly_the_tiles_with_visible_keys():
    [batch] = create_batches(100, 3, 1, DEVICE)
    expected = create_batch_mask(batch)
    block_mask, size = attention.create_block_mask(batch["key_ranges"]), attention.TILE_SIZE
    indices = torch.arange(len(expected), device=DEVICE)
    assert torch.equal(block_mask.mask_mod(0, 0, indices[:, None], indices), expected)
    padding = -len(expected) % size
    tiles = (
        functional.pad(expected, (0, padding, 0, padding)).unflatten(1, (-1, size)).unflatten(0, (-1, size))
    )
    assert torch.equal(block_mask.to_dense()[0, 0].bool(), tiles.any(dim=(1, 3)))
    full_counts, full_indices = block_mask.full_kv_num_blocks[0, 0], block_mask.full_kv_indices[0, 0]
    assert full_counts.any()
    for row, count, listed in zip(tiles.all(dim=(1, 3)), full_counts, full_indices, strict=True):
        assert row.nonzero()[:, 0].tolist() == listed[:count].tolist()


def check_triton_grouped_linear():
    from d3gen.training.grouped_gemm import GroupedLinear

    counts = [0, 70, 1, 0, 129, 0]
    offsets = torch.tensor(counts, device=DEVICE).cumsum(0).int()
    for n, k in [(72, 40), (5, 70)]:
        x = torch.randn(sum(counts), k, device=DEVICE, requires_grad=True)
        weight = torch.randn(len(counts), n, k, device=DEVICE, requires_grad=True)
        gradient = torch.randn(len(x), n, device=DEVICE)
        looped = torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(counts), weight, strict=True)])
        actual, expected = (
            (output, *torch.autograd.grad(output, (x, weight), gradient))
            for output in (GroupedLinear.apply(x, weight, offsets), looped)
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_triton_grouped_gemm_and_its_gradients_equal_a_loop():
    """In a subprocess, since Triton reads TRITON_INTERPRET on import."""
    pytest.importorskip("triton")
    environment = {
        "TRITON_INTERPRET": str(int(DEVICE.type == "cpu")),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run([sys.executable, __file__], env=os.environ | environment, check=True)


if __name__ == "__main__":
    check_triton_grouped_linear()
