"""A program holds several whole rows in registers, and a second kernel adds up the programs' sums in a fixed order.

A row is cut into narrow tiles, so that few threads share it and its reductions take few shuffles. The label's term
stays out of the sum until the end, which keeps the digits of a confident token's loss.
"""

import triton
import triton.language as tl

from generated._shared.common.arithmetic import exp, log1p
from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.losses.cross_entropy import load_logits, loss_options
from justgoal_kernels.launch import cdiv, next_power_of_2, run_triton, scratch

TILE_ROWS = 32
TILE_COLUMNS = 32
WARPS = 4
LAST_USE = True
ROTATE = False


@triton.jit
def _weights(class_weight, columns, inside):
    if class_weight is None:
        weights = tl.where(inside, 1.0, 0.0)
    else:
        weights = tl.load(class_weight + columns, inside, 0.0).to(tl.float32)
    return weights


@triton.jit
def _load_tile(row, tile, softcap, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, LAST_USE: tl.constexpr):
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = tl.full(columns.shape, 1, tl.int1) if WIDTH % COLUMNS == 0 else columns < WIDTH
    return load_logits(row + columns, None, columns, inside, softcap, LAST_USE)


@triton.jit(do_not_specialize=["tokens", "ignore_index"])
def _forward(
    logits,
    target,
    losses,
    shares,
    statistics,
    tokens,
    stride,
    class_weight,
    ignore_index,
    smoothing,
    softcap,
    z_loss,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    LAST_USE: tl.constexpr,
    ROTATE: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL, True)
    TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = token < tokens
    source = tl.minimum(token, tokens - 1)  # past the end the last row repeats, which spares the loads a mask
    row = logits + source * stride
    lane = tl.arange(0, COLUMNS)[None, :]
    label = tl.load(target + source)
    counts, valid = (label != ignore_index) & exists, (label >= 0) & (label < WIDTH)
    column = tl.where(valid, label, 0).to(tl.int32)
    home = column // COLUMNS
    tiles = ()  # type: tuple
    for k in tl.static_range(TILES):
        if ROTATE:
            tiles += (_load_tile(row, (home + k) % TILES, softcap, WIDTH, COLUMNS, LAST_USE),)
        else:
            tiles += (_load_tile(row, k, softcap, WIDTH, COLUMNS, LAST_USE),)
    own = tiles[0] if ROTATE or TILES == 1 else _load_tile(row, home, softcap, WIDTH, COLUMNS, LAST_USE)
    is_label = lane == column % COLUMNS
    picked = tl.sum(tl.where(is_label, own, 0.0), 1, keep_dims=True)
    share = _weights(class_weight, column, counts & valid)

    top = tiles[0]
    for k in tl.static_range(1, TILES):
        top = tl.maximum(top, tiles[k])
    peak = tl.max(top, 1, keep_dims=True)
    terms = tl.where(is_label, 0.0, exp(own - peak))
    for k in tl.static_range(1 if ROTATE or TILES == 1 else 0, TILES):
        terms += exp(tiles[k] - (peak if ROTATE else tl.where(home == k, float("inf"), peak)))
    others = tl.sum(terms, 1, keep_dims=True)
    log_sum = log1p(tl.where(picked == peak, others, (others - 1.0) + exp(picked - peak)))
    gain = share
    loss = share * (log_sum + (peak - picked))
    if smoothing is not None:
        gaps, weights = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((1, COLUMNS), tl.float32)
        for k in tl.static_range(TILES):
            inside = k * COLUMNS + lane < WIDTH
            w = _weights(class_weight, k * COLUMNS + lane, inside)
            gaps += tl.where(inside, w * (peak - tiles[k]), 0.0)
            weights += w
        mean_weight = tl.sum(weights) / WIDTH
        spread = mean_weight * log_sum + tl.sum(gaps, 1, keep_dims=True) / WIDTH
        loss = (1.0 - smoothing) * loss + smoothing * spread
        gain = (1.0 - smoothing) * gain + smoothing * mean_weight
    penalty = z_loss * (peak + log_sum)
    loss = tl.where(counts, tl.where(valid, loss + penalty * (peak + log_sum), float("nan")), 0.0)

    # Joined values cross between threads once, for all of their stores.
    slot = tl.arange(0, 4)[None, :]
    values = tl.join(tl.join(peak, gain + 2.0 * penalty), tl.join(log_sum, log_sum)).reshape(ROWS, 4)
    tl.store(statistics + 3 * token + slot, tl.where(counts, values, 0.0), exists & (slot < 3))
    if PER_TOKEN:
        tl.store(losses + token, loss, exists)
    else:
        loss_sum, share_sum = tl.split(tl.sum(tl.join(loss, share), 0))
        tl.store(losses + tl.program_id(0), tl.sum(loss_sum))
        if shares is not None:
            tl.store(shares + tl.program_id(0), tl.sum(share_sum))
    tl.device_assert(valid | ~counts, "a target is neither a class nor ignore_index")


@triton.jit(do_not_specialize=["count"])
def _reduce(sums, shares, loss, total, count, BLOCK: tl.constexpr, PDL: tl.constexpr):
    wait_for_previous_kernel(PDL)
    top, bottom = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        top += tl.load(sums + index, index < count, 0.0)
        if total is not None:
            bottom += tl.load(shares + index, index < count, 0.0)
    if total is None:
        tl.store(loss, tl.sum(top))
    else:
        numerator, denominator = tl.sum(top), tl.sum(bottom)
        tl.store(total, denominator)
        tl.store(loss, tl.where(denominator == 0.0, float("nan"), tl.div_rn(numerator, denominator)))


def supports(input) -> str | None:
    return None if input.shape[1] < 512 else "takes fewer than 512 classes"


def launch(input, target, weight, ignore_index, reduction, label_smoothing, softcap, z_loss, loss, statistics, total):
    tokens, classes = input.shape
    rows, columns, warps = TILE_ROWS, TILE_COLUMNS, WARPS
    width = next_power_of_2(classes)
    if width > 256:
        rows, columns = rows // 2, columns * 2
    elif width < 128:
        rows, columns = rows * min(128 // width, 4), min(max(columns * width // 128, 8), width)
    if classes % 8 or input.stride(0) % 8:
        rows, columns = max(rows // 2, warps), min(columns, 32)
    programs = cdiv(tokens, rows)
    losses = scratch(programs) if reduction else loss
    shares = None if total is None else scratch(programs)
    run_triton(
        _forward,
        programs,
        input,
        target,
        losses,
        shares,
        statistics,
        tokens,
        input.stride(0),
        **loss_options(weight, ignore_index, label_smoothing, softcap, z_loss),
        WIDTH=classes,
        ROWS=rows,
        COLUMNS=columns,
        PER_TOKEN=reduction == 0,
        LAST_USE=LAST_USE,
        ROTATE=ROTATE and not label_smoothing,
        num_warps=warps,
        debug=True,
        **pdl_options(),
    )
    if reduction:
        block = 2**17 // TILE_ROWS
        run_triton(_reduce, 1, losses, shares, loss, total, programs, BLOCK=block, num_warps=16, **pdl_options())
