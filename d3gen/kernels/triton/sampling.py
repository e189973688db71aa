# mypy: allow-untyped-defs
"""Each row's token and confidence from one pass over the logits.

The pass reduces each chunk of a row to its maximum and its sum of exponentials. A second launch has a program
per row and draw. A greedy one reads only the maximum's chunk again. A sampled one reads the chunks that have
any probability at its temperature, which at a low temperature are few.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from d3gen.kernels.triton.configs import next_power_of_2
from d3gen.kernels.triton.quantize import get_row_indices

ELEMENTS_PER_PROGRAM = 4096  # also the maximum chunk size
NOT_FOUND = tl.constexpr(1 << 30)  # above every index
# A chunk whose maximum has a lower tempered log-probability than this holds under 2^-40 of the probability.
MIN_LOG_PROBABILITY = tl.constexpr(-37.0)


@triton.jit
def load_logits(logits, token, mask_id, VOCAB_SIZE: tl.constexpr):
    """The logits of these tokens in fp32; -inf for the mask and beyond the vocabulary."""
    x = tl.load(logits + token, token < VOCAB_SIZE, other=float("-inf")).to(tl.float32)
    return tl.where(token == mask_id, float("-inf"), x)


@triton.jit
def invert_temperature(temperature):
    """1 / temperature, kept finite so that the best logit's 0 times it is still 0."""
    return 1 / tl.maximum(temperature, 1e-30)


@triton.jit(do_not_specialize=["num_rows", "mask_id"])
def _chunk_statistics_kernel(
    logits, statistics, num_rows, mask_id,
    VOCAB_SIZE: tl.constexpr, NUM_CHUNKS: tl.constexpr, CHUNK_SIZE: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    row, chunk = get_row_indices(tl.program_id(0) // NUM_CHUNKS, BLOCK_M), tl.program_id(0) % NUM_CHUNKS
    source = tl.minimum(row, num_rows - 1)
    token_ids = chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)[None, :]
    x = load_logits(logits + source * VOCAB_SIZE, token_ids, mask_id, VOCAB_SIZE)
    chunk_max = tl.max(x, 1, keep_dims=True)
    # On a GPU max ignores NaN. The sum does not, and it turns +inf into NaN too.
    x -= tl.where(chunk_max == float("-inf"), 0.0, chunk_max)
    chunk_sum = tl.sum(tl.exp(x), 1, keep_dims=True)
    row_statistics = statistics + row * (2 * NUM_CHUNKS) + chunk
    tl.store(row_statistics, chunk_max, row < num_rows)
    tl.store(row_statistics + NUM_CHUNKS, chunk_sum, row < num_rows)


@triton.jit
def find_first(condition, index):
    return tl.min(tl.where(condition, index, NOT_FOUND))


@triton.jit
def invert_cdf(sums, index, target):
    """Where the running sum passes the target; if by rounding it never does, the last index with any mass."""
    first_above = find_first((tl.cumsum(sums, 0) > target) & (sums > 0), index)
    return tl.minimum(first_above, tl.max(tl.where(sums > 0, index, 0)))


@triton.jit
def load_chunk(logits, chunk, mask_id, VOCAB_SIZE: tl.constexpr, CHUNK_SIZE: tl.constexpr):
    ids = tl.minimum(chunk, (VOCAB_SIZE - 1) // CHUNK_SIZE) * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    return load_logits(logits, ids, mask_id, VOCAB_SIZE), ids


@triton.jit(do_not_specialize=["temperatures", "uniforms", "mask_id"])
def _sample_kernel(
    logits, temperatures, uniforms, statistics, tokens, confidences, mask_id,
    VOCAB_SIZE: tl.constexpr, NUM_CHUNKS: tl.constexpr, CHUNK_SIZE: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    row, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_CHUNKS)
    row_logits, row_statistics = logits + row * VOCAB_SIZE, statistics + row * (2 * NUM_CHUNKS) + chunks
    chunk_maxes = tl.load(row_statistics, chunks < NUM_CHUNKS, other=float("-inf"))
    sums = tl.load(row_statistics + NUM_CHUNKS, chunks < NUM_CHUNKS, other=0.0)
    draw = tl.program_id(1) * tl.num_programs(0) + row
    row_max, temperature = tl.max(chunk_maxes), tl.load(temperatures + draw)

    if temperature > 0:
        inverse_temperature, uniform = invert_temperature(temperature), tl.load(uniforms + draw)
        # Uniform numbers are multiples of 2^-24, so only 0 can resolve a smaller probability.
        cutoff = tl.where(uniform > 0, MIN_LOG_PROBABILITY, float("-inf"))
        is_significant = (chunk_maxes - row_max) * inverse_temperature > cutoff
        tempered_sums = tl.zeros((BLOCK_CHUNKS,), tl.float32)
        chunk = find_first(is_significant, chunks)
        while chunk < NUM_CHUNKS:
            chunk_logits, _ = load_chunk(row_logits, chunk, mask_id, VOCAB_SIZE, CHUNK_SIZE)
            chunk_sum = tl.sum(tl.exp((chunk_logits - row_max) * inverse_temperature))
            tempered_sums = tl.where(chunks == chunk, chunk_sum, tempered_sums)
            chunk = find_first(is_significant & (chunks > chunk), chunks)
        target = uniform * tl.sum(tempered_sums)
        chunk = invert_cdf(tempered_sums, chunks, target)
        target -= tl.sum(tl.where(chunks < chunk, tempered_sums, 0.0))
        x, ids = load_chunk(row_logits, chunk, mask_id, VOCAB_SIZE, CHUNK_SIZE)
        token = invert_cdf(tl.exp((x - row_max) * inverse_temperature), ids, target)
    else:
        chunk = find_first(chunk_maxes == row_max, chunks)
        x, ids = load_chunk(row_logits, chunk, mask_id, VOCAB_SIZE, CHUNK_SIZE)
        token = find_first(x == row_max, ids)
    # Only a row that is not finite can miss.
    token = tl.where((token < VOCAB_SIZE) & (token != mask_id), token, (mask_id == 0).to(tl.int32))

    mask_logit = tl.load(row_logits + mask_id).to(tl.float32)
    overall_max = tl.maximum(row_max, mask_logit)
    row_sum = tl.sum(sums * tl.exp(chunk_maxes - overall_max)) + tl.exp(mask_logit - overall_max)
    tl.store(tokens + draw, token)
    token_logit = tl.load(row_logits + token).to(tl.float32)
    tl.store(confidences + draw, tl.div_rn(tl.exp(token_logit - overall_max), row_sum))


def sample_tokens(
    logits: Tensor, mask_id: int, sampling: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    logits, (num_rows, vocab) = logits.contiguous(), logits.shape
    if sampling is None:
        sampling = (logits.new_zeros(num_rows, dtype=torch.float32),) * 2
    temperatures, uniforms = (values.contiguous() for values in sampling)
    chunk = min(ELEMENTS_PER_PROGRAM, next_power_of_2(vocab))
    chunks, block_m = triton.cdiv(vocab, chunk), ELEMENTS_PER_PROGRAM // chunk
    num_programs, sizes = triton.cdiv(num_rows, block_m) * chunks, (vocab, chunks, chunk)

    statistics = temperatures.new_empty(num_rows, 2, chunks)
    _chunk_statistics_kernel[(num_programs,)](logits, statistics, num_rows, mask_id, *sizes, block_m)
    tokens, confidences = torch.empty_like(temperatures, dtype=torch.int64), torch.empty_like(temperatures)
    block_chunks = next_power_of_2(max(2, chunks))  # Triton 3.6 cannot compile a running sum of one number
    _sample_kernel[(num_rows, temperatures.shape[:-1].numel())](
        logits, temperatures, uniforms, statistics, tokens, confidences, mask_id, *sizes, block_chunks
    )
    return tokens, confidences
