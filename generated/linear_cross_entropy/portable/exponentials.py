"""A head's cross-entropy from exp(logit - reference), which is not divided by its sum.

A token's reference is its label's logit, or HEADROOM below its peak if that is higher. The softmax's divisor is then a
factor per token, which can be applied to the small operand or the result of the two GEMMs that make the gradients. The
label's own term stays out of the sum until the end, which keeps the digits of confident tokens.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import exp, log1p
from generated._shared.losses.cross_entropy import class_tiling, load_logits, softcap_backward
from generated._shared.losses.lm_head import class_parts
from justgoal_kernels.launch import cdiv, matmul, run_triton, scratch

HEADROOM = tl.constexpr(40.0)
LEAST_GAIN = tl.constexpr(2.0**-24)  # stands for a gain that z_loss has cancelled


class Sums(NamedTuple):
    """What the exponentials of some tokens leave for their losses."""

    partials: Tensor  # [tiles, tokens, 2]: the peak and the sum of a tile of classes, both without the label
    picked: Tensor  # the labels' logits
    references: Tensor  # infinite for an ignored token, whose exponentials are therefore zero


@triton.jit
def label_index(labels, token, inside, classes):
    """-1 for a label that is no class. The kernel that reduces the losses asserts on those that count."""
    label = tl.load(labels + token, inside, -1)
    return tl.where((label >= 0) & (label < classes), label, -1)


@triton.jit
def merge_tiles(partials, rows, tokens, count):
    """The peak and the sum of these 16 tokens, over all tiles."""
    peaks, sums = tl.full((128, 16), float("-inf"), tl.float32), tl.zeros((128, 16), tl.float32)
    for first in range(0, count, 128):
        tile = first + tl.arange(0, 128)[:, None]
        at, inside = partials + 2 * (tile * tokens + rows[None, :]), (tile < count) & (rows[None, :] < tokens)
        peaks = tl.maximum(peaks, tl.load(at, inside, float("-inf")))
        sums += tl.load(at + 1, inside, 0.0)
    return tl.max(peaks, 0), tl.sum(sums, 0)


@triton.jit(do_not_specialize=["tokens", "count", "ignore_index"])
def _token_losses(
    partials,
    picked,
    references,
    labels,
    losses,
    statistics,
    factors,
    kept,
    width: tl.int64,
    tokens,
    count,
    classes,
    ignore_index,
    softcap,
    z_loss,
    loss_scale,
):
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)
    others_peak, others = merge_tiles(partials, rows, tokens, count)
    inside, rows = rows < tokens, tl.minimum(rows, tokens - 1)
    z, reference, counts = tl.load(picked + rows), tl.load(references + rows), tl.load(labels + rows) != ignore_index
    own, peak = exp(z - reference), tl.maximum(others_peak, z)
    total = own + others
    log_sum = tl.where(z >= others_peak, log1p(others), tl.log(total * exp(reference - peak)))
    penalty = z_loss * (peak + log_sum)
    gain = 1.0 + 2.0 * penalty
    tl.store(losses + rows, tl.where(counts, log_sum + (peak - z) + penalty * (peak + log_sum), 0.0), inside)
    tl.store(statistics + 3 * rows, tl.where(counts, peak, 0.0), inside)
    tl.store(statistics + 3 * rows + 1, tl.where(counts, log_sum, 0.0), inside)
    tl.store(statistics + 3 * rows + 2, tl.where(counts, gain, 0.0), inside)
    factor = tl.where(gain == 0.0, LEAST_GAIN, gain) / total
    pull = softcap_backward((2.0 * penalty * own - others) / total, z, softcap)
    tl.store(factors + 2 * rows, tl.where(counts, loss_scale * factor, 0.0), inside)
    tl.store(factors + 2 * rows + 1, tl.where(counts, loss_scale * pull, 0.0), inside)
    if kept is not None:
        label = label_index(labels, rows, inside & counts, classes)
        tl.store(kept + rows * width + label, pull / factor, label >= 0)


class TokenLosses(NamedTuple):
    """The options of a call, and its results for each token."""

    labels: Tensor
    classes: int
    ignore_index: int
    softcap: float
    z_loss: float
    losses: Tensor
    statistics: Tensor
    factors: Tensor  # [tokens, 2]: for the token's exponentials, and for its label's row of the weight

    def record(self, sums: Sums, first: int = 0, loss_scale: float = 1.0, kept: Tensor | None = None) -> None:
        """For the tokens from `first` on. Their exponentials get the labels' entries if they are `kept`."""
        tokens, width = len(sums.picked), 0 if kept is None else kept.stride(0)
        per_token = [each[first:] for each in (self.labels, self.losses, self.statistics, self.factors)]
        sizes = (width, tokens, len(sums.partials), self.classes)
        options = (self.ignore_index, self.softcap or None, self.z_loss, loss_scale)
        run_triton(_token_losses, cdiv(tokens, 16), *sums, *per_token, kept, *sizes, *options)


@triton.jit
def _other_logits(row, columns, label, classes, width, softcap, LAST_USE: tl.constexpr):
    z = load_logits(row + columns, None, columns, columns < width, softcap, LAST_USE)
    return tl.where((columns < classes) & (columns != label), z, float("-inf"))


@triton.jit(do_not_specialize=["ignore_index"])
def _exponentiate_rows(
    logits, width, labels, partials, picked, references, ignore_index, softcap, classes, GROUPS: tl.constexpr
):
    """The second pass starts at the row's end, which is the likeliest to be still in the cache."""
    token, within = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)[:, None] * 8 + tl.arange(0, 8)[None, :]
    row, label = logits + token * width, tl.maximum(label_index(labels, token, True, classes), 0).to(tl.int32)
    z_label, parts = load_logits(row + label, None, label, label >= 0, softcap), tl.cdiv(width, 8 * GROUPS)
    peaks, sums = tl.full((GROUPS,), float("-inf"), tl.float32), tl.zeros((GROUPS,), tl.float32)
    for part in range(parts):
        z = _other_logits(row, part * 8 * GROUPS + within, label, classes, width, softcap, False)
        peaks = tl.maximum(peaks, tl.max(z, 1))
    peak = tl.max(peaks)
    reference = tl.where(tl.load(labels + token) == ignore_index, float("inf"), tl.maximum(z_label, peak - HEADROOM))
    tl.store(picked + token, z_label)
    tl.store(references + token, reference)
    tl.debug_barrier()  # every thread has read the label's logit before it is overwritten
    for part in range(parts):
        columns = (parts - 1 - part) * 8 * GROUPS + within
        z = _other_logits(row, columns, label, classes, width, softcap, True)
        weights = exp(z - reference)
        sums += tl.sum(weights, 1)
        tl.store(row + columns, tl.where(weights == 0.0, 0.0, softcap_backward(weights, z, softcap)), columns < width)
    tl.store(partials + 2 * token, peak)
    tl.store(partials + 2 * token + 1, tl.sum(sums))


def exponentiate(input: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, softcap: float, out: Tensor) -> Sums:
    """cuBLAS makes the logits in `out`, and a program per token overwrites them. The label's entry is left zero."""
    tokens, classes = len(input), len(weight)
    for part in class_parts(classes):
        matmul(input, weight[part].T, out[:, part])
    sums = Sums(scratch(1, tokens, 2), scratch(tokens), scratch(tokens))
    arguments = (out, out.stride(0), labels, *sums, ignore_index, softcap or None)
    run_triton(_exponentiate_rows, tokens, *arguments, **class_tiling(classes, groups=4096, groups_per_thread=4))
    return sums
