import pytest
import torch
from safetensors.torch import load_file
from shapes import ODD_CONFIG, compute_block_logits, create_peaked_network
from support import GOLDEN

from d3gen.models.checkpoint import Checkpoint
from d3gen.models.registry import Architecture
from d3gen.models.weights import load_network, save_weights


@pytest.mark.parametrize("family", ["llada2", "sdar", "sdar_moe", "llada", "dream"])
def test_golden_logits(family):
    network = load_network(Checkpoint.open(GOLDEN / family), "cpu", torch.float32)
    golden = load_file(GOLDEN / family / "logits.safetensors")
    names = [key.removesuffix(".logits") for key in golden if key.endswith(".logits")]
    assert len(names) == 5
    for name in names:
        logits = compute_block_logits(
            network, golden[f"{name}.input_ids"], int(golden[f"{name}.block_length"])
        )
        torch.testing.assert_close(logits, golden[f"{name}.logits"], atol=1e-3, rtol=0)


def test_agrees_with_glm4_moe_on_another_shape(tmp_path):
    from reference_model import create_additive_mask, load_glm4_moe

    architecture = Architecture.from_config(ODD_CONFIG)
    network = create_peaked_network(architecture.model_config)
    save_weights(network.state_dict(), architecture, tmp_path, torch.float32)
    ids = torch.randint(200, (35,), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = load_glm4_moe(tmp_path)(ids[None], attention_mask=create_additive_mask(0, 35, 7)).logits[0]
    assert expected.std() > 1
    torch.testing.assert_close(compute_block_logits(network, ids, 7), expected, atol=1e-3, rtol=0)
