"""Log-probabilities, entropy and argmax, a block of tokens at a time.

cuBLAS makes the block's logits, and a program per token reads them once. Each thread keeps a running peak, the sum of
the exponentials below it, and that sum weighted by the distance to the peak, from which the entropy follows.
"""

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import run_triton
from justgoal_kernels.triton_lib import (
    FAR,
    LOWEST,
    class_edges,
    class_tile,
    class_tiling,
    exp,
    head_blocks,
    load_label,
    load_logits,
    store_statistics,
)

TOKENS = 4096  # per block
GROUPS = 512  # of 8 logits, per step
PER_THREAD = 2


@triton.jit
def moved(sums, moments, shift):
    """The two sums of terms that lie `shift` further below the peak. Any beyond -200 have vanished."""
    factor = exp(shift)
    return sums * factor, (moments + tl.maximum(shift, -200.0) * sums) * factor


@triton.jit(do_not_specialize=["first", "ignore_index"])
def token_logprobs_rows(
    logits, bias, target, logprobs, entropy, argmax, statistics, first, stride: tl.int64, sharpness, softcap,
    ignore_index, classes, GROUPS: tl.constexpr,
):  # fmt: skip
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
    log_sum = tl.log(total)
    spread = log_sum - (tl.sum(moments) + tl.sum(edge_moments)) / total
    place = tl.minimum(tl.min(tl.where(peaks == peak, places, FAR)), tl.min(tl.where(edges == peak, edge_columns, FAR)))

    label, counts, valid = load_label(target, token, classes, ignore_index)
    picked = load_logits(logits + origin + label, bias, label, label >= 0, softcap)
    log_p = tl.where(valid, (picked - peak) * sharpness - log_sum, float("nan"))
    tl.store(logprobs + token, tl.where(counts, log_p, 0.0))
    tl.store(entropy + token, spread)
    tl.store(argmax + token, place)
    store_statistics(statistics, token, peak * sharpness, log_sum, spread)


def supports() -> str | None:
    return None


def launch(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, target: Tensor,
    temperature: float, softcap: float, ignore_index: int,
    logprobs: Tensor, entropy: Tensor, argmax: Tensor, statistics: Tensor,
) -> None:  # fmt: skip
    for first, logits in head_blocks(input, linear_weight, TOKENS):
        run_triton(
            token_logprobs_rows, len(logits), logits, linear_bias, target, logprobs, entropy, argmax, statistics,
            first, logits.stride(0), 1 / temperature, softcap or None, ignore_index, debug=True,
            **class_tiling(len(linear_weight), GROUPS, PER_THREAD),
        )  # fmt: skip
