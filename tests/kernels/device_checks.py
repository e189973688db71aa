"""Each Triton kernel against its reference: on the GPU, or with TRITON_INTERPRET=1 on the CPU.

Triton reads that variable on import, so test_backend.py runs this file in a process of its own.
"""

import os
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from golden_cases import FILES, assert_matches, get_checkpoint_directory, group_by_decoding, read_golden_cases
from shapes import ODD_CONFIG, create_peaked_network

from d3gen import Decoding, Engine
from d3gen.bench.workload import read_shape
from d3gen.engine.kv_cache import PagedModel
from d3gen.engine.memory import run_dummy_forward
from d3gen.kernels import PAGE_SIZE, RouterConfig, quantization, reference
from d3gen.kernels.backend import REFERENCE_BACKEND, select_backend
from d3gen.kernels.metadata import AttentionMetadata, ExpertOutputs, KVCache
from d3gen.kernels.triton.backend import create_triton_backend
from d3gen.kernels.triton.configs import A100, H100, GemmConfigs, GemmTable
from d3gen.kernels.triton.fused_moe import fused_experts
from d3gen.kernels.triton.gemm import launch_gemm
from d3gen.kernels.triton.moe_align import moe_align_block_size
from d3gen.kernels.triton.quantize import quantize
from d3gen.kernels.triton.unfused import backend as unfused
from d3gen.kernels.validation import validate_backend
from d3gen.models.inference import fuse_shared_experts, quantize_weights
from d3gen.models.registry import Architecture
from d3gen.models.weights import create_random_network

ON_GPU = os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * ON_GPU  # the interpreter is wrong in bf16
HALF_DTYPE = DTYPES[-1]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
GPU_CONFIGS = [A100] + [H100] * (not ON_GPU or torch.cuda.get_device_capability()[0] == 9)
NAN, INF = torch.nan, torch.inf

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on NaN and inf


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def kernels(dtype):
    return select_backend("triton", DEVICE, dtype, fused=True)


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def randn(*size, dtype=torch.float32, scale=1.0):
    return (torch.randn(size) * scale).to(DEVICE, dtype)


def assert_close(actual, expected, tolerance=None):
    """Relative to the largest value: where two large terms cancel, their rounding remains."""
    largest = expected.nan_to_num().abs().max().item() if expected.numel() else 0
    tolerance = tolerance or TOLERANCE[expected.dtype]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * largest, equal_nan=True)


def assert_same_quantization(actual, expected):
    """Only a value at a rounding boundary may differ."""
    differences = (actual.values.int() - expected.values).abs()
    assert differences.max() <= 1 and differences.float().mean() < 0.01
    torch.testing.assert_close(actual.scales, expected.scales, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("num_tokens", "size"), [(1, 1), (37, 72), (3, 2560), (0, 72)])
def test_fused_add_rms_norm(kernels, dtype, num_tokens, size):
    x, weight = randn(num_tokens, size, dtype=dtype), randn(size, dtype=dtype)
    for residual in (None, randn(num_tokens, size, dtype=dtype, scale=300)):  # whose square overflows fp16
        normed, total = kernels.fused_add_rms_norm(x, residual, weight, 1e-2)
        expected, expected_total = reference.fused_add_rms_norm(x, residual, weight, 1e-2)
        assert torch.equal(total, expected_total)
        assert_close(normed, expected)


def test_norm_sums_expert_outputs_and_quantizes(kernels, dtype):
    indices = torch.randperm(40, dtype=torch.int32)[:33].view(11, 3).to(DEVICE)
    x = ExpertOutputs(randn(40, 192, dtype=dtype), indices, randn(11, 3))
    inputs = x, randn(11, 192, dtype=dtype), randn(192, dtype=dtype), 1e-2
    both, total = kernels.fused_add_rms_norm(*inputs, "both")
    expected, expected_total = reference.fused_add_rms_norm(*inputs)
    assert_close(total, expected_total)
    assert_close(both.original, expected)
    assert_same_quantization(both, quantization.quantize(both.original))
    assert_same_quantization(kernels.fused_add_rms_norm(*inputs, "int8")[0], both)


@pytest.mark.parametrize("size", [1, 20, 96, 512, 5120])
def test_quantize_matches_reference_and_propagates_non_finite_rows(dtype, size):
    x = randn(9, size, dtype=dtype)
    x[0], x[1, 0], x[7, -1], x[8, 0] = 0, 500, NAN, INF
    actual = quantize(x)
    assert_same_quantization(actual[:7], quantization.quantize(x[:7]))
    assert not actual.scales[7:].isfinite().any()


@pytest.mark.parametrize(
    ("num_tokens", "heads", "kv_heads", "head_dim", "half", "has_norm"),
    [(1, 1, 1, 2, 1, True), (45, 6, 2, 26, 6, True), (9, 7, 1, 128, 64, False)],
)
def test_qk_norm_rope_writes_only_its_cache_slots(
    kernels, dtype, num_tokens, heads, kv_heads, head_dim, half, has_norm
):
    qkv, angles = (
        randn(num_tokens, heads + 2 * kv_heads, head_dim, dtype=dtype),
        randn(num_tokens, half, scale=3),
    )
    weights = [randn(head_dim, dtype=dtype) if has_norm else None for _ in "qk"]
    inputs = qkv, kv_heads, *weights, 1e-2, angles.cos(), angles.sin()
    slots = torch.randperm(64)[:num_tokens].to(DEVICE)
    caches = [KVCache(*qkv.new_full((2, 64, kv_heads, head_dim), NAN), slots) for _ in range(2)]
    for cache, expected_cache in [(None, None), caches]:
        expected = reference.apply_qk_norm_rope(*inputs, expected_cache)
        for actual, target in zip(kernels.apply_qk_norm_rope(*inputs, cache), expected, strict=True):
            assert_close(actual, target)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 2, 1), (70, 40, 72), (0, 32, 32), (3, 202, 256)])
def test_linear_and_gated_linear(kernels, dtype, m, n, k):
    x, weight, bias = randn(m, k, dtype=dtype), randn(n, k, dtype=dtype, scale=k**-0.5), randn(n, dtype=dtype)
    x[:1] *= 100  # exp overflows
    assert_close(kernels.linear(x, weight, bias), reference.linear(x, weight, bias))
    assert_close(kernels.gated_linear(x, weight), reference.gated_linear(x, weight))


def get_tables(is_int8):
    return [configs.gemm[is_int8] for configs in GPU_CONFIGS]


@pytest.mark.parametrize("is_int8", [False, True], ids=["half", "int8"])
@pytest.mark.parametrize("is_gated", [False, True], ids=["linear", "gated"])
def test_dense_gemm_is_correct_and_identical_for_every_tile_size(is_int8, is_gated):
    x, weight = randn(131, 272, dtype=HALF_DTYPE), randn(288, 272, dtype=HALF_DTYPE, scale=0.06)
    if is_int8:
        x, weight = quantization.quantize(x), quantization.quantize(weight)
    configs = sorted({config for table in get_tables(is_int8) for config in table.dense})
    outputs = [launch_gemm(x, weight, config, is_gated=is_gated) for config in configs]
    for output in outputs:
        assert_close(output, (reference.gated_linear if is_gated else reference.linear)(x, weight))
        if ON_GPU or is_int8:  # the interpreter's float sums depend on BLOCK_K
            assert torch.equal(output, outputs[0])


@pytest.mark.parametrize(
    ("block_length", "heads", "kv_heads", "head_dim"),
    [(1, 1, 1, 2), (4, 8, 2, 32), (7, 6, 2, 24), (32, 8, 2, 128), (100, 3, 1, 80), (33, 2, 2, 256)],
)
def test_paged_attention_reads_scattered_pages_and_no_stale_slot(
    kernels, dtype, block_length, heads, kv_heads, head_dim
):
    last_blocks = [0, 70 // block_length + 1]
    num_pages = -(-(last_blocks[1] + 1) * block_length // PAGE_SIZE)
    page_table = torch.randperm(2 * num_pages + 2, dtype=torch.int32).view(2, -1).to(DEVICE)[:, :num_pages]
    cache = torch.full(
        (2, (2 * num_pages + 2) * PAGE_SIZE, kv_heads, head_dim), NAN, dtype=dtype, device=DEVICE
    )
    for seq_index, last_block in enumerate(last_blocks):
        starts = torch.arange(last_block + 1, device=DEVICE) * block_length
        slots = AttentionMetadata(
            block_length, starts, torch.full_like(starts, seq_index), page_table
        ).slot_mapping
        cache[:, slots] = randn(2, len(slots), kv_heads, head_dim, dtype=dtype)

    starts, seq_indices = torch.tensor([[last_blocks[1] * block_length, 0, 0], [1, 0, 1]], device=DEVICE)
    metadata = AttentionMetadata(block_length, starts, seq_indices, page_table)
    query = randn(3 * block_length, heads, head_dim, dtype=dtype, scale=2)
    actual = kernels.paged_attention(query, *cache, metadata)
    assert "length_buckets" not in vars(metadata)  # which would synchronize
    assert actual.isfinite().all()
    assert_close(actual, reference.paged_attention(query.float(), *cache.float(), metadata).to(dtype))


ROUTERS = [
    RouterConfig(256, top_k=8, num_groups=8, topk_group=4, scaling_factor=2.5, num_fused_shared=1),
    RouterConfig(18, top_k=5, num_groups=3, topk_group=2, scaling_factor=1.5),
    RouterConfig(5, top_k=1, renormalize=False, num_fused_shared=2),
    RouterConfig(6, top_k=3, num_groups=6, topk_group=3),
    RouterConfig(12, top_k=3, scoring_func="softmax"),
    RouterConfig(7, top_k=2, scoring_func="softmax", renormalize=False),
]


@pytest.mark.parametrize("config", ROUTERS, ids=lambda config: str(config.num_experts))
def test_select_experts_gives_valid_ids_even_to_non_finite_tokens(kernels, dtype, config):
    num_tokens = 6 if config.num_experts > 100 else 70
    x, weight = randn(num_tokens, 72, dtype=dtype), randn(config.num_experts, 72, dtype=dtype, scale=0.1)
    bias = randn(config.num_experts, scale=0.2) - 1  # negative scores must still beat the padding
    expected_ids, expected_weights = reference.select_experts(x, weight, bias, config)
    x[1], x[3, 5] = NAN, INF
    topk_ids, topk_weights = kernels.select_experts(x, weight, bias, config)

    is_finite = x.isfinite().all(1)
    assert torch.equal(topk_ids[is_finite], expected_ids[is_finite])
    tolerance = TOLERANCE[dtype if config.scoring_func == "softmax" else torch.float32]
    assert_close(topk_weights[is_finite], expected_weights[is_finite], tolerance)
    for row in topk_ids[~is_finite].tolist():
        assert len(set(row) & set(range(config.num_experts))) == config.top_k


def create_moe_inputs(num_tokens, num_experts, top_k, hidden_size, intermediate_size, dtype):
    """Expert 0 takes every token, and expert 1 none."""
    scores = torch.rand(num_tokens, num_experts, device=DEVICE)
    scores[:, 0], scores[:, 1] = 1.5, 0
    topk_weights, topk_ids = scores.topk(top_k)
    gate_up = randn(num_experts, 2 * intermediate_size, hidden_size, dtype=dtype, scale=hidden_size**-0.5)
    down = randn(num_experts, hidden_size, intermediate_size, dtype=dtype, scale=intermediate_size**-0.5)
    return [randn(num_tokens, hidden_size, dtype=dtype), topk_ids, topk_weights / top_k, gate_up, down, None]


@pytest.mark.parametrize("sizes", [(1, 2, 1, 3, 1), (0, 3, 2, 72, 20), (70, 5, 3, 136, 72)], ids=str)
def test_fused_experts(kernels, dtype, sizes):
    inputs = create_moe_inputs(*sizes, dtype)
    assert_close(kernels.fused_experts(*inputs).reduce(), reference.fused_experts(*inputs))


@pytest.mark.parametrize("is_int8", [False, True], ids=["half", "int8"])
def test_fused_experts_are_identical_for_every_tile_size_and_confine_nan_to_its_token(is_int8):
    inputs = create_moe_inputs(131, 3, 2, 272, 144, HALF_DTYPE)
    inputs[0][-1] = NAN
    for index in (0, 3, 4) * is_int8:
        inputs[index] = quantization.quantize(inputs[index])
    configs = sorted({config for table in get_tables(is_int8) for config in table.moe.values()})
    outputs = [
        fused_experts(*inputs, GemmConfigs(*[GemmTable([], {0: config})] * 2)).reduce() for config in configs
    ]
    for output in outputs:
        assert_close(output, reference.fused_experts(*inputs), 0.02 if is_int8 else None)
        assert output[:-1].isfinite().all()
        if ON_GPU or is_int8:
            assert torch.equal(output[:-1], outputs[0][:-1])


@pytest.mark.parametrize("sizes", [(131, 3, 2, 272, 144), (131, 3, 2, 512, 256)], ids=["ragged", "tma"])
def test_unfused_experts_for_every_tile_size(sizes):
    inputs = create_moe_inputs(*sizes, HALF_DTYPE)
    inputs[-1], inputs[0][-1] = randn(*inputs[0].shape, dtype=HALF_DTYPE), NAN
    for config in {*unfused.A100_MOE.values(), *(unfused.H100_MOE.values() if H100 in GPU_CONFIGS else [])}:
        assert_close(unfused.fused_experts(*inputs, configs={0: config}), reference.fused_experts(*inputs))


@pytest.mark.parametrize(
    ("num_tokens", "num_experts", "tile_size"), [(1, 300, 32), (600, 5, 16), (64, 3, 32)]
)
def test_alignment_gives_each_pair_its_own_row_in_a_tile_of_its_expert(num_tokens, num_experts, tile_size):
    topk_ids = create_moe_inputs(num_tokens, num_experts, 2, 1, 1, torch.float32)[1]
    rows, token_ids, expert_ids, num_used_tiles = moe_align_block_size(topk_ids, num_experts, tile_size)
    assert len(rows.unique()) == topk_ids.numel()
    assert torch.equal(expert_ids[rows // tile_size].long(), topk_ids)
    assert token_ids[rows].tolist() == [[token, token] for token in range(num_tokens)]
    assert token_ids.max() < num_tokens
    assert (rows // tile_size).unique().tolist() == list(range(num_used_tiles))
    assert num_used_tiles == (-(-topk_ids.flatten().bincount() // tile_size)).sum()


@pytest.mark.parametrize(("vocab_size", "mask_id"), [(2, 1), (203, 0), (9001, 4096)])
@pytest.mark.parametrize("fused", [False, True])
def test_sample_tokens(fused, dtype, vocab_size, mask_id):
    kernels = select_backend("triton", DEVICE, dtype, fused)
    logits = randn(7, vocab_size, dtype=dtype, scale=3)
    logits[0, mask_id] = 15
    logits[1, [vocab_size // 2, vocab_size // 2 + 1 if vocab_size > 2 else 0, -1]] = 20  # a tie
    logits[2, : min(4500, vocab_size - 2)] = -INF  # over a whole chunk
    logits[3] -= 200
    temperature = torch.tensor([1, 0, 0.7, 2, 0.1, 1e-40, 1], device=DEVICE)
    uniform = torch.tensor([0.5, 0.9, 0, 0.93, 0.2, 0.99, 0.41], device=DEVICE)
    for sampling in (None, (temperature, uniform)):
        token_ids, confidence = kernels.sample_tokens(logits, mask_id, sampling)
        expected_ids, expected_confidence = reference.sample_tokens(logits.clone(), mask_id, sampling)
        assert token_ids.tolist() == expected_ids.tolist()
        torch.testing.assert_close(confidence, expected_confidence, rtol=2e-5, atol=0)


def test_sampling_inverts_the_cdf_across_chunks_and_skips_the_mask_token():
    candidates, mask_id = [5, 4095, 4096, 8200, 8999], 4097
    logits = torch.full((7, 9000), -INF, device=DEVICE)
    logits[:, [*candidates, mask_id]] = 0
    uniform = torch.tensor([0, 0.19, 0.21, 0.5, 0.61, 0.81, 1 - 2**-24], device=DEVICE)
    kernels = select_backend("triton", DEVICE, torch.float32, fused=True)
    token_ids, confidence = kernels.sample_tokens(logits, mask_id, (torch.ones_like(uniform), uniform))
    assert token_ids.tolist() == [5, 5, 4095, 4096, 8200, 8999, 8999]
    assert confidence.tolist() == pytest.approx([1 / 6] * 7)


@pytest.mark.parametrize(("vocab_size", "mask_id"), [(203, 0), (9001, 4096)])
def test_non_finite_logits_give_a_valid_token_and_nan_confidence(kernels, dtype, vocab_size, mask_id):
    logits = randn(7, vocab_size, dtype=dtype)
    logits[0], logits[1], logits[2, -1], logits[3, 9] = NAN, -INF, NAN, INF
    logits[4, mask_id], logits[5, mask_id] = NAN, INF
    for sampling in (None, torch.full((2, 7), 0.5, device=DEVICE).unbind()):
        token_ids, confidence = kernels.sample_tokens(logits, mask_id, sampling)
        assert ((token_ids >= 0) & (token_ids < vocab_size) & (token_ids != mask_id)).all()
        assert confidence.isnan().tolist() == [True] * 6 + [False]


def test_offsets_beyond_31_bits_in_the_cache_and_the_experts():
    """The CPU commits only the pages that are touched."""
    dtype, kernels = HALF_DTYPE, select_backend("triton", DEVICE, HALF_DTYPE, fused=True)
    cache = torch.empty(2**31 // 64 + PAGE_SIZE, 1, 64, dtype=dtype, device=DEVICE)
    zero = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    metadata = AttentionMetadata(PAGE_SIZE, zero, zero, zero[None].int() + len(cache) // PAGE_SIZE - 1)
    qkv, angles = randn(PAGE_SIZE, 1, 64, dtype=dtype).repeat(1, 3, 1), randn(PAGE_SIZE, 32) * 0
    kv_cache = KVCache(cache, cache, metadata.slot_mapping)
    inputs = kernels.apply_qk_norm_rope(qkv, 1, None, None, 0.0, angles.cos(), angles.sin(), kv_cache)
    assert torch.equal(cache[-PAGE_SIZE:], qkv[:, 1:2])
    assert_close(kernels.paged_attention(*inputs, metadata), reference.paged_attention(*inputs, metadata))
    del cache, kv_cache, inputs

    x, _, topk_weights, gate_up, down, _ = create_moe_inputs(1, 2, 1, 1024, 256, dtype)
    num_experts = 2**31 // gate_up[0].numel() + 1
    stacked = [weight.new_empty(num_experts, *weight.shape[1:]) for weight in (gate_up, down)]
    stacked[0][-1], stacked[1][-1] = gate_up[0], down[0]
    actual = kernels.fused_experts(x, zero[None] + num_experts - 1, topk_weights, *stacked, None).reduce()
    assert_close(actual, reference.fused_experts(x, zero[None], topk_weights, gate_up, down, None))


@pytest.mark.skipif(not ON_GPU, reason="the interpreter would take hours")
def test_offsets_beyond_31_bits_in_the_logits():
    logits = torch.zeros(2**31 // 157184 + 2, 157184, dtype=torch.bfloat16, device=DEVICE)
    logits[-1, 77777] = 30
    token_ids, confidence = select_backend("triton", DEVICE, logits.dtype, fused=True).sample_tokens(
        logits, 1, None
    )
    assert (token_ids[-2:].tolist(), confidence[-1].item()) == ([0, 77777], pytest.approx(1))


@pytest.mark.parametrize("prepare", [None, fuse_shared_experts, quantize_weights])
def test_validation_accepts_the_kernels_on_a_model_with_outliers(prepare):
    config = replace(
        Architecture.from_config(ODD_CONFIG).model_config, num_layers=2, router=RouterConfig(2, 2)
    )
    network = create_peaked_network(config).to(DEVICE)
    for parameter in network.parameters():
        parameter.data = parameter.data.to(HALF_DTYPE)
    network.embed_tokens.weight.data[:, 7] *= 300
    network.layers[1].post_attention_layernorm.weight.data[11] = 20
    if prepare:
        prepare(network)
    kernels = select_backend("triton", DEVICE, HALF_DTYPE, fused=bool(prepare))
    validate_backend(kernels, lambda backend: run_dummy_forward(network, backend), token_counts=[3])


def run_forward(network, kernels, input_ids):
    """Sequences of 8 blocks."""
    blocks = torch.arange(len(input_ids), device=DEVICE)
    page_table = torch.arange(1, 1 + -(-len(blocks) // 8) * 8, dtype=torch.int32, device=DEVICE).view(-1, 8)
    metadata = AttentionMetadata(PAGE_SIZE, blocks % 8 * PAGE_SIZE, blocks // 8, page_table)
    return PagedModel(network, kernels, page_table.numel()).forward(input_ids, metadata)


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("prepare", [fuse_shared_experts, quantize_weights])
@torch.inference_mode()
def test_real_width_is_as_accurate_as_the_reference_and_batch_invariant(prepare):
    """On a GPU: two layers of LLaDA2.0-mini, at batch sizes that reach every tile size."""
    architecture = read_shape("llada2-mini") if ON_GPU else Architecture.from_config(ODD_CONFIG)
    config = replace(architecture.model_config, num_layers=2)
    network, fp32_network = (
        create_random_network(config, DEVICE, dtype) for dtype in (HALF_DTYPE, torch.float32)
    )
    fp32_network.load_state_dict(network.state_dict())
    prepare(network)
    input_ids = torch.randint(config.vocab_size, (1024 if ON_GPU else 2, PAGE_SIZE), device=DEVICE)
    kernels = select_backend("triton", DEVICE, HALF_DTYPE, fused=True)

    exact, hidden_states = (
        run_forward(fp32_network, REFERENCE_BACKEND, input_ids),
        run_forward(network, kernels, input_ids),
    )
    error, reference_error = (
        (output - exact).norm(dim=1) / exact.norm(dim=1)
        for output in (hidden_states, run_forward(network, REFERENCE_BACKEND, input_ids))
    )
    print(f"median error: Triton {error.median():.3%}, reference {reference_error.median():.3%}")
    # Rounding gives a few tokens another expert, with either backend, so only the median is tight.
    assert error.median() < 1.25 * reference_error.median()
    assert error.max() < 0.75
    if ON_GPU:
        logits = network.compute_logits(hidden_states[:2048], kernels)
        for backend in (kernels, create_triton_backend(8, HALF_DTYPE, fused=True)):
            for num_blocks in (1, 4, 32, 128, 1024):
                with forbid_synchronization():
                    output = run_forward(network, backend, input_ids[:num_blocks])
                assert torch.equal(output, hidden_states[: len(output)]), num_blocks
                assert torch.equal(network.compute_logits(output[:2048], backend), logits[: len(output)])


@pytest.mark.parametrize("fused", [False, True])
def test_engine_decodes_an_odd_shape_as_with_the_reference(fused):
    architecture = Architecture.from_config(ODD_CONFIG | {"num_hidden_layers": 2})
    decoding = Decoding(block_length=7, gen_length=7, steps=2, temperature=0.5, mask_id=201, eos_ids=[200])

    def generate(backend_name):
        network = create_peaked_network(architecture.model_config).to(DEVICE)
        engine = Engine(
            network, architecture.family, select_backend(backend_name, DEVICE, torch.float32, fused), 2, 256
        )
        return engine.generate([list(range(12)), [3]], decoding)

    for actual, expected in zip(generate("triton"), generate("plain"), strict=True):
        assert (actual.output_ids, actual.step_map) == (expected.output_ids, expected.step_map)
        assert actual.confidence == pytest.approx(expected.confidence, abs=1e-3)


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("deterministic", [False, True], ids=["unfused", "fused"])
def test_golden_cases(file, deterministic):
    """The interpreter takes minutes over all of them, so it gets one short case unless all are requested."""
    engine = Engine.load(
        get_checkpoint_directory(file),
        DEVICE,
        "float32",
        8,
        kernels="triton",
        cache_tokens=512,
        deterministic=deterministic,
    )
    cases = read_golden_cases(file)
    if not ON_GPU and os.environ.get("D3GEN_ALL_GOLDEN") != "1":
        cases = sorted(cases, key=lambda case: (not case["edits"], case["steps"] < 4, case["steps"]))[:1]
    for decoding, batch in group_by_decoding(cases):
        trajectories = engine.generate([case["prompt_ids"] for case in batch], decoding)
        for trajectory, case in zip(trajectories, batch, strict=True):
            assert_matches(trajectory, case)
