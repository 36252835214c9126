"""Log-probabilities, entropy and argmax, from the logits that cuBLAS makes for a block of tokens at a time.

Each thread keeps a running peak, the sum of the exponentials below it, and that sum weighted by the distance to the
peak, from which the entropy follows.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import FAR, LOWEST, exp
from generated._shared.losses.cross_entropy import (
    class_edges,
    class_tile,
    class_tiling,
    load_label,
    load_logits,
    load_statistics,
    softcap_backward,
    store_statistics,
)
from generated._shared.losses.lm_head import head_blocks, head_gradients
from justgoal_kernels.launch import cdiv, run_triton

TOKENS = 4096  # per block
GROUPS = 512  # of 8 logits, per step
PER_THREAD = 2
BLOCK = 4096  # logits per program of the backward


@triton.jit
def moved(sums, moments, shift):
    """The two sums of terms that lie `shift` further below the peak. Any beyond -200 have vanished."""
    factor = exp(shift)
    return sums * factor, (moments + tl.maximum(shift, -200.0) * sums) * factor


@triton.jit
def store_logprobs(results, token, peak, total, moment, place, picked, counts, valid, sharpness):
    """`results` are the log-probabilities, the entropy, the argmax and the statistics."""
    log_sum = tl.log(total)
    spread = log_sum - moment / total
    log_p = tl.where(valid, (picked - peak) * sharpness - log_sum, float("nan"))
    tl.store(results[0] + token, tl.where(counts, log_p, 0.0))
    tl.store(results[1] + token, spread)
    tl.store(results[2] + token, place)
    store_statistics(results[3], token, peak * sharpness, log_sum, spread)


@triton.jit(do_not_specialize=["first", "ignore_index"])
def _logprobs_rows(
    logits,
    bias,
    target,
    results,
    first,
    stride: tl.int64,
    sharpness,
    softcap,
    ignore_index,
    classes,
    GROUPS: tl.constexpr,
):
    origin, token = tl.program_id(0) * stride, tl.program_id(0).to(tl.int64) + first
    peaks, places = tl.full((GROUPS,), LOWEST, tl.float32), tl.zeros((GROUPS,), tl.int32)
    sums, moments = tl.zeros((GROUPS,), tl.float32), tl.zeros((GROUPS,), tl.float32)
    for part in range(tl.cdiv(classes // 8, GROUPS)):
        offsets, columns, inside = class_tile(origin, classes, part, GROUPS)
        z = load_logits(logits + offsets, bias, columns, inside, softcap)
        best = tl.max(z, 1)
        places = tl.where(best > peaks, tl.min(tl.where(z == best[:, None], columns, FAR), 1), places)
        higher = tl.maximum(peaks, best)
        sums, moments = moved(sums, moments, (peaks - higher) * sharpness)
        terms, weighted = moved(1.0, 0.0, (z - higher[:, None]) * sharpness)
        peaks, sums, moments = higher, sums + tl.sum(terms, 1), moments + tl.sum(weighted, 1)

    edge_offsets, edge_columns, on_edge = class_edges(origin, classes)
    edges = load_logits(logits + edge_offsets, bias, edge_columns, on_edge, softcap)
    peak = tl.maximum(tl.max(peaks), tl.max(edges))
    sums, moments = moved(sums, moments, (peaks - peak) * sharpness)
    edge_sums, edge_moments = moved(1.0, 0.0, (edges - peak) * sharpness)
    total = tl.sum(sums) + tl.sum(edge_sums)
    place = tl.minimum(tl.min(tl.where(peaks == peak, places, FAR)), tl.min(tl.where(edges == peak, edge_columns, FAR)))
    label, counts, valid = load_label(target, token, classes, ignore_index)
    picked = load_logits(logits + origin + label, bias, label, label >= 0, softcap)
    moment = tl.sum(moments) + tl.sum(edge_moments)
    store_logprobs(results, token, peak, total, moment, place, picked, counts, valid, sharpness)


@triton.jit(do_not_specialize=["first", "ignore_index"])
def _logprobs_gradient_rows(
    logits,
    bias,
    target,
    statistics,
    grad_logprobs,
    grad_entropy,
    first,
    stride: tl.int64,
    sharpness,
    softcap,
    ignore_index,
    classes,
    BLOCK: tl.constexpr,
):
    row, part = tl.program_id(0) // tl.cdiv(classes, BLOCK), tl.program_id(0) % tl.cdiv(classes, BLOCK)
    token, columns = row.to(tl.int64) + first, part * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + row * stride + columns
    # Rows are padded, and whole groups of 8 load faster. The bias has no padding.
    inside = columns < (stride if bias is None else classes)
    z = load_logits(pointers, bias, columns, inside, softcap)
    peak, log_sum, entropy = load_statistics(statistics, token)
    log_p = (z * sharpness - peak) - log_sum
    p, result = exp(log_p), tl.zeros((BLOCK,), tl.float32)
    if grad_logprobs is not None:
        label, counts, _ = load_label(target, token, classes, ignore_index)
        result = tl.load(grad_logprobs + token, counts, 0.0) * tl.where(columns == label, 1.0 - p, -p)
    if grad_entropy is not None:
        result -= tl.load(grad_entropy + token) * p * (tl.maximum(log_p, -200.0) + entropy)
    tl.store(pointers, softcap_backward(result, z, softcap) * sharpness, inside)


def logprobs_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    temperature: float,
    softcap: float,
    ignore_index: int,
    results: list[Tensor],
) -> None:
    for first, logits in head_blocks(input, weight, TOKENS):
        run_triton(
            _logprobs_rows,
            len(logits),
            logits,
            bias,
            target,
            results,
            first,
            logits.stride(0),
            1 / temperature,
            softcap or None,
            ignore_index,
            debug=True,
            **class_tiling(len(weight), GROUPS, PER_THREAD),
        )


def logprobs_backward(
    grad_logprobs: Tensor | None,
    grad_entropy: Tensor | None,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    statistics: Tensor,
    temperature: float,
    softcap: float,
    ignore_index: int,
    gradients: list[Tensor | None],
) -> None:
    for first, logits in head_gradients(input, weight, TOKENS, gradients):
        run_triton(
            _logprobs_gradient_rows,
            len(logits) * cdiv(len(weight), BLOCK),
            logits,
            bias,
            target,
            statistics,
            grad_logprobs,
            grad_entropy,
            first,
            logits.stride(0),
            1 / temperature,
            softcap or None,
            ignore_index,
            len(weight),
            BLOCK=BLOCK,
        )
