"""A head and its cross-entropy, a block of tokens at a time, with the softmax inside the GEMM.

The GEMM's epilogue stores exp(logit - reference), where a token's reference is its label's logit, and each tile's
peak and sum. If another logit is so much higher that this could overflow, those tokens are recomputed from their peak.
The softmax's divisor is a factor per token, so it is applied to the small operand or the result of the two GEMMs
that follow. The label's own term stays out of them and is added in float32, which keeps the digits of confident tokens.

float16 lacks the range for that, TMA needs aligned rows, and it gains nothing for a wide input or few classes. There
cuBLAS makes the logits, and a cluster of thread blocks holds one token's in registers, so that they are read once and
overwritten with their gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import exp, log1p, tanh
from generated._shared.gemm.hopper import BLOCK_N, HopperGemm, suits_hopper_gemm
from generated._shared.losses.cross_entropy import reduce_losses, softcap_backward
from generated._shared.losses.lm_head import head_blocks
from justgoal_kernels.launch import CudaFile, cdiv, matmul, next_power_of_2, run_triton, scratch

TOKENS = 4096  # per block
THREADS = 256
PACKS = 8  # of 16 bytes per thread, unless the largest cluster needs more
BLOCK_BYTES = 1280 * 2**20  # of exponentials
SPAN = 65536  # tensor cores truncate as they add, so a GEMM that sums over more classes would drift

kernels = CudaFile(__file__)


@triton.jit
def _label(labels, token, inside, classes):
    """-1 for one that is no class. The kernel that reduces the losses asserts on those that count."""
    label = tl.load(labels + token, inside, -1)
    return tl.where((label >= 0) & (label < classes), label, -1)


@triton.jit
def _label_logits(input, input_stride, weight, weight_stride, labels, picked, references, classes, hidden, softcap):
    token = tl.program_id(0).to(tl.int64)
    weight += tl.maximum(_label(labels, token, True, classes), 0) * weight_stride
    total = tl.zeros((1024,), tl.float32)
    for first in range(0, hidden, 1024):
        at = first + tl.arange(0, 1024)
        x = tl.load(input + token * input_stride + at, at < hidden, 0.0).to(tl.float32)
        total += x * tl.load(weight + at, at < hidden, 0.0).to(tl.float32)
    z = tl.sum(total)
    if softcap is not None:
        z = softcap * tanh(z / softcap)
    tl.store(picked + token, z)
    tl.store(references + token, z)


@triton.jit
def _merge(partials, rows, tokens, count):
    """The peak and the sum of these 16 tokens, over all tiles."""
    peaks, sums = tl.full((128, 16), float("-inf"), tl.float32), tl.zeros((128, 16), tl.float32)
    for first in range(0, count, 128):
        tile = first + tl.arange(0, 128)[:, None]
        at, inside = partials + 2 * (tile * tokens + rows[None, :]), (tile < count) & (rows[None, :] < tokens)
        peaks = tl.maximum(peaks, tl.load(at, inside, float("-inf")))
        sums += tl.load(at + 1, inside, 0.0)
    return tl.max(peaks, 0), tl.sum(sums, 0)


@triton.jit(do_not_specialize=["tokens", "count"])
def _raise_references(partials, references, recompute, tokens, count):
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)
    peak, _ = _merge(partials, rows, tokens, count)
    raised = (rows < tokens) & (peak > tl.load(references + rows, rows < tokens) + 40.0)
    tl.store(references + rows, peak, raised)
    tl.store(recompute + tl.program_id(0), tl.max(raised.to(tl.int32)))


@triton.jit(do_not_specialize=["tokens", "count", "ignore_index"])
def _token_losses(
    partials,
    picked,
    references,
    labels,
    losses,
    statistics,
    factors,
    tokens,
    count,
    ignore_index,
    softcap,
    z_loss,
    loss_scale,
):
    """Also leaves each token's two factors: for its exponentials, and for its label's row."""
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)
    others_peak, others = _merge(partials, rows, tokens, count)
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
    pull = softcap_backward((2.0 * penalty * own - others) / total, z, softcap)
    tl.store(factors + 2 * rows, tl.where(counts, loss_scale * gain / total, 0.0), inside)
    tl.store(factors + 2 * rows + 1, tl.where(counts, loss_scale * pull, 0.0), inside)


@triton.jit
def _scale_rows(source, stride, to, factors, weight, weight_stride, labels, classes, hidden):
    """Multiplies each token's row by its factor, and with `weight` adds its label's term."""
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    factor = tl.load(factors + 2 * token)
    row = tl.where(factor == 0.0, 0.0, tl.load(source + token * stride + at, at < hidden).to(tl.float32) * factor)
    if weight is not None:
        weight += tl.maximum(_label(labels, token, True, classes), 0) * weight_stride
        row += tl.load(factors + 2 * token + 1) * tl.load(weight + at, at < hidden).to(tl.float32)
    tl.store(to + token * hidden + at, row, at < hidden)


@triton.jit(do_not_specialize=["tokens"])
def _sort_labels(labels, order, runs, tokens, classes):
    """Orders the tokens by label. Where a label's run starts, `runs` holds its length, and elsewhere 0."""
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    mine = _label(labels, rows, rows < tokens, classes).to(tl.int32)
    lower, earlier, equal = tl.zeros((16, 256), tl.int32), tl.zeros((16, 256), tl.int32), tl.zeros((16, 256), tl.int32)
    for first in range(0, tokens, 256):
        others = first + tl.arange(0, 256)[None, :]
        theirs = _label(labels, others, others < tokens, classes).to(tl.int32)
        lower += (theirs < mine) & (others < tokens)
        earlier += (theirs == mine) & (others < rows)
        equal += theirs == mine
    before = tl.sum(earlier, 1)[:, None]
    place = tl.sum(lower, 1)[:, None] + before
    tl.store(order + place, rows, rows < tokens)
    tl.store(runs + place, tl.where((before == 0) & (mine >= 0), tl.sum(equal, 1)[:, None], 0), rows < tokens)


@triton.jit
def _add_label_terms(input, stride, labels, factors, order, runs, for_weight, hidden):
    """Adds a run of tokens to their label's row, in their order."""
    length, at = tl.load(runs + tl.program_id(0)), tl.program_id(1) * 512 + tl.arange(0, 512)
    if length > 0:
        order += tl.program_id(0)
        row = for_weight + tl.load(labels + tl.load(order)) * hidden + at
        total = tl.load(row, at < hidden)
        for first in range(0, length, 8):
            index = first + tl.arange(0, 8)[:, None]
            token = tl.load(order + index, index < length, 0).to(tl.int64)
            x = tl.load(input + token * stride + at[None, :], (index < length) & (at[None, :] < hidden), 0.0)
            total += tl.sum(x.to(tl.float32) * tl.load(factors + 2 * token + 1, index < length, 0.0), 0)
        tl.store(row, total, at < hidden)


def _in_the_epilogue(
    input: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int,
    softcap: float,
    z_loss: float,
    loss_scale: float,
    losses: Tensor,
    statistics: Tensor,
    for_input: Tensor | None,
    for_weight: Tensor | None,
) -> None:
    (tokens, hidden), classes = input.shape, len(weight)
    stride, count, cap = 64 * cdiv(classes, 64), cdiv(classes, BLOCK_N), softcap or None
    size = 256 * cdiv(tokens, 256 * cdiv(tokens, min(TOKENS, BLOCK_BYTES // (512 * stride) * 256)))
    span = 64 * cdiv(classes, 64 * cdiv(classes, SPAN))
    gradient = for_input is not None or for_weight is not None
    buffer = scratch(min(size, tokens), stride, dtype=input.dtype) if gradient else None
    scaled = None if for_weight is None else scratch(size, hidden, dtype=input.dtype)
    picked, references, factors = scratch(tokens), scratch(tokens), scratch(tokens, 2)
    partials, (recompute, order, runs) = scratch(count, size, 2), scratch(3, size, dtype=torch.int32)
    of_weight = (weight, weight.stride(0))
    run_triton(
        _label_logits, tokens, input, input.stride(0), *of_weight, labels, picked, references, classes, hidden, cap
    )
    for first in range(0, tokens, size):
        block = slice(first, first + size)
        x, rows = input[block], len(input[block])
        for flags in (None, recompute):
            if flags is not None:
                run_triton(_raise_references, cdiv(rows, 16), partials, references[block], recompute, rows, count)
            HopperGemm(kernels, 2).run(
                "linear_cross_entropy_gemm",
                x,
                None,
                [weight],
                buffer,
                stride,
                partials,
                labels[block],
                references[block],
                flags,
                rows,
                classes,
                hidden,
                softcap,
                CAPPED=softcap > 0,
                GRADIENT=gradient,
            )
        run_triton(
            _token_losses,
            cdiv(rows, 16),
            partials,
            picked[block],
            references[block],
            labels[block],
            losses[block],
            statistics[block],
            factors[block],
            rows,
            count,
            ignore_index,
            cap,
            z_loss,
            loss_scale,
        )
        if buffer is not None and for_input is not None:
            for start in range(0, classes, span):
                part = slice(start, min(start + span, classes))
                matmul(buffer[:rows, part], weight[part], for_input[block], accumulate=start > 0)
            rest = (factors[block], *of_weight, labels[block], classes, hidden)
            run_triton(_scale_rows, (rows, cdiv(hidden, 1024)), for_input[block], hidden, for_input[block], *rest)
        if buffer is not None and scaled is not None and for_weight is not None:
            unweighted = (factors[block], None, 0, None, classes, hidden)
            run_triton(_scale_rows, (rows, cdiv(hidden, 1024)), x, x.stride(0), scaled, *unweighted)
            matmul(buffer[:rows, :classes].T, scaled[:rows], for_weight, accumulate=first > 0)
            run_triton(_sort_labels, cdiv(rows, 16), labels[block], order, runs, rows, classes)
            terms = (labels[block], factors[block], order, runs, for_weight, hidden)
            run_triton(_add_label_terms, (rows, cdiv(hidden, 512)), x, x.stride(0), *terms, num_warps=2)


def supports() -> str | None:
    return None


def launch(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    ignore_index: int,
    softcap: float,
    z_loss: float,
    lift: float,
    loss: Tensor,
    statistics: Tensor,
    total: Tensor | None,
    early_input: Tensor | None,
    early_linear_weight: Tensor | None,
) -> None:
    classes, losses = len(linear_weight), scratch(len(input))
    pays = input.shape[1] <= 4096 and classes >= 2048
    if pays and input.dtype == torch.bfloat16 and suits_hopper_gemm(input, linear_weight):
        results = (losses, statistics, early_input, early_linear_weight)
        _in_the_epilogue(input, linear_weight, target, ignore_index, softcap, z_loss, lift, *results)
    else:
        cluster = min(next_power_of_2(cdiv(classes, 8 * PACKS * THREADS)), 8)
        for first, logits in head_blocks(input, linear_weight, TOKENS, (early_input, early_linear_weight, None)):
            kernels.run(
                "linear_cross_entropy_cluster",
                cluster * len(logits),
                logits,
                target[first:],
                losses[first:],
                statistics[first:],
                logits.stride(0),
                classes,
                ignore_index,
                softcap,
                z_loss,
                lift,
                threads=THREADS,
                LOGIT=input.dtype,
                BLOCK=THREADS,
                CLUSTER=cluster,
                PACKS=cdiv(classes, 8 * cluster * THREADS),
                CAPPED=softcap > 0,
                GRADIENT=early_input is not None or early_linear_weight is not None,
            )
    reduce_losses(losses, target, None, classes, ignore_index, loss, total)
