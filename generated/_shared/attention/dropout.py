"""Dropout's mask, from one random seed for each query and each key. Kernels take None for a call without dropout."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Dropout(NamedTuple):
    query_seeds: Tensor  # [B * H * Sq]
    key_seeds: Tensor  # [B * Hk * Sk]
    threshold: int  # the least product of two seeds that keeps a weight
    kept_share: float


def dropout_of(query: Tensor, seeds: Tensor, dropout_p: float) -> Dropout:
    queries = query.shape[:3].numel()
    return Dropout(seeds[:queries], seeds[queries:], int(dropout_p * 2**32) - 2**31, 1 - dropout_p)


@triton.jit
def load_seeds(seeds, index, first, length, ROWS: tl.constexpr):
    """Those of a held tile, which may reach past the last row. `index` counts the heads of all batches."""
    rows = first + tl.arange(0, ROWS)
    return tl.load(seeds + index.to(tl.int64) * length + rows, rows < length, 0)


@triton.jit
def stream_seeds(seeds, index, first, length, ROWS: tl.constexpr):
    """Those of a step, which may start before the first row."""
    return tl.load(seeds + (index.to(tl.int64) * length + first) + tl.arange(0, ROWS), tl.arange(0, ROWS) >= -first, 0)


@triton.jit
def kept_weights(held_seeds, streamed_seeds, threshold):
    """[held, streamed]. The rule is symmetric, so either side may be the queries."""
    return (2 * held_seeds + 1)[:, None] * streamed_seeds[None, :] + held_seeds[:, None] >= threshold
