"""Cross-entropy of one row of logits.

A row may start at any address. Its body is read in groups of 8 elements on 16-byte boundaries, and the few elements
before and after those are its edges. `origin` is the row's offset in elements.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import LOWEST, exp, log1p, tanh
from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from justgoal_kernels.launch import next_power_of_2, run_triton


def class_tiling(classes: int, groups: int, groups_per_thread: int) -> dict[str, Any]:
    """`classes`, GROUPS per tile, and `num_warps`."""
    groups = min(groups, next_power_of_2(max(classes // 8, 32)))
    return {"classes": classes, "GROUPS": groups, "num_warps": max(groups // (32 * groups_per_thread), 1)}


def loss_options(
    weight: Tensor | None, ignore_index: int, label_smoothing: float, softcap: float, z_loss: float
) -> dict[str, Any]:
    """The arguments of these names. None leaves a feature out of the compiled code."""
    features = {"smoothing": label_smoothing or None, "softcap": softcap or None}
    return {"class_weight": weight, "ignore_index": ignore_index, "z_loss": z_loss, **features}


@triton.jit
def load_label(target, token, classes, ignore_index):
    """The label, whether it counts, and whether it is a class. A kernel needs `debug=True` for the assertion."""
    label = tl.load(target + token)
    counts, valid = label != ignore_index, (label >= 0) & (label < classes)
    tl.device_assert(valid | ~counts, "a target is neither a class nor ignore_index")
    return tl.where(valid, label, 0).to(tl.int32), counts, valid


@triton.jit
def class_tile(origin, classes, part, GROUPS: tl.constexpr):
    """One [GROUPS, 8] tile of the body: its offsets, its classes, and which groups exist."""
    first = (origin + 7) // 8 * 8
    group = part * GROUPS + tl.arange(0, GROUPS)[:, None]
    within = group * 8 + tl.arange(0, 8)[None, :]
    head = (first - origin).to(tl.int32)
    return first + within, head + within, head + group * 8 + 8 <= classes


@triton.jit
def class_edges(origin, classes):
    """As `class_tile`, for the edges."""
    head = tl.minimum(((origin + 7) // 8 * 8 - origin).to(tl.int32), classes)
    index = tl.arange(0, 16)
    columns = tl.where(index < 8, index, head + (classes - head) // 8 * 8 + index - 8)
    return origin + columns, columns, tl.where(index < 8, index < head, columns < classes)


@triton.jit
def load_logits(pointers, bias, columns, inside, softcap, LAST_USE: tl.constexpr = False):
    """In float32, after the bias and the cap; -inf outside."""
    z = tl.load(pointers, inside, float("-inf"), eviction_policy="evict_first" if LAST_USE else "").to(tl.float32)
    if bias is not None:
        z += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    if softcap is not None:
        z = tl.where(inside, softcap * tanh(z * (1.0 / softcap)), float("-inf"))
    return z


@triton.jit
def softcap_backward(grad, z, softcap):
    if softcap is not None:
        ratio = z * (1.0 / softcap)
        grad *= 1.0 - ratio * ratio
    return grad


@triton.jit
def _weights(class_weight, columns, inside):
    return (
        tl.where(inside, 1.0, 0.0)
        if class_weight is None
        else tl.load(class_weight + columns, inside, 0.0).to(tl.float32)
    )


@triton.jit
def token_loss(
    logits,
    origin,
    bias,
    label,
    classes,
    class_weight,
    smoothing,
    softcap,
    z_loss,
    GROUPS: tl.constexpr,
    LAST_USE: tl.constexpr = False,
):
    """The loss, the peak, the log-sum and the gain of a token that counts.

    Each thread keeps a running peak and sum of its own, so the loop has no barrier. The label's term stays out of the
    sum until the end, which keeps the digits of a confident token's loss.
    """
    picked = load_logits(logits + origin + label, bias, label, label >= 0, softcap)
    peaks, sums = tl.full((GROUPS,), LOWEST, tl.float32), tl.zeros((GROUPS,), tl.float32)
    leads, weights = tl.zeros((GROUPS,), tl.float32), tl.zeros((GROUPS,), tl.float32)
    for part in range(tl.cdiv(classes // 8, GROUPS)):
        offsets, columns, inside = class_tile(origin, classes, part, GROUPS)
        z = load_logits(logits + offsets, bias, columns, inside, softcap, LAST_USE)
        if smoothing is not None:
            w = tl.broadcast_to(_weights(class_weight, columns, inside), z.shape)
            leads += tl.sum(tl.where(inside, w * (picked - z), 0.0), 1)
            weights += tl.sum(w, 1)
        z = tl.where(columns == label, float("-inf"), z)
        higher = tl.maximum(peaks, tl.max(z, 1))
        sums = sums * exp(peaks - higher) + tl.sum(exp(z - higher[:, None]), 1)
        peaks = higher
    edge_offsets, edge_columns, on_edge = class_edges(origin, classes)
    edges = load_logits(logits + edge_offsets, bias, edge_columns, on_edge, softcap)
    peak = tl.maximum(tl.maximum(tl.max(peaks), tl.max(edges)), picked)
    others = tl.sum(sums * exp(peaks - peak)) + tl.sum(tl.where(edge_columns == label, 0.0, exp(edges - peak)))
    log_sum = tl.where(picked == peak, log1p(others), tl.log(others + exp(picked - peak)))
    surprise = log_sum + (peak - picked)
    gain = _weights(class_weight, label, label >= 0)
    loss = gain * surprise
    if smoothing is not None:
        edge_weights = _weights(class_weight, edge_columns, on_edge)
        mean_weight = (tl.sum(weights) + tl.sum(edge_weights)) / classes
        lead = (tl.sum(leads) + tl.sum(tl.where(on_edge, edge_weights * (picked - edges), 0.0))) / classes
        loss += smoothing * (mean_weight * surprise + lead - loss)
        gain += smoothing * (mean_weight - gain)
    penalty = z_loss * (peak + log_sum)
    return loss + penalty * (peak + log_sum), peak, log_sum, gain + 2.0 * penalty


@triton.jit
def store_statistics(statistics, token, first, second, third):
    tl.store(statistics + 3 * token, first)
    tl.store(statistics + 3 * token + 1, second)
    tl.store(statistics + 3 * token + 2, third)


@triton.jit
def load_statistics(statistics, token):
    return tl.load(statistics + 3 * token), tl.load(statistics + 3 * token + 1), tl.load(statistics + 3 * token + 2)


@triton.jit
def record_loss(
    logits,
    origin,
    bias,
    target,
    losses,
    statistics,
    token,
    classes,
    class_weight,
    ignore_index,
    smoothing,
    softcap,
    z_loss,
    GROUPS: tl.constexpr,
    LAST_USE: tl.constexpr = False,
):
    """Stores a token's loss and statistics. Returns its label, whether it counts, and the statistics."""
    label, counts, valid = load_label(target, token, classes, ignore_index)
    loss, peak, log_sum, gain = (
        tl.zeros((), tl.float32),
        tl.zeros((), tl.float32),
        tl.zeros((), tl.float32),
        tl.zeros((), tl.float32),
    )
    if counts:
        loss, peak, log_sum, gain = token_loss(
            logits, origin, bias, label, classes, class_weight, smoothing, softcap, z_loss, GROUPS, LAST_USE
        )
    tl.store(losses + token, tl.where(valid | ~counts, loss, float("nan")))
    store_statistics(statistics, token, peak, log_sum, gain)
    return label, counts, (peak, log_sum, gain)


@triton.jit
def store_loss_gradient(
    source,
    destination,
    tile,
    bias,
    label,
    counts,
    statistics,
    grad,
    classes,
    class_weight,
    smoothing,
    softcap,
    LAST_USE: tl.constexpr = False,
):
    """For a tile from `class_tile` or `class_edges`. A token that does not count gets zeros, and is not read."""
    offsets, columns, inside = tile
    z = load_logits(source + offsets, bias, columns, inside & counts, softcap, LAST_USE)
    pull = _weights(class_weight, label, counts)
    result = exp((z - statistics[0]) - statistics[1]) * statistics[2]
    if smoothing is not None:
        pull *= 1.0 - smoothing
        result -= smoothing / classes * _weights(class_weight, columns, inside)
    result = softcap_backward(tl.where(columns == label, result - pull, result), z, softcap) * grad
    tl.store(destination + offsets, tl.where(counts, result, 0.0), inside)


@triton.jit
def overwrite_with_gradient(
    logits,
    origin,
    bias,
    label,
    counts,
    statistics,
    grad,
    classes,
    class_weight,
    smoothing,
    softcap,
    GROUPS: tl.constexpr,
    LAST_USE: tl.constexpr = False,
):
    """A whole row, from its end, which is the likeliest to be still in the cache."""
    parts = tl.cdiv(classes // 8, GROUPS)
    for part in range(parts):
        tile = class_tile(origin, classes, parts - 1 - part, GROUPS)
        store_loss_gradient(
            logits,
            logits,
            tile,
            bias,
            label,
            counts,
            statistics,
            grad,
            classes,
            class_weight,
            smoothing,
            softcap,
            LAST_USE,
        )
    edges = class_edges(origin, classes)
    store_loss_gradient(
        logits, logits, edges, bias, label, counts, statistics, grad, classes, class_weight, smoothing, softcap
    )


@triton.jit(do_not_specialize=["tokens", "ignore_index"])
def _reduce_losses(
    losses, target, class_weight, loss, total, tokens, classes, ignore_index, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    wait_for_previous_kernel(PDL)
    sums, weights = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, tokens, BLOCK):
        index = first + tl.arange(0, BLOCK)
        sums += tl.load(losses + index, index < tokens, 0.0)
        label, counts, valid = load_label(target, tl.minimum(index, tokens - 1), classes, ignore_index)
        weights += _weights(class_weight, label, counts & valid & (index < tokens))
    if total is None:
        tl.store(loss, tl.sum(sums))
    else:
        tl.store(total, tl.sum(weights))
        tl.store(loss, tl.where(tl.sum(weights) == 0.0, float("nan"), tl.div_rn(tl.sum(sums), tl.sum(weights))))


def reduce_losses(
    losses: Tensor,
    target: Tensor,
    weight: Tensor | None,
    classes: int,
    ignore_index: int,
    loss: Tensor,
    total: Tensor | None,
) -> None:
    """The sum of the tokens' losses, or with `total` their mean, in a fixed order. Nothing if `loss` is `losses`."""
    if loss is not losses:
        arguments = (losses, target, weight, loss, total, len(target), classes, ignore_index)
        run_triton(_reduce_losses, 1, *arguments, BLOCK=4096, num_warps=32, debug=True, **pdl_options())
