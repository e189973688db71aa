# mypy: allow-untyped-defs
"""Each row's token and confidence from one pass over the logits.

The pass reduces each chunk of a row to three numbers. From those a second launch finds the chunk that holds
the token, and reads only that chunk again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from d3gen.kernels.triton.configs import next_power_of_2
from d3gen.kernels.triton.quantize import get_row_indices
from d3gen.kernels.triton.sampling import (
    ELEMENTS_PER_PROGRAM,
    find_first,
    invert_cdf,
    invert_temperature,
    load_chunk,
    load_logits,
)


@triton.jit(do_not_specialize=["temperatures", "num_rows", "mask_id"])
def _chunk_statistics_kernel(
    logits, temperatures, statistics, num_rows, mask_id,
    VOCAB_SIZE: tl.constexpr, NUM_CHUNKS: tl.constexpr, CHUNK_SIZE: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    row, chunk = get_row_indices(tl.program_id(0) // NUM_CHUNKS, BLOCK_M), tl.program_id(0) % NUM_CHUNKS
    source = tl.minimum(row, num_rows - 1)
    temperature = tl.load(temperatures + source)
    token_ids = chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)[None, :]
    x = load_logits(logits + source * VOCAB_SIZE, token_ids, mask_id, VOCAB_SIZE)
    chunk_max = tl.max(x, 1, keep_dims=True)
    # On a GPU max ignores NaN. The sum does not, and it turns +inf into NaN too.
    x -= tl.where(chunk_max == float("-inf"), 0.0, chunk_max)
    chunk_sum = tl.sum(tl.exp(x), 1, keep_dims=True)
    tempered_sums = chunk_sum
    if tl.max(temperature) > 0:
        tempered_sums = tl.sum(tl.exp(x * invert_temperature(temperature)), 1, keep_dims=True)
    row_statistics = statistics + row * (3 * NUM_CHUNKS) + chunk
    tl.store(row_statistics, chunk_max, row < num_rows)
    tl.store(row_statistics + NUM_CHUNKS, chunk_sum, row < num_rows)
    tl.store(row_statistics + 2 * NUM_CHUNKS, tempered_sums, row < num_rows)


@triton.jit(do_not_specialize=["temperatures", "uniforms", "mask_id"])
def _sample_kernel(
    logits, temperatures, uniforms, statistics, tokens, confidences, mask_id,
    VOCAB_SIZE: tl.constexpr, NUM_CHUNKS: tl.constexpr, CHUNK_SIZE: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
):  # fmt: skip
    row, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_CHUNKS)
    row_logits, row_statistics = logits + row * VOCAB_SIZE, statistics + row * (3 * NUM_CHUNKS) + chunks
    chunk_maxes = tl.load(row_statistics, chunks < NUM_CHUNKS, other=float("-inf"))
    sums = tl.load(row_statistics + NUM_CHUNKS, chunks < NUM_CHUNKS, other=0.0)
    row_max, temperature = tl.max(chunk_maxes), tl.load(temperatures + row)

    if temperature > 0:
        tempered_sums = tl.load(row_statistics + 2 * NUM_CHUNKS, chunks < NUM_CHUNKS, other=0.0)
        tempered_sums *= tl.exp((chunk_maxes - row_max) * invert_temperature(temperature))
        target = tl.load(uniforms + row) * tl.sum(tempered_sums)
        chunk = invert_cdf(tempered_sums, chunks, target)
        target -= tl.sum(tl.where(chunks < chunk, tempered_sums, 0.0))
        x, ids = load_chunk(row_logits, chunk, mask_id, VOCAB_SIZE, CHUNK_SIZE)
        token = invert_cdf(tl.exp((x - row_max) * invert_temperature(temperature)), ids, target)
    else:
        chunk = find_first(chunk_maxes == row_max, chunks)
        x, ids = load_chunk(row_logits, chunk, mask_id, VOCAB_SIZE, CHUNK_SIZE)
        token = find_first(x == row_max, ids)
    # Only a row that is not finite can miss.
    token = tl.where((token < VOCAB_SIZE) & (token != mask_id), token, (mask_id == 0).to(tl.int32))

    mask_logit = tl.load(row_logits + mask_id).to(tl.float32)
    overall_max = tl.maximum(row_max, mask_logit)
    row_sum = tl.sum(sums * tl.exp(chunk_maxes - overall_max)) + tl.exp(mask_logit - overall_max)
    tl.store(tokens + row, token)
    token_logit = tl.load(row_logits + token).to(tl.float32)
    tl.store(confidences + row, tl.div_rn(tl.exp(token_logit - overall_max), row_sum))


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

    statistics = temperatures.new_empty(num_rows, 3, chunks)
    _chunk_statistics_kernel[(num_programs,)](
        logits, temperatures, statistics, num_rows, mask_id, *sizes, block_m
    )
    tokens, confidences = logits.new_empty(num_rows, dtype=torch.int64), temperatures.new_empty(num_rows)
    block_chunks = next_power_of_2(max(2, chunks))  # Triton 3.6 cannot compile a running sum of one number
    _sample_kernel[(num_rows,)](
        logits, temperatures, uniforms, statistics, tokens, confidences, mask_id, *sizes, block_chunks
    )
    return tokens, confidences
