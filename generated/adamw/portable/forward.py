"""An AdamW step on many tensors.

Addresses and sizes travel as kernel arguments into a table on the device, so nothing is copied from the host and a
CUDA graph can hold them. A small kernel then advances the step counts and works out each tensor's factors in float64.
The main kernel has one program per tile of any tensor, which finds its tensor by a binary search of the table.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import cdiv, run_triton, scratch

TILE = 8192
WARPS = 8
PER_LAUNCH = 48  # tensors whose rows fit in the 4 KiB of a launch's arguments
# A tensor's row in the table: the addresses of param, grad, exp_avg, exp_avg_sq and step; its size; its first tile.
FIELDS = tl.constexpr(7)


@triton.jit(do_not_specialize=["values"])
def adamw_fill_table(table, values):
    for index in tl.static_range(len(values)):
        tl.store(table + index, values[index].to(tl.int64))


@triton.jit
def mix(bits):
    """A hash of 32 bits."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x446CA68B
    return bits ^ (bits >> 16)


@triton.jit
def correction(rate, step):
    return (1.0 - tl.exp(tl.log(1.0 - tl.cast(rate, tl.float64)) * step.to(tl.float64))).to(tl.float32)


@triton.jit(do_not_specialize=["count", "salt"])
def adamw_prepare(table, factors, lr_tensor, found_inf, count, salt, lr, rate1, rate2, decay, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    if lr_tensor is not None:
        lr = tl.load(lr_tensor)
    counter = tl.load(table + index * FIELDS + 4, inside, 0).to(tl.pointer_type(tl.float32))
    step = tl.load(counter, inside, 0.0) + 1.0
    tl.store(counter, step if found_inf is None else step - tl.where(tl.load(found_inf) == 0.0, 0.0, 1.0), inside)
    key = mix(mix(step.to(tl.uint32)) + (index + salt).to(tl.uint32))
    tl.store(factors + index * 4, tl.zeros((BLOCK,), tl.float32) + lr * decay, inside)
    tl.store(factors + index * 4 + 1, lr / correction(rate1, step), inside)
    tl.store(factors + index * 4 + 2, tl.rsqrt(correction(rate2, step)), inside)
    tl.store(factors + index * 4 + 3, (key >> 8).to(tl.float32), inside)


@triton.jit
def round_at_random(x, noise):
    """To one of x's bfloat16 neighbours, given 16 random bits."""
    bits = (x.to(tl.uint32, bitcast=True) + noise) >> 16 << 16
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def update(pointers, index, inside, factors, first, grad_factor, rate1, rate2, eps, STOCHASTIC: tl.constexpr):
    p = tl.load(pointers[0] + index, inside).to(tl.float32)
    g = tl.load(pointers[1] + index, inside).to(tl.float32) * grad_factor
    mean = tl.load(pointers[2] + index, inside).to(tl.float32)
    square = tl.load(pointers[3] + index, inside).to(tl.float32)
    mean = (mean - rate1 * mean) + rate1 * g
    square = (square - rate2 * square) + rate2 * g * g
    p -= tl.load(factors) * p + tl.load(factors + 1) * mean / (tl.sqrt(square) * tl.load(factors + 2) + eps)
    if STOCHASTIC:
        noise = mix(mix(tl.load(factors + 3).to(tl.uint32)) + first.to(tl.uint32) + index.to(tl.uint32))
        if pointers[0].dtype.element_ty == tl.bfloat16:
            p = round_at_random(p, noise >> 16)
        if pointers[3].dtype.element_ty == tl.bfloat16:
            square = round_at_random(square, noise & 0xFFFF)
    tl.store(pointers[0] + index, p, inside)
    tl.store(pointers[2] + index, mean, inside)
    tl.store(pointers[3] + index, square, inside)


@triton.jit
def address(entry, like, first):
    return tl.multiple_of(tl.load(entry).to(like.dtype), 16) + first


@triton.jit(do_not_specialize=["count"])
def adamw_update(
    table,
    factors,
    like,
    grad_scale,
    found_inf,
    count,
    sign,
    rate1,
    rate2,
    eps,
    TILE: tl.constexpr,
    STOCHASTIC: tl.constexpr,
):
    """`like` holds a pointer of each list's type."""
    if found_inf is not None:
        if tl.load(found_inf) != 0.0:
            return
    grad_factor = sign if grad_scale is None else tl.div_rn(tl.cast(sign, tl.float32), tl.load(grad_scale))
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * FIELDS + 6) <= tl.program_id(0)
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    row, factors = table + low * FIELDS, factors + low * 4
    first = (tl.program_id(0) - tl.load(row + 6)) * TILE
    left, index = tl.load(row + 5) - first, tl.arange(0, TILE)
    pointers = (
        address(row, like[0], first),
        address(row + 1, like[1], first),
        address(row + 2, like[2], first),
        address(row + 3, like[3], first),
    )
    if left >= TILE:
        update(pointers, index, None, factors, first, grad_factor, rate1, rate2, eps, STOCHASTIC)
    else:
        for start in range(0, left.to(tl.int32), 512):
            tail = start + tl.arange(0, 512)
            update(pointers, tail, tail < left, factors, first, grad_factor, rate1, rate2, eps, STOCHASTIC)


def supports() -> str | None:
    return None


def launch(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    lr_tensor: Tensor | None,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    maximize: bool,
    stochastic: bool,
    salt: int,
    lr: float,
    rate1: float,
    rate2: float,
    eps: float,
    weight_decay: float,
) -> None:
    rows, tiles = [], 0
    for tensors in zip(params, grads, exp_avgs, exp_avg_sqs, steps, strict=True):
        rows.append((*tensors, len(tensors[0]), tiles))
        tiles += cdiv(len(tensors[0]), TILE)
    count, launches = len(rows), cdiv(len(rows), PER_LAUNCH)
    table, factors = scratch(launches * PER_LAUNCH, len(rows[0]), dtype=torch.int64), scratch(count, 4)
    rows += rows[-1:] * PER_LAUNCH  # so that one compiled variant serves any number of tensors
    for first in range(0, count, PER_LAUNCH):
        values = [value for row in rows[first : first + PER_LAUNCH] for value in row]
        run_triton(adamw_fill_table, 1, table[first:], values, num_warps=1)
    numbers = (count, salt, lr, rate1, rate2, weight_decay)
    run_triton(adamw_prepare, cdiv(count, 32), table, factors, lr_tensor, found_inf, *numbers, BLOCK=32, num_warps=1)
    run_triton(
        adamw_update,
        tiles,
        table,
        factors,
        rows[0][:4],
        grad_scale,
        found_inf,
        count,
        -1.0 if maximize else 1.0,
        rate1,
        rate2,
        eps,
        TILE=TILE,
        STOCHASTIC=stochastic,
        num_warps=WARPS,
    )
