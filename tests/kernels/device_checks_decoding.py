"""The Triton kernels of retry prefixes and full attention. Run like device_checks.py."""

import os

import pytest
import torch

from d3gen.kernels import reference
from d3gen.kernels.backend import select_backend
from d3gen.kernels.metadata import VarlenMetadata

DEVICE = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on inf


@pytest.mark.parametrize("fused", [False, True])
def test_several_samples_per_row_equal_separate_calls_and_the_reference(fused):
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(5, 13000, generator=generator)).to(DEVICE)
    logits[0, 9000] = logits[1, 5] = logits[1, 12999] = 20  # the other chunks are skipped at 0.1
    temperature = torch.tensor([0, 0.1, 0.1, 1.5], device=DEVICE)[:, None].repeat(1, 5)
    uniform = torch.rand(4, 5, generator=generator).to(DEVICE)
    uniform[1:3, 1] = torch.tensor([0.4, 0.6])
    sample_tokens = select_backend("triton", DEVICE, torch.float32, fused).sample_tokens

    tokens, confidences = sample_tokens(logits, 7, (temperature, uniform))
    assert tokens[1:3, :2].tolist() == [[9000, 5], [9000, 12999]]
    expected_tokens, expected_confidences = reference.sample_tokens(logits.clone(), 7, (temperature, uniform))
    assert torch.equal(tokens, expected_tokens)
    torch.testing.assert_close(confidences, expected_confidences, rtol=2e-5, atol=0)
    for index in range(4):
        separate = sample_tokens(logits, 7, (temperature[index], uniform[index]))
        assert torch.equal(tokens[index], separate[0]) and torch.equal(confidences[index], separate[1])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 3e-3)])
@pytest.mark.parametrize(("num_heads", "num_kv_heads", "head_dim"), [(7, 1, 12), (2, 2, 128)])
def test_varlen_attention_keeps_sequences_apart(dtype, tolerance, num_heads, num_kv_heads, head_dim):
    qkv = torch.randn(168, num_heads + 2 * num_kv_heads, head_dim, generator=torch.Generator().manual_seed(0))
    qkv[1:34] = torch.nan  # the second sequence
    inputs = qkv.to(DEVICE, dtype).split([num_heads, num_kv_heads, num_kv_heads], dim=1)
    metadata = VarlenMetadata([1, 33, 134], torch.tensor([0, 1, 34, 168], device=DEVICE))
    actual = select_backend("triton", DEVICE, dtype).varlen_attention(*inputs, metadata)
    expected = reference.varlen_attention(*(x.float().nan_to_num() for x in inputs), metadata)
    for rows in (slice(0, 1), slice(34, None)):
        torch.testing.assert_close(actual[rows].float(), expected[rows], rtol=0, atol=tolerance)
