"""The softmax is recomputed from the forward's statistics, several whole rows per program. Ignored tokens get zeros."""

import triton
import triton.language as tl

from generated._shared.common.arithmetic import exp, tanh
from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.common.scaling import token_gradient
from generated._shared.losses.cross_entropy import load_statistics, softcap_backward
from justgoal_kernels.launch import cdiv, next_power_of_2, run_triton

TILE = 2048  # elements
WARPS = 4
EVICT = ""
SKIP = False  # wait for the labels, so as not to read the rows of ignored tokens


@triton.jit(do_not_specialize=["tokens", "ignore_index"])
def _backward(
    grad_loss,
    logits,
    target,
    class_weight,
    statistics,
    total,
    grad_input,
    tokens,
    stride,
    ignore_index,
    smoothing,
    softcap,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    EVICT: tl.constexpr,
    SKIP: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL)
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    source = tl.minimum(token, tokens - 1)  # past the end the last row repeats, which spares the loads a mask
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = columns < WIDTH
    label = tl.load(target + source)
    counts = label != ignore_index
    peak, log_sum, gain = load_statistics(statistics, source)
    wanted = inside & counts if SKIP else inside
    z = tl.load(logits + source * stride + columns, wanted, 0.0, eviction_policy=EVICT).to(tl.float32)
    grad = token_gradient(grad_loss, total, source, PER_TOKEN)
    if softcap is not None:
        z = softcap * tanh(z * (1.0 / softcap))
    result = exp((z - peak) - log_sum) * gain
    pull = 1.0
    if class_weight is not None:
        pull = tl.load(class_weight + label, counts & (label >= 0) & (label < WIDTH), 0.0).to(tl.float32)
    if smoothing is not None:
        pull *= 1.0 - smoothing
        if class_weight is None:
            result -= smoothing / WIDTH
        else:
            result -= smoothing / WIDTH * tl.load(class_weight + columns, inside, 0.0).to(tl.float32)
    result = softcap_backward(tl.where(columns == label.to(tl.int32), result - pull, result), z, softcap) * grad
    tl.store(grad_input + token * WIDTH + columns, tl.where(counts, result, 0.0), inside & (token < tokens))


def supports(input) -> str | None:
    return None if input.shape[1] < 512 else "takes fewer than 512 classes"


def launch(
    grad_loss, input, target, weight, statistics, total, ignore_index, reduction, label_smoothing, softcap, grad_input
):
    tokens, classes = input.shape
    tile, warps = TILE, WARPS
    if classes % 8 or input.stride(0) % 8:
        tile = 256 * warps
    columns = next_power_of_2(classes)
    rows = min(tile // columns, 32 * warps)
    run_triton(
        _backward,
        cdiv(tokens, rows),
        grad_loss,
        input,
        target,
        weight,
        statistics,
        total,
        grad_input,
        tokens,
        input.stride(0),
        ignore_index,
        label_smoothing or None,
        softcap or None,
        WIDTH=classes,
        ROWS=rows,
        COLUMNS=columns,
        PER_TOKEN=reduction == 0,
        EVICT=EVICT,
        SKIP=SKIP,
        num_warps=warps,
        **pdl_options(),
    )
