import pytest
import torch
from shapes import ODD_CONFIG, compute_block_logits, create_peaked_network
from support import GOLDEN

from d3gen.engine.memory import get_weight_bytes
from d3gen.kernels.quantization import QuantizedTensor, quantize, quantized_linear, rotate_rows
from d3gen.models.checkpoint import Checkpoint
from d3gen.models.inference import fuse_shared_experts
from d3gen.models.registry import Architecture
from d3gen.models.weights import load_network


def get_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("row_length", "group_size"), [(128, 64), (96, 32), (72, 8), (7, 1)])
def test_rotation_is_orthogonal_and_mixes_whole_groups(row_length, group_size):
    matrix = rotate_rows(torch.eye(row_length))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(row_length))
    assert (matrix != 0).sum(1).unique().tolist() == [group_size]


def test_outlier_channel_does_not_round_the_others_to_zero():
    torch.manual_seed(0)
    x, weight = torch.randn(50, 256), torch.randn(40, 256)
    x[:, 3], weight[:, 3] = 200, 0
    scales = x.abs().amax(1, keepdim=True) / 127
    unrotated_error = get_relative_error((x / scales).round() * scales @ weight.T, x @ weight.T)
    assert get_relative_error(quantized_linear(x, quantize(weight)), x @ weight.T) < unrotated_error / 2


def test_zero_row_stays_zero_and_nan_stays_in_its_row():
    x = torch.tensor([[0.0] * 4, [1, torch.nan, 0, 0], [1, 2, 3, 4]])
    output = quantized_linear(x, quantize(torch.ones(1, 4)))[:, 0]
    assert output.tolist() == pytest.approx([0, torch.nan, 10], rel=0.01, nan_ok=True)


def test_fusing_two_shared_experts_keeps_the_logits():
    network, input_ids = (
        create_peaked_network(Architecture.from_config(ODD_CONFIG).model_config),
        torch.arange(24),
    )
    expected = compute_block_logits(network, input_ids, 8)
    fuse_shared_experts(network)
    assert len(network.layers[1].mlp.down_proj) == 20
    torch.testing.assert_close(compute_block_logits(network, input_ids, 8), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llada2", "sdar"])
def test_int8_model_is_close_to_fp32_and_has_the_estimated_size(family):
    checkpoint, input_ids = Checkpoint.open(GOLDEN / family), torch.arange(32)
    network = load_network(checkpoint, "cpu", torch.float32, "int8")
    expected = compute_block_logits(load_network(checkpoint, "cpu", torch.float32), input_ids, 8)
    errors = (compute_block_logits(network, input_ids, 8) - expected).norm(dim=1) / expected.norm(dim=1)
    assert 0 < errors.median() < 0.1

    attributes = [value for module in network.modules() for value in vars(module).values()]
    tensors = [value.values for value in attributes if isinstance(value, QuantizedTensor)]
    num_bytes = sum(tensor.nbytes for tensor in [*tensors, *network.state_dict().values()])
    assert num_bytes == get_weight_bytes(checkpoint, torch.float32, "int8")
