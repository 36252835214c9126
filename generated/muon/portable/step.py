"""A Muon step, on stacks of matrices of one shape.

One pass updates the momentum and leaves the update with its norm, and one applies the result. In between, an iteration
is A = X X^T, B = a I + b A + c A A, X = B X. A and B are symmetric, so only the tiles on and below the diagonal are
made, and stored twice. The last GEMM is plain, and goes to cuBLAS if one matrix fills the GPU.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.gemm.portable import elements, gemm_tile, operand, swizzle_tile, tile_range
from justgoal_kernels.launch import cdiv, matmul, run_triton, scratch, target

STACK_ELEMENTS = 2**28
BLOCK = 4096
SHARES = 1024  # of a matrix's squared norm

Polynomial = tuple[float, float, float] | None
# (a, b, out, whether that is symmetric, polynomial) on stacks: a @ b, or the polynomial in a, which is then b too.
Gemm = Callable[[Tensor, Tensor, Tensor, bool, Polynomial], None]


@triton.jit
def _muon_momentum(grad, mean, update, shares, count: tl.int64, momentum, NESTEROV: tl.constexpr, BLOCK: tl.constexpr):
    squares = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK).to(tl.int32), tl.num_programs(0)):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = index < count
        g = tl.load(grad + index, inside, 0.0).to(tl.float32)
        value = momentum * tl.load(mean + index, inside, 0.0).to(tl.float32) + (1.0 - momentum) * g
        tl.store(mean + index, value, inside)
        if NESTEROV:
            value = g + momentum * (value - g)
        tl.store(update + index, value, inside)
        squares += value * value
    tl.store(shares + tl.program_id(0), tl.sum(squares))


@triton.jit(do_not_specialize=["parts"])
def _muon_normalize(updates, shares, eps, count: tl.int64, parts, SHARES: tl.constexpr, BLOCK: tl.constexpr):
    matrix, places = tl.program_id(1), tl.arange(0, SHARES)
    norm = tl.sqrt(tl.sum(tl.load(shares + matrix * SHARES + places, places < parts, 0.0)))
    least = tl.load(eps).to(tl.float32)
    scale = 1.0 / tl.where(norm < least, least, norm)
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK).to(tl.int32), tl.num_programs(0)):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        values = updates + matrix * count + index
        tl.store(values, tl.load(values, index < count).to(tl.float32) * scale, index < count)


@triton.jit
def _muon_gemm(
    a,
    b,
    out,
    height,
    size_k,
    width,
    linear,
    cubic,
    quintic,
    SYMMETRIC: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """a b; or given the coefficients, that polynomial in a, which is then b too."""
    matrix = tl.program_id(1)
    down, across = swizzle_tile(tl.program_id(0), tl.cdiv(height, BLOCK_M), tl.cdiv(width, BLOCK_N))
    if across * BLOCK_N * SYMMETRIC <= down * BLOCK_M:
        rows, has_row = tile_range(down, height, BLOCK_M)
        columns, has_column = tile_range(across, width, BLOCK_N)
        inside = has_row[:, None] & has_column[None, :]
        acc = gemm_tile(a, matrix, rows, has_row, b, matrix, columns, has_column, 0, size_k, BLOCK_K)
        if linear is not None:
            acc = quintic * acc + cubic * tl.load(elements(a, matrix, rows, columns), inside, 0.0).to(tl.float32)
            acc += tl.where(rows[:, None] == columns[None, :], linear, 0.0)
        values = acc.to(out[0].dtype.element_ty)
        if SYMMETRIC:  # by whole squares, so that stores stay wide and no element has two writers
            square = columns // BLOCK_M
            tl.store(elements(out, matrix, rows, columns), values, inside & (square <= down)[None, :])
            mirrored = (has_column & (square < down))[:, None] & has_row[None, :]
            tl.store(elements(out, matrix, columns, rows), tl.trans(values), mirrored)
        else:
            tl.store(elements(out, matrix, rows, columns), values, inside)


@triton.jit
def _muon_apply(param, update, lr_tensor, count: tl.int64, lr, weight_decay, factor, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if lr_tensor is not None:
        lr = tl.load(lr_tensor).to(tl.float32)
    value = tl.load(param + index, index < count).to(tl.float32) * (1.0 - lr * weight_decay)
    tl.store(param + index, value - lr * factor * tl.load(update + index, index < count).to(tl.float32), index < count)


def batched_gemm(
    a: Tensor, b: Tensor, out: Tensor, symmetric: bool, polynomial: Polynomial, options: dict[str, Any]
) -> None:
    """A `Gemm` in Triton. A tile's columns are a multiple of its rows."""
    stack, height, width = out.shape
    grid = cdiv(height, options["BLOCK_M"]) * cdiv(width, options["BLOCK_N"]), stack
    arguments = (*map(operand, (a, b, out)), height, a.shape[2], width, *(polynomial or (None, None, None)))
    run_triton(_muon_gemm, grid, *arguments, SYMMETRIC=int(symmetric), **options)


def _iterate(gemm: Gemm, x: Tensor, result: Tensor, gram: Tensor, factor: Tensor, polynomial: Polynomial) -> None:
    tall = x.shape[1] > x.shape[2]
    gemm(x.mT if tall else x, x if tall else x.mT, gram, True, None)
    gemm(gram, gram.mT, factor, True, polynomial)
    a, b = (x, factor.mT) if tall else (factor, x)
    if x[0].numel() >= 2**16 * target().sm_count:  # two waves of tiles
        for index in range(len(x)):
            matmul(a[index], b[index], result[index])
    else:
        gemm(a, b, result, False, None)


def _stacks(params: list[Tensor]) -> list[tuple[list[int], int, int]]:
    """The places of each stack's matrices, and their rows and columns."""
    found = []
    for shape in dict.fromkeys(param.shape for param in params):
        indices = [index for index, param in enumerate(params) if param.shape == shape]
        size = min(max(STACK_ELEMENTS // shape.numel(), 1), 4096)
        found += [(indices[start : start + size], shape[0], shape[1]) for start in range(0, len(indices), size)]
    return found


def muon_step(
    gemm: Gemm,
    lists: list[list[Tensor]],
    eps: Tensor,
    lr_tensor: Tensor | None,
    nesterov: bool,
    iterations: int,
    adjustment: int,
    coefficients: list[float],
    rates: list[float],
) -> None:
    """`lists` are the parameters, gradients and momenta, and `rates` the learning rate, momentum and weight decay."""
    (params, grads, momenta), (linear, cubic, quintic), (lr, momentum, weight_decay) = lists, coefficients, rates
    # Rounding `linear` on B's diagonal would bias every step. So X is kept divided by a scale, which takes the excess.
    mantissa, exponent = math.frexp(linear)
    diagonal = math.ldexp(round(256 * mantissa), exponent - 8)
    excess, work = linear / diagonal if linear else 1.0, _stacks(params)
    updates = [scratch(max(len(each) * m * n for each, m, n in work), dtype=eps.dtype) for _ in range(2)]
    squares = [scratch(max(len(each) * min(m, n) ** 2 for each, m, n in work), dtype=eps.dtype) for _ in range(2)]
    shares = scratch(max(len(each) for each, _, _ in work), SHARES, dtype=torch.float32)
    for indices, rows, columns in work:
        stack, count, side = len(indices), rows * columns, min(rows, columns)
        x, other = (each[: stack * count].view(stack, rows, columns) for each in updates)
        gram, factor = (each[: stack * side**2].view(stack, side, side) for each in squares)
        parts = min(cdiv(count, BLOCK), SHARES)
        for place, index in enumerate(indices):
            arguments = (grads[index], momenta[index], x[place], shares[place], count, momentum)
            run_triton(_muon_momentum, parts, *arguments, NESTEROV=nesterov, BLOCK=BLOCK, num_warps=8)
        run_triton(
            _muon_normalize, (parts, stack), x, shares, eps, count, parts, SHARES=SHARES, BLOCK=BLOCK, num_warps=8
        )
        scale = 1.0
        for _ in range(iterations):
            polynomial = diagonal, cubic * scale**2 / excess, quintic * scale**4 / excess
            _iterate(gemm, x, other, gram, factor, polynomial)
            x, other, scale = other, x, scale * excess
        rate = (max(rows / columns, 1) ** 0.5, 0.2 * max(rows, columns) ** 0.5, (rows / columns) ** 0.5)[adjustment]
        for place, index in enumerate(indices):
            numbers = (count, lr, weight_decay, rate * scale)
            run_triton(_muon_apply, cdiv(count, 1024), params[index], x[place], lr_tensor, *numbers, BLOCK=1024)
