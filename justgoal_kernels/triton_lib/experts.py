"""Parts of a mixture of experts: the pairs sorted by expert, the gate, and the sum for each token."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import cdiv, next_power_of_2, run_triton, scratch, target

from .arithmetic import activate, sigmoid
from .matrix import halves, tile_range


class Routes(NamedTuple):
    """The (token, choice) pairs in a stable order by expert. Those of no expert are left out."""

    ends: Tensor  # of each expert's rows
    pairs: Tensor  # by row; garbage past the last end
    tokens: Tensor


@triton.jit
def _named(index, first, end, experts, BLOCK: tl.constexpr, EXPERTS: tl.constexpr):
    """A block of pairs, and a row for each with a one at its expert."""
    pairs = first + tl.arange(0, BLOCK)
    chosen = tl.load(index + pairs, pairs < end, -1)
    chosen = tl.where((chosen >= 0) & (chosen < experts), chosen, -1).to(tl.int32)
    return pairs, chosen >= 0, (chosen[:, None] == tl.arange(0, EXPERTS)[None, :]).to(tl.int32)


@triton.jit(do_not_specialize=["count", "span", "experts"])
def _count_pairs(index, counts, count, span, experts, BLOCK: tl.constexpr, EXPERTS: tl.constexpr):
    begin = tl.program_id(0) * span
    total, end = tl.zeros((BLOCK, EXPERTS), tl.int32), tl.minimum(begin + span, count)
    for first in range(begin, end, BLOCK):
        total += _named(index, first, end, experts, BLOCK, EXPERTS)[2]
    tl.store(counts + tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS), tl.sum(total, 0))


@triton.jit(do_not_specialize=["count", "span", "experts", "top"])
def _place_pairs(
    index, counts, ends, sorted_pairs, tokens, count, span, experts, top, BLOCK: tl.constexpr, EXPERTS: tl.constexpr
):
    bins = tl.arange(0, EXPERTS)
    sizes, earlier = tl.zeros((EXPERTS,), tl.int32), tl.zeros((EXPERTS,), tl.int32)
    for first in range(0, tl.num_programs(0), BLOCK):
        parts = first + tl.arange(0, BLOCK)[:, None]
        found = tl.load(counts + parts * EXPERTS + bins[None, :], parts < tl.num_programs(0), 0)
        sizes += tl.sum(found, 0)
        earlier += tl.sum(tl.where(parts < tl.program_id(0), found, 0), 0)
    bounds = tl.cumsum(sizes, 0)
    tl.store(ends + bins, bounds, (bins < experts) & (tl.program_id(0) == 0))
    free, begin = bounds - sizes + earlier, tl.program_id(0) * span
    end = tl.minimum(begin + span, count)
    for first in range(begin, end, BLOCK):
        pairs, local, named = _named(index, first, end, experts, BLOCK, EXPERTS)
        rows = tl.sum(named * (free[None, :] + tl.cumsum(named, 0) - 1), 1)
        tl.store(sorted_pairs + rows, pairs, local)
        tl.store(tokens + rows, pairs // top, local)
        free += tl.sum(named, 0)


def route(index: Tensor, experts: int) -> Routes:
    """A counting sort with no atomics: each program counts a span of the pairs, and then places it."""
    count, bins = index.numel(), max(next_power_of_2(experts), 8)
    block = min(8192 // bins, 256)
    span = block * cdiv(count, block * 2 * target().sm_count)
    parts, options = cdiv(count, span), {"BLOCK": block, "EXPERTS": bins, "num_warps": 8}
    counts, *routes = (scratch(size, dtype=torch.int32) for size in (parts * bins, experts, count, count))
    run_triton(_count_pairs, parts, index, counts, count, span, experts, **options)
    run_triton(_place_pairs, parts, index, counts, *routes, count, span, experts, index.shape[1], **options)
    return Routes(*routes)


@triton.jit
def local_expert(index, pair, experts):
    expert = tl.load(index + pair)
    return expert, (expert >= 0) & (expert < experts)


@triton.jit
def paired_columns(tile, inner, HALF: tl.constexpr, INTERLEAVED: tl.constexpr):
    """The 2 * HALF columns of a projection that hold the gate and the up values of a tile of HALF inner channels."""
    places = tl.arange(0, 2 * HALF)
    if INTERLEAVED:
        columns = tile * 2 * HALF + places
        inside = columns < 2 * inner
    else:
        columns = places // HALF * inner + tile * HALF + places % HALF
        inside = tile * HALF + places % HALF < inner
    return columns, inside


@triton.jit
def unpair(values, INTERLEAVED: tl.constexpr):
    """The gate and the up values, in float32, of a tile on `paired_columns`."""
    if INTERLEAVED:
        gate, up = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
    else:
        gate, up = halves(values)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def gate_and_slopes(gate, up, alpha, limit, ACTIVATION: tl.constexpr):
    """The gated value, and its slopes in gate and in up. 3 is gpt-oss's clamped form. A NaN stays one."""
    if ACTIVATION == 3:
        x, y = tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1.0
        share = sigmoid(alpha * x)
        value, slope = x * share, tl.where(gate > limit, 0.0, share * (1.0 + alpha * x * (1.0 - share)))
        for_up = tl.where(tl.abs(up) > limit, 0.0, value)
    else:
        value, slope = activate(gate, ACTIVATION)
        y, for_up = up, value
    return value * y, slope * y, for_up


@triton.jit(do_not_specialize=["experts"])
def _combine(results, index, weights, out, experts, width, TOP: tl.constexpr, BLOCK: tl.constexpr):
    token = (tl.program_id(0) // tl.cdiv(width, BLOCK)).to(tl.int64)
    columns, inside = tile_range(tl.program_id(0) % tl.cdiv(width, BLOCK), width, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP):
        pair = token * TOP + choice
        local = local_expert(index, pair, experts)[1]
        values = tl.load(results + pair * width + columns, inside & local, 0.0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + pair, local, 0.0).to(tl.float32)
        total += values
    tl.store(out + token * width + columns, total, inside)


def combine(results: Tensor, index: Tensor, weights: Tensor | None, out: Tensor, experts: int) -> None:
    """out[token] = the sum of its pairs' rows of `results`, each times its weight, in the order of the choices."""
    tokens, width = out.shape
    arguments = (results, index, weights, out, experts, width)
    run_triton(_combine, tokens * cdiv(width, 1024), *arguments, TOP=index.shape[1], BLOCK=1024)
