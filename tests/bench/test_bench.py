import json
from dataclasses import replace

import pytest
import torch
from peer_decoders import decode_in_fixed_batches
from reference_model import load_glm4_moe
from support import GOLDEN, d3gen
from torch.utils.flop_counter import FlopCounterMode

from d3gen import Engine
from d3gen.bench.flops import count_flops, count_tokens
from d3gen.bench.runner import BenchmarkRunner
from d3gen.bench.workload import create_decoding, create_requests, round_gen_lengths
from d3gen.engine.interface import decode_all
from d3gen.engine.sglang.engine import SglangEngine
from d3gen.kernels import cpu
from d3gen.models.checkpoint import Checkpoint

MODEL = GOLDEN / "llada2"
DECODING = create_decoding(Checkpoint.open(MODEL))
REQUESTS = [replace(request, gen_length=40) for request in create_requests(DECODING, 2)]


def test_flop_count_matches_the_engine(monkeypatch):
    monkeypatch.setattr(cpu, "_USE_ONEDNN", False)  # torch's counter does not know oneDNN's GEMM
    engine = Engine.load(MODEL, device="cpu")
    with FlopCounterMode(display=False) as counter:
        decode_all(engine.open(DECODING), REQUESTS)
    without_attention = replace(count_tokens(REQUESTS, DECODING), num_attention_pairs=0)
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == count_flops(
        engine.model_config, without_attention
    )


def test_batched_peer_decodes_the_same_tokens():
    expected = decode_all(Engine.load(MODEL, device="cpu").open(DECODING), REQUESTS)
    assert decode_in_fixed_batches(load_glm4_moe(MODEL), REQUESTS, DECODING, 2) == [
        trajectory.output_ids for trajectory in expected
    ]


def test_command_writes_a_sweep(tmp_path):
    path = tmp_path / "sweep.json"
    arguments = "--batch-sizes", 2, "--requests", 1, "--equal-lengths", "--device", "cpu", "--to", path
    assert "tokens/s" in d3gen("bench", "--shape", MODEL / "config.json", *arguments).stdout
    [point] = json.loads(path.read_text())["sweep"]
    assert (point["tokens"], point["joules_per_token"]) == (256, None)
    assert point["tokens_per_forward"] == pytest.approx(32 / 12)
    assert {"experts", "attend", "head", "pick"} <= point["operations"].keys()


def test_bad_batch_sizes_are_rejected():
    assert "'8;16'" in d3gen("bench", "--batch-sizes", "8;16", status=2).stderr


def test_full_attention_flop_count_matches_the_engine(monkeypatch):
    monkeypatch.setattr(cpu, "_USE_ONEDNN", False)
    engine, decoding = (
        Engine.load(GOLDEN / "dream", device="cpu"),
        create_decoding(Checkpoint.open(GOLDEN / "llada")),
    )
    requests = round_gen_lengths(REQUESTS[:1], engine.family, decoding.block_length)
    requests = [replace(request, prompt_ids=[1, 2, 3]) for request in requests]
    with FlopCounterMode(display=False) as counter:
        decode_all(engine.open(decoding), requests)
    counts = count_tokens(requests, decoding, uses_kv_cache=False)
    assert (counts.num_tokens, counts.num_attention_pairs) == (24 * 67, 24 * 67**2)
    flops = counter.get_flop_counts()["Global"]
    expected = count_flops(engine.model_config, replace(counts, num_attention_pairs=0))
    assert flops[torch.ops.aten.mm] + flops[torch.ops.aten.addmm] == expected


def test_sglang_gets_the_requested_kernels(monkeypatch):
    options = {}

    def load_native_engine(directory, decoding, **keywords):
        options.update(keywords)
        return Engine.load(directory, device="cpu")

    monkeypatch.setattr(SglangEngine, "load", load_native_engine)
    runner = BenchmarkRunner(Checkpoint.open(MODEL), torch.device("cpu"), torch.float32, 1e9, [1], 1, False)
    assert len(list(runner.run_sglang("plain", 1))) == 1
    assert options["kernels"] == "plain"
