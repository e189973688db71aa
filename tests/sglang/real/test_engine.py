"""SglangEngine on the real SGLang. A start takes a minute, so the tests share two."""

import json
import random
import re
from contextlib import closing
from dataclasses import replace

import msgspec
import psutil
import pytest
import torch
from golden_cases import assert_matches, group_by_decoding, read_golden_cases
from safetensors.torch import load_file, save_file
from support import GOLDEN

from d3gen import Decoding, Engine, InputError
from d3gen.engine.interface import decode_all
from d3gen.engine.sglang import server_args
from d3gen.engine.sglang.engine import SglangEngine
from d3gen.errors import D3genError
from d3gen.records import Request

MAX_MODEL_LEN, MASK, NAN_TOKEN = 203, 379, 383  # no golden case has the last of these tokens
DECODING = Decoding(mask_id=MASK, eos_ids=[376], block_length=8, gen_length=24, threshold=0.6)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The golden LLaDA2 with a short context, a token that gives NaN, and things that must have no effect."""
    directory = tmp_path_factory.mktemp("model")
    config = json.loads((GOLDEN / "llada2/config.json").read_text())
    config |= {"max_position_embeddings": MAX_MODEL_LEN, "norm_topk_prob": False, "sliding_window": 4}
    (directory / "config.json").write_text(json.dumps(config))
    tensors = load_file(GOLDEN / "llada2/model.safetensors")
    tensors["model.word_embeddings.weight"][NAN_TOKEN] = torch.nan
    save_file(tensors, directory / "model.safetensors")
    for name in ("configuration_llada2_moe.py", "modeling_llada2_moe.py"):
        (directory / name).write_text("raise SystemExit('the checkpoint ran its code')")
    return directory


@pytest.fixture(scope="module")
def native(model):
    return Engine.load(model, "cpu", batch_size=6)


@pytest.fixture(scope="module")
def sglang(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server_args, "_SLOTS_PER_SEQUENCE", 0)  # a cache of two contexts, so that it fills up
        engine = SglangEngine.load(model, DECODING, device="cpu", batch_size=6)
    with closing(engine):
        yield engine


def make_requests(lengths, temperatures=(0.0,), seed=0):
    rng = random.Random(seed)
    return [
        Request(rng.choices(range(370), k=length), temperatures[row % len(temperatures)], (row, 1, 2))
        for row, length in enumerate(lengths)
    ]


def assert_agree(sglang, native, decoding, batch):
    streams = sglang.open(decoding), native.open(decoding)
    actual, expected = (decode_all(stream, batch) for stream in streams)
    for result, reference in zip(actual, expected, strict=True):
        fields = msgspec.structs.asdict(reference)
        for name in ("confidence", "tail_confidence"):
            fields[name] = pytest.approx(fields[name], abs=1e-3)
        assert msgspec.structs.asdict(result) == fields
    assert len({(stream.tokens_unmasked, stream.denoising_steps) for stream in streams}) == 1
    return actual


def assert_golden(engine, file, min_cases=21):
    cases = [
        case for case in read_golden_cases(file) if case["settings"]["block_length"] == engine.block_length
    ]
    assert len(cases) >= min_cases
    for decoding, group in group_by_decoding(cases):
        batch = [Request(case["prompt_ids"], 0.0, (row, 0, 0)) for row, case in enumerate(group)]
        for trajectory, case in zip(decode_all(engine.open(decoding), batch), group, strict=True):
            assert_matches(trajectory, case)


@pytest.mark.parametrize("file", ["llada2/cases_2_0.jsonl", "llada2/cases_2_1.jsonl"])
def test_golden_cases(sglang, file):
    assert_golden(sglang, file)


@pytest.mark.parametrize("editing_threshold", [None, 0.4])
def test_mixed_temperatures_give_the_native_trajectories(sglang, native, editing_threshold):
    decoding = replace(DECODING, editing_threshold=editing_threshold, max_post_steps=2, seed=5)
    batch = make_requests(range(1, 37, 2), temperatures=(0.0, 0.7, 1.3))
    sampled = assert_agree(sglang, native, decoding, batch)
    greedy = native.generate([request.prompt_ids for request in batch], decoding)
    assert [reference.output_ids for reference in sampled] != [reference.output_ids for reference in greedy]


def test_batches_are_full_and_mix_prompts_with_answers(sglang, caplog):
    with caplog.at_level("INFO", "d3gen"):
        decode_all(sglang.open(replace(DECODING, gen_length=8)), make_requests([17, 3, 10] * 5))
    rows = [tuple(map(int, match)) for match in re.findall(r"batch: (\d+) prompts, (\d+)", caplog.text)]
    assert any(prompts and answers and prompts + answers == sglang.batch_size for prompts, answers in rows)


def test_requests_wait_for_a_full_cache(sglang, native):
    batch = [
        replace(request, gen_length=30 + 7 * request.key[0]) for request in make_requests(range(90, 30, -7))
    ]
    assert sum(len(request.prompt_ids) for request in batch) > sglang.cache_tokens
    actual = assert_agree(sglang, native, replace(DECODING, eos_ids=[], threshold=0.2), batch)
    assert [len(item.output_ids) for item in actual] == [request.gen_length for request in batch]


def test_prompts_near_max_model_len(sglang, native):
    actual = assert_agree(
        sglang,
        native,
        DECODING,
        make_requests([MAX_MODEL_LEN - 9, MAX_MODEL_LEN - 1, MAX_MODEL_LEN, MAX_MODEL_LEN + 50]),
    )
    assert [len(item.output_ids) for item in actual] == [9, 1, 0, 0]
    assert [item.finish for item in actual[2:]] == ["too_long"] * 2


def test_non_finite_logits_end_only_their_own_sequence(sglang, native):
    batch = make_requests([5, 12, 20, 9, 17, 3, 8, 11])
    batch[1].prompt_ids[2] = batch[3].prompt_ids[8] = NAN_TOKEN
    actual = assert_agree(sglang, native, DECODING, batch)
    assert [row for row, item in enumerate(actual) if item.finish == "non_finite"] == [1, 3]


def test_prompt_may_hold_the_mask(sglang, native):
    assert_agree(sglang, native, DECODING, [Request([7, MASK, 9] * 4, 0.0, (0, 0, 0))])


def test_new_stream_aborts_an_unfinished_one(sglang, native):
    stream = sglang.open(replace(DECODING, threshold=0.3))
    assert stream.capacity > sglang.batch_size
    for request in make_requests([10] * 9):
        stream.submit(request)
    stream.step()
    assert_agree(sglang, native, DECODING, make_requests([6, 13]))


def test_bad_requests_are_rejected_before_they_reach_sglang(sglang):
    with pytest.raises(InputError, match="started with block_length 8"):
        sglang.open(replace(DECODING, block_length=16))
    with pytest.raises(InputError, match="has token 384"):
        sglang.open(DECODING).submit(Request([384], 0.0, (0, 0, 0)))
    with pytest.raises(InputError, match="empty"):
        sglang.open(DECODING).submit(Request([], 0.0, (0, 0, 0)))


def test_sdar_on_two_ranks_until_one_dies():
    earlier = set(psutil.Process().children(recursive=True))
    decoding = Decoding(mask_id=317, eos_ids=[], block_length=4)
    engine = SglangEngine.load(GOLDEN / "sdar", decoding, device="cpu", batch_size=4, tensor_parallel=2)
    with closing(engine):
        assert_golden(engine, "sdar/cases.jsonl")
        processes = set(psutil.Process().children(recursive=True)) - earlier
        sockets = [item for process in processes for item in process.net_connections()]
        assert {item.laddr.ip for item in sockets if item.status == "LISTEN"} == {"127.0.0.1"}

        _, second = (process for process in processes if "scheduler" in process.name())
        second.kill()
        with pytest.raises(D3genError, match="SGLang failed"):
            decode_all(engine.open(decoding), [Request([1, 2], 0.0, (0, 0, 0))])
    assert not [item for item in psutil.wait_procs(processes, 5)[1] if item.status() != "zombie"]


def test_sdar_moe_golden_cases():
    decoding = Decoding(mask_id=317, eos_ids=[309], block_length=4)
    with closing(SglangEngine.load(GOLDEN / "sdar_moe", decoding, device="cpu", batch_size=4)) as engine:
        assert_golden(engine, "sdar_moe/cases.jsonl", min_cases=10)
