# mypy: allow-untyped-defs
"""The inner loop that the router and the experts share."""

import triton
import triton.language as tl


@triton.jit
def compute_dot_products(a_rows, b_rows, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """a_rows [m] and b_rows [n] point to rows of K elements -> their fp32 dot products [m, n].

    Every pointer must be valid. Callers repeat the last row to fill a tile, so the loads need no row mask.
    """
    offsets_k = tl.arange(0, BLOCK_K)
    a_pointers, b_pointers = a_rows[:, None] + offsets_k[None, :], b_rows[None, :] + offsets_k[:, None]
    accumulator = tl.zeros((a_rows.shape[0], b_rows.shape[0]), tl.float32)
    for k in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            a, b = tl.load(a_pointers), tl.load(b_pointers)
        else:
            a = tl.load(a_pointers, offsets_k[None, :] < K - k, other=0.0)
            b = tl.load(b_pointers, offsets_k[:, None] < K - k, other=0.0)
        accumulator = tl.dot(
            a, b, accumulator, input_precision="ieee"
        )  # fp32 would otherwise be rounded to TF32
        a_pointers += BLOCK_K
        b_pointers += BLOCK_K
    return accumulator
