"""Parts of a mixture of experts: the pairs sorted by expert, the gate, and the sum for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import activate, sigmoid
from generated._shared.gemm.gates import Routes
from generated._shared.gemm.portable import halves, tile_range
from justgoal_kernels.launch import cdiv, next_power_of_2, run_triton, scratch, target


@triton.jit
def _chosen(index, first, end, experts, BLOCK: tl.constexpr):
    """A block of pairs, and their experts, or -1."""
    pairs = first + tl.arange(0, BLOCK)
    chosen = tl.load(index + pairs, pairs < end, -1)
    return pairs, tl.where((chosen >= 0) & (chosen < experts), chosen, -1).to(tl.int32)


@triton.jit
def _tally(chosen, EXPERTS: tl.constexpr):
    return tl.histogram(tl.maximum(chosen, 0), EXPERTS, chosen >= 0)


@triton.jit(do_not_specialize=["count", "span", "experts"])
def _count_pairs(index, counts, count, span, experts, BLOCK: tl.constexpr, EXPERTS: tl.constexpr):
    begin = tl.program_id(0) * span
    total, end = tl.zeros((EXPERTS,), tl.int32), tl.minimum(begin + span, count)
    for first in range(begin, end, BLOCK):
        total += _tally(_chosen(index, first, end, experts, BLOCK)[1], EXPERTS)
    tl.store(counts + tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS), total)


@triton.jit(do_not_specialize=["count", "span", "experts", "top"])
def _place_pairs(
    index, counts, ends, sorted_pairs, tokens, count, span, experts, top, BLOCK: tl.constexpr, EXPERTS: tl.constexpr
):
    PARTS: tl.constexpr = 8192 // EXPERTS
    bins = tl.arange(0, EXPERTS)
    sizes, earlier = tl.zeros((EXPERTS,), tl.int32), tl.zeros((EXPERTS,), tl.int32)
    for first in range(0, tl.num_programs(0), PARTS):
        parts = first + tl.arange(0, PARTS)[:, None]
        found = tl.load(counts + parts * EXPERTS + bins[None, :], parts < tl.num_programs(0), 0)
        sizes += tl.sum(found, 0)
        earlier += tl.sum(tl.where(parts < tl.program_id(0), found, 0), 0)
    bounds = tl.cumsum(sizes, 0)
    tl.store(ends + bins, bounds, (bins < experts) & (tl.program_id(0) == 0))
    free, begin = bounds - sizes + earlier, tl.program_id(0) * span
    end = tl.minimum(begin + span, count)
    for first in range(begin, end, BLOCK):
        pairs, chosen = _chosen(index, first, end, experts, BLOCK)
        ahead = (chosen[:, None] == chosen[None, :]) & (pairs[:, None] < pairs[None, :])
        rows = tl.gather(free, tl.maximum(chosen, 0), 0) + tl.sum(ahead.to(tl.int32), 0)
        tl.store(sorted_pairs + rows, pairs, chosen >= 0)
        tl.store(tokens + rows, pairs // top, chosen >= 0)
        free += _tally(chosen, EXPERTS)


def route(index: Tensor, experts: int) -> Routes:
    """A counting sort: each program counts a span of the pairs, and then places it."""
    count, bins = index.numel(), max(next_power_of_2(experts), 32)
    span = 128 * cdiv(count, 128 * 2 * target().sm_count)
    parts, options = cdiv(count, span), {"BLOCK": 128, "EXPERTS": bins, "num_warps": 4}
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
def gate_and_derivatives(gate, up, alpha, limit, ACTIVATION: tl.constexpr):
    """The gated value, and its derivatives in gate and in up. 3 is gpt-oss's clamped form. A NaN stays one."""
    if ACTIVATION == 3:
        x, y = tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1.0
        share = sigmoid(alpha * x)
        value, derivative = x * share, tl.where(gate > limit, 0.0, share * (1.0 + alpha * x * (1.0 - share)))
        dup = tl.where(tl.abs(up) > limit, 0.0, value)
    else:
        value, derivative = activate(gate, ACTIVATION)
        y, dup = up, value
    return value * y, derivative * y, dup


@triton.jit(do_not_specialize=["last"])
def _copy_in_order(source, stride: tl.int64, tokens, ends, out, last, width, BLOCK: tl.constexpr):
    row = (tl.program_id(0) // tl.cdiv(width, BLOCK)).to(tl.int64)
    columns, inside = tile_range(tl.program_id(0) % tl.cdiv(width, BLOCK), width, BLOCK)
    if row < tl.load(ends + last):
        values = tl.load(source + tl.load(tokens + row) * stride + columns, inside)
        tl.store(out + row * width + columns, values, inside)


def in_order(source: Tensor, routes: Routes, out: Tensor) -> tuple[Tensor, Routes]:
    """Copies each pair's token to its row of `out`. Returns that, and routes that name no tokens."""
    (count, width), (ends, pairs, tokens) = out.shape, routes
    arguments = (source, source.stride(0), tokens, ends, out, len(ends) - 1, width)
    run_triton(_copy_in_order, count * cdiv(width, 2048), *arguments, BLOCK=2048)
    return out, Routes(ends, pairs, None)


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


@triton.jit(do_not_specialize=["count", "experts"])
def _clear_foreign(index, projected, count, experts, width, PAIRS: tl.constexpr, BLOCK: tl.constexpr):
    pairs = tl.minimum(tl.program_id(0) * PAIRS + tl.arange(0, PAIRS), count - 1).to(tl.int64)
    foreign = ~local_expert(index, pairs, experts)[1]
    if tl.max(foreign.to(tl.int32)) > 0:
        for first in range(0, width, BLOCK):
            columns = first + tl.arange(0, BLOCK)[None, :]
            tl.store(projected + pairs[:, None] * width + columns, 0.0, foreign[:, None] & (columns < width))


def clear_foreign(index: Tensor, projected: Tensor, experts: int) -> None:
    """Zeros in the rows of the pairs that name no expert."""
    count, width = projected.shape
    run_triton(_clear_foreign, cdiv(count, 64), index, projected, count, experts, width, PAIRS=64, BLOCK=128)


@triton.jit(do_not_specialize=["count", "experts", "top", "parts"])
def _routing_gradients(
    shares,
    index,
    grad_output,
    bias,
    grad_weights,
    count,
    experts,
    top,
    parts,
    width,
    stride: tl.int64,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    places, has_pair = tile_range(tl.program_id(0), count, PAIRS)
    pairs = tl.minimum(places, count - 1).to(tl.int64)
    expert, local = local_expert(index, pairs, experts)
    total = tl.zeros((PAIRS,), tl.float32)
    for part in range(parts):
        total += tl.load(shares + tl.cast(part, tl.int64) * count + pairs, local, 0.0)
    if bias is not None:
        for first in range(0, width, BLOCK):
            columns = first + tl.arange(0, BLOCK)[None, :]
            inside = local[:, None] & (columns < width)
            grad = tl.load(grad_output + (pairs // top)[:, None] * stride + columns, inside, 0.0).to(tl.float32)
            total += tl.sum(grad * tl.load(bias + expert.to(tl.int64)[:, None] * width + columns, inside, 0.0), 1)
    tl.store(grad_weights + places, total, has_pair)


def routing_gradients(
    shares: Tensor, index: Tensor, grad_output: Tensor, bias: Tensor | None, out: Tensor, experts: int
) -> None:
    """Adds up each pair's `shares` [parts, pairs], and the term of its expert's last bias."""
    parts, count = shares.shape
    sizes = (count, experts, index.shape[1], parts, grad_output.shape[1], grad_output.stride(0))
    run_triton(_routing_gradients, cdiv(count, 32), shares, index, grad_output, bias, out, *sizes, PAIRS=32, BLOCK=256)


def pair_buffers(
    count: int, down: Tensor, grad_input: Tensor | None, grad_gate_up: Tensor | None, grad_down: Tensor | None
) -> list[Tensor | None]:
    """A backward's weighted hidden values [count, I], and then its results [count, H], each if it is needed.

    They share memory, if they fit that of `grad_gate_up`, which must be written last.
    """
    widths = down.shape[2] * (grad_down is not None), down.shape[1] * (grad_input is not None)
    size = count * max(*widths, 1)
    spare = (
        grad_gate_up if grad_gate_up is not None and grad_gate_up.numel() >= size else scratch(size, dtype=down.dtype)
    )
    return [spare.as_strided((count, width), (width, 1)) if width else None for width in widths]
