"""Validation must accept rounding and reject a wrong kernel. With stand-in kernels, bf16 can run."""

from dataclasses import replace

import pytest
import torch
from shapes import ODD_CONFIG, create_peaked_network

from d3gen.engine.memory import run_dummy_forward
from d3gen.kernels import PAGE_SIZE, RouterConfig, reference
from d3gen.kernels.backend import REFERENCE_BACKEND
from d3gen.kernels.validation import KernelError, validate_backend
from d3gen.models.inference import fuse_shared_experts, quantize_weights
from d3gen.models.registry import Architecture


def create_network(prepare):
    """As in released weights: outlier channels, far larger in a few tokens, and norms that amplify others."""
    network = create_peaked_network(Architecture.from_config(ODD_CONFIG).model_config).requires_grad_(False)
    network.embed_tokens.weight[:, 7] *= 30
    network.embed_tokens.weight[::9, 20] = 5000
    for layer in network.layers:
        layer.input_layernorm.weight[3] = layer.post_attention_layernorm.weight[11] = 30
        layer.k_norm.weight[5] = 20
    network.layers[1].mlp.down_proj[:, 2] *= 1000
    for parameter in network.parameters():
        parameter.data = parameter.data.bfloat16()
    prepare(network)
    return network


@pytest.fixture(scope="module")
def network():
    return create_network(fuse_shared_experts)


def validate_kernels(network, **kernels):
    backend = replace(REFERENCE_BACKEND, **kernels)
    validate_backend(backend, lambda wrapped: run_dummy_forward(network, wrapped), token_counts=[16, 1024])


def compute_in_fp32(operation):
    """Correct, but without the reference's intermediate rounding."""

    def kernel(*inputs):
        result = operation(*(x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for x in inputs))
        return tuple(x.bfloat16() for x in result) if isinstance(result, tuple) else result.bfloat16()

    return kernel


def select_experts_with_noise(x, weight, bias, config):
    noise = torch.rand(len(x), len(bias), generator=torch.Generator().manual_seed(0))
    return reference.select_experts(x, weight, bias + 1e-4 * noise, config)


def sample_with_noise(logits, mask_id, sampling):
    return reference.sample_tokens(logits, mask_id, sampling and (sampling[0], sampling[1] + 5e-4))


def test_rounding_on_outliers_is_accepted(network):
    names = "linear", "gated_linear", "fused_add_rms_norm", "paged_attention", "fused_experts"
    kernels = {name: compute_in_fp32(getattr(reference, name)) for name in names}
    validate_kernels(
        network, **kernels, select_experts=select_experts_with_noise, sample_tokens=sample_with_noise
    )


@pytest.mark.parametrize("bias", [[0.0] * 12, [3, -1, -1, 0, 0, -1, 1, 1, -1, 2, 2, -1]])
def test_ties_between_experts_or_groups_are_accepted(bias):
    config = RouterConfig(num_experts=12, top_k=2, num_groups=4, topk_group=2)
    inputs = torch.ones(200, 4), torch.zeros(12, 4), torch.tensor(bias) * 1.0, config
    assert len(select_experts_with_noise(*inputs)[0].sort().values.unique(dim=0)) > 1
    backend = replace(REFERENCE_BACKEND, select_experts=select_experts_with_noise)
    validate_backend(backend, lambda wrapped: wrapped.select_experts(*inputs))


def change_input(name, index, change):
    """A kernel that is the reference with one wrong input."""
    operation = getattr(reference, name)
    return name, lambda *inputs: operation(*inputs[:index], change(inputs[index]), *inputs[index + 1 :])


def overwrite_output(name, select, value):
    def kernel(*inputs):
        result = getattr(reference, name)(*inputs)
        select(result).fill_(value)
        return result

    return name, kernel


WRONG_KERNELS = [
    change_input("linear", 0, lambda x: x.flip(0) if len(x) == 16 else x),
    change_input("gated_linear", 1, lambda weight: weight.flip(0)),
    ("gated_linear", lambda x, weight: 1 / 0),
    change_input("fused_add_rms_norm", 1, lambda residual: None),
    change_input("apply_qk_norm_rope", 6, lambda sin: -sin),
    change_input(
        "apply_qk_norm_rope", 7, lambda cache: cache._replace(slot_mapping=cache.slot_mapping.flip(0))
    ),
    change_input("paged_attention", 3, lambda old: replace(old, block_starts=old.block_starts * 0)),
    change_input(
        "paged_attention",
        3,
        lambda old: replace(old, block_starts=old.block_starts + -old.block_length % PAGE_SIZE),
    ),
    overwrite_output("paged_attention", lambda output: output[-1], torch.nan),
    change_input("select_experts", 2, lambda bias: bias * 0),
    change_input("select_experts", 3, lambda config: replace(config, topk_group=3)),
    change_input("select_experts", 3, lambda config: replace(config, scaling_factor=1.4)),
    overwrite_output("select_experts", lambda result: result[0][0, :2], 0),
    overwrite_output("select_experts", lambda result: result[1][0, -1], 0.5),  # a shared expert's weight
    change_input("fused_experts", 2, lambda weights: weights.flip(1) if len(weights) > 1000 else weights),
    overwrite_output("fused_experts", lambda output: output[-1], 0),
    change_input("sample_tokens", 2, lambda sampling: None),
    change_input("sample_tokens", 0, lambda logits: logits * 2),
    (
        "sample_tokens",
        lambda logits, mask_id, sampling: reference.sample_tokens(logits[:, :128], 0, sampling),
    ),
]


@pytest.mark.parametrize(("name", "kernel"), WRONG_KERNELS)
def test_wrong_kernel_stops_the_worker_and_is_named(network, name, kernel):
    with pytest.raises(KernelError, match=f"kernel '{name}' .* --kernels plain") as caught:
        validate_kernels(network, **{name: kernel})
    assert caught.value.exit_status == 3


def test_wrong_activation_scale_is_rejected():
    def fused_add_rms_norm(*inputs):
        x, residual = reference.fused_add_rms_norm(*inputs)
        return replace(x, scales=x.scales * 1.1), residual

    with pytest.raises(KernelError, match="fused_add_rms_norm"):
        validate_kernels(create_network(quantize_weights), fused_add_rms_norm=fused_add_rms_norm)
