import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import GOLDEN, get_shared_path

from d3gen import Engine, InputError
from d3gen.bench.workload import read_shape
from d3gen.models.checkpoint import INDEX, Checkpoint
from d3gen.models.registry import Architecture
from d3gen.models.weight_mapping import get_weight_mappings
from d3gen.models.weights import create_random_network, load_network, save_weights

NORM = "model.norm.weight"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(GOLDEN / "llada2", tmp_path / "model")


def change_config(directory, **fields):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def change_tensors(directory, changes):
    tensors = load_file(directory / "model.safetensors") | changes
    save_file(
        {name: t.clone() for name, t in tensors.items() if t is not None}, directory / "model.safetensors"
    )


@pytest.mark.parametrize("family", ["llada2", "sdar", "sdar_moe", "llada", "dream"])
def test_sharded_bf16_copy_keeps_the_vendors_layout_and_loads(tmp_path, family):
    checkpoint = Checkpoint.open(GOLDEN / family)
    state = load_network(checkpoint, "cpu", torch.float32).state_dict()
    save_weights(state, checkpoint, tmp_path, torch.bfloat16, shard_bytes=100_000)

    files = set(json.loads((tmp_path / INDEX).read_text())["weight_map"].values())
    saved = {name: tensor for file in files for name, tensor in load_file(tmp_path / file).items()}
    original = load_file(GOLDEN / family / "model.safetensors")
    assert len(files) > 3
    torch.testing.assert_close(
        saved,
        {name: t if name.endswith("_bias") else t.bfloat16() for name, t in original.items()},
        atol=0,
        rtol=0,
    )
    torch.testing.assert_close(
        load_network(Checkpoint.open(tmp_path), "cpu", torch.bfloat16).state_dict(),
        {name: t if name.endswith("_bias") else t.bfloat16() for name, t in state.items()},
        atol=0,
        rtol=0,
    )


def test_tied_head_is_the_embedding(tmp_path):
    tied = Architecture.from_config({**Checkpoint.open(GOLDEN / "sdar").config, "tie_word_embeddings": True})
    network = create_random_network(tied.model_config, "cpu", torch.float32)
    save_weights(network.state_dict(), tied, tmp_path, torch.float32)
    assert torch.equal(
        load_network(Checkpoint.open(tmp_path), "cpu", torch.float32).lm_head.weight,
        network.embed_tokens.weight,
    )


def test_checkpoints_own_code_is_not_run(directory):
    for module in ("configuration_llada2_moe", "modeling_llada2_moe"):
        (directory / f"{module}.py").write_text(f"open({str(directory / 'ran')!r}, 'w')")
    Engine.load(directory, device="cpu")
    assert not (directory / "ran").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"expert_capacity": 48}, r"LLaDA2\.2"),
        ({"model_type": "qwen3_moe"}, "'qwen3_moe'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_scaling"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"num_hidden_layers": 4}, r"missing \(model\.layers\.3\."),
        ({"num_hidden_layers": 2}, r"unexpected \(model\.layers\.2\."),
        ({"vocab_size": 400}, r"lm_head\.weight is \[384, 64\], not \[400, 64\]"),
    ],
)
def test_config_that_would_compute_wrongly_is_rejected_by_name(directory, fields, message):
    change_config(directory, **fields)
    with pytest.raises(InputError, match=message):
        Checkpoint.open(directory)


def test_quantized_truncated_and_pickled_weights_are_rejected(directory):
    change_tensors(directory, {NORM: torch.ones(64, dtype=torch.int8)})
    with pytest.raises(InputError, match=f"{NORM} is I8"):
        Checkpoint.open(directory)
    weights = directory / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match="unfinished download"):
        Checkpoint.open(directory)
    weights.rename(directory / "pytorch_model.bin")
    (directory / "logits.safetensors").unlink()
    with pytest.raises(InputError, match="never a pickle"):
        Checkpoint.open(directory)


@pytest.mark.parametrize("model", ["/no/such/path", "nobody/nothing"])
def test_missing_model_is_rejected(model):
    with pytest.raises(InputError, match=f"model {model} is not a "):
        Checkpoint.open(model)


def test_hub_id_is_found_in_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--lab--tiny"
    shutil.copytree(GOLDEN / "llada2", repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert Checkpoint.open("lab/tiny").compute_digest() == Checkpoint.open(GOLDEN / "llada2").compute_digest()


def test_digest_depends_on_values_and_not_on_sharding(directory, tmp_path):
    checkpoint = Checkpoint.open(directory)
    before = checkpoint.compute_digest()
    state = load_network(checkpoint, "cpu", torch.float32).state_dict()
    save_weights(state, checkpoint, tmp_path / "sharded", torch.float32, shard_bytes=100_000)
    assert Checkpoint.open(tmp_path / "sharded").compute_digest() == before
    state["norm.weight"][-1] += 1e-3
    change_tensors(directory, {NORM: state["norm.weight"]})
    assert Checkpoint.open(directory).compute_digest() != before


def test_shipped_mini_shape_has_the_released_tensor_and_value_counts():
    tensors = get_weight_mappings(read_shape("llada2-mini")).values()
    assert (len(tensors), sum(math.prod(mapping.shape) for mapping in tensors)) == (14813, 16_255_643_392)


def test_released_configs_are_read():
    assert (
        Architecture.from_file(get_shared_path("golden/configs/LLaDA2.0-mini.json")).model_config
        == read_shape("llada2-mini").model_config
    )
    assert (
        len(get_weight_mappings(Architecture.from_file(get_shared_path("golden/configs/SDAR-8B-Chat.json"))))
        == 399
    )
    assert (
        Architecture.from_file(get_shared_path("golden/configs/SDAR-8B-Chat.json")).model_config
        == read_shape("sdar-8b").model_config
    )


def test_sdar_moe_reads_which_layers_are_sparse():
    changes = {
        "num_hidden_layers": 7,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "norm_topk_prob": False,
    }
    config = Architecture.from_config({**Checkpoint.open(GOLDEN / "sdar_moe").config, **changes}).model_config
    assert (config.moe_layers, config.router.renormalize) == ((1, 5), False)


@pytest.mark.parametrize(
    ("family", "path", "block_size", "expected"),
    [
        ("sdar", "SDAR-8B-Chat-b32", 4, 32),
        ("sdar_moe", "SDAR-30B-A3B-Chat-b64-sft", None, 64),
        ("sdar", f"models--JetLM--SDAR-4B-Chat-b16/snapshots/{'a' * 40}", 4, 16),
        ("sdar", "renamed", 8, 8),
        ("sdar", "sweep-b16/SDAR-4B-bf16", None, 4),
        ("llada2", "student-b16", 8, 32),
    ],
)
def test_block_length_comes_from_the_name_then_the_config_and_survives_saving(
    tmp_path, family, path, block_size, expected
):
    directory = shutil.copytree(GOLDEN / family, tmp_path / path)
    change_config(directory, block_size=block_size)
    checkpoint = Checkpoint.open(directory)
    assert checkpoint.block_length == expected
    (tmp_path / "link").symlink_to(directory)
    assert Checkpoint.open(tmp_path / "link").block_length == expected
    save_weights(load_network(checkpoint, "cpu", torch.float32).state_dict(), checkpoint, tmp_path / "saved")
    assert Checkpoint.open(tmp_path / "saved").block_length == expected
