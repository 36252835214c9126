"""A head and its cross-entropy, a block of tokens at a time, with the softmax inside the GEMM.

The GEMM's epilogue stores a block's exponentials, and two more GEMMs carry them into the early gradients. The label's
own term stays out of those, and is added in float32.

Where the epilogue does not suit a call, or gains nothing, as for a wide input, cuBLAS makes the logits. A cluster of
thread blocks then holds one token's in registers, so that they are read once and overwritten with their gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.losses.cross_entropy import reduce_losses
from generated._shared.losses.lm_head import head_blocks, input_gemm, weight_gemm
from generated.linear_cross_entropy.portable.exponentials import TokenLosses, label_index
from generated.linear_cross_entropy.sm90.epilogue import exponentiate_in_epilogue, new_partials, suits_epilogue
from justgoal_kernels.launch import CudaFile, cdiv, next_power_of_2, run_triton, scratch

TOKENS = 4096  # per block
THREADS = 256
PACKS = 8  # of 16 bytes per thread, unless the largest cluster needs more
BLOCK_BYTES = 1280 * 2**20  # of exponentials

kernels = CudaFile(__file__)


@triton.jit
def _scale_rows(source, stride, to, factors, weight, weight_stride, labels, classes, hidden):
    """Multiplies each token's row by its factor, and with `weight` adds its label's term."""
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    factor = tl.load(factors + 2 * token)
    row = tl.where(factor == 0.0, 0.0, tl.load(source + token * stride + at, at < hidden).to(tl.float32) * factor)
    if weight is not None:
        weight += tl.maximum(label_index(labels, token, True, classes), 0) * weight_stride
        row += tl.load(factors + 2 * token + 1) * tl.load(weight + at, at < hidden).to(tl.float32)
    tl.store(to + token * hidden + at, row, at < hidden)


@triton.jit(do_not_specialize=["tokens"])
def _sort_labels(labels, order, runs, tokens, classes):
    """Orders the tokens by label. Where a label's run starts, `runs` holds its length, and elsewhere 0."""
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    mine = label_index(labels, rows, rows < tokens, classes).to(tl.int32)
    lower, earlier, equal = tl.zeros((16, 256), tl.int32), tl.zeros((16, 256), tl.int32), tl.zeros((16, 256), tl.int32)
    for first in range(0, tokens, 256):
        others = first + tl.arange(0, 256)[None, :]
        theirs = label_index(labels, others, others < tokens, classes).to(tl.int32)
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
    results: TokenLosses,
    loss_scale: float,
    for_input: Tensor | None,
    for_weight: Tensor | None,
) -> None:
    (tokens, hidden), classes = input.shape, len(weight)
    stride = 64 * cdiv(classes, 64)
    size = 256 * cdiv(tokens, 256 * cdiv(tokens, min(TOKENS, BLOCK_BYTES // (512 * stride) * 256)))
    gradient = for_input is not None or for_weight is not None
    buffer = scratch(min(size, tokens), stride, dtype=input.dtype) if gradient else None
    scaled = None if for_weight is None else scratch(size, hidden, dtype=input.dtype)
    partials, (order, runs) = new_partials(size, classes), scratch(2, size, dtype=torch.int32)
    for first in range(0, tokens, size):
        block = slice(first, first + size)
        x, labels, factors = input[block], results.labels[block], results.factors[block]
        rows, grid = len(x), (len(x), cdiv(hidden, 1024))
        sums = exponentiate_in_epilogue(x, weight, labels, results.ignore_index, results.softcap, buffer, partials)
        results.record(sums, first, loss_scale)
        if buffer is not None and for_input is not None:
            input_gemm(buffer[:rows], weight, out := for_input[block])
            run_triton(_scale_rows, grid, out, hidden, out, factors, weight, weight.stride(0), labels, classes, hidden)
        if buffer is not None and scaled is not None and for_weight is not None:
            run_triton(_scale_rows, grid, x, x.stride(0), scaled, factors, None, 0, None, classes, hidden)
            weight_gemm(buffer[:rows], scaled[:rows], for_weight, accumulate=first > 0)
            run_triton(_sort_labels, cdiv(rows, 16), labels, order, runs, rows, classes)
            terms = (labels, factors, order, runs, for_weight, hidden)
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
    if input.shape[1] <= 4096 and suits_epilogue(input, linear_weight):
        factors = scratch(len(input), 2)
        results = TokenLosses(target, classes, ignore_index, softcap, z_loss, losses, statistics, factors)
        _in_the_epilogue(input, linear_weight, results, lift, early_input, early_linear_weight)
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
