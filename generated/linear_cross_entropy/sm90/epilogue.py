"""A head's exponentials from the epilogue of its GEMM, so that no logit is stored.

Each token's reference starts as its label's logit. If another is so much higher that this could overflow, the reference
is raised, and the tokens around it are recomputed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import tanh
from generated._shared.gemm.hopper import BLOCK_N, HopperGemm, suits_hopper_gemm
from generated.linear_cross_entropy.portable.exponentials import HEADROOM, Sums, label_index, merge_tiles
from justgoal_kernels.launch import CudaFile, cdiv, run_triton, scratch

kernels = CudaFile(__file__)


@triton.jit(do_not_specialize=["ignore_index"])
def _label_logits(
    input, input_stride, weight, weight_stride, labels, picked, references, classes, hidden, ignore_index, softcap
):
    token = tl.program_id(0).to(tl.int64)
    weight += tl.maximum(label_index(labels, token, True, classes), 0) * weight_stride
    total = tl.zeros((1024,), tl.float32)
    for first in range(0, hidden, 1024):
        at = first + tl.arange(0, 1024)
        x = tl.load(input + token * input_stride + at, at < hidden, 0.0).to(tl.float32)
        total += x * tl.load(weight + at, at < hidden, 0.0).to(tl.float32)
    z = tl.sum(total)
    if softcap is not None:
        z = softcap * tanh(z / softcap)
    tl.store(picked + token, z)
    tl.store(references + token, tl.where(tl.load(labels + token) == ignore_index, float("inf"), z))


@triton.jit(do_not_specialize=["tokens", "count"])
def _raise_references(partials, references, recompute, tokens, count):
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)
    peak, _ = merge_tiles(partials, rows, tokens, count)
    raised = (rows < tokens) & (peak - HEADROOM > tl.load(references + rows, rows < tokens))
    tl.store(references + rows, peak - HEADROOM, raised)
    tl.store(recompute + tl.program_id(0), tl.max(raised.to(tl.int32)))


def suits_epilogue(input: Tensor, weight: Tensor) -> bool:
    """float16 lacks the range, TMA needs aligned rows, and there is nothing to gain with few classes."""
    return input.dtype == torch.bfloat16 and len(weight) >= 2048 and suits_hopper_gemm(input, weight)


def new_partials(tokens: int, classes: int) -> Tensor:
    return scratch(cdiv(classes, BLOCK_N), tokens, 2)


def exponentiate_in_epilogue(
    input: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int,
    softcap: float,
    out: Tensor | None,
    partials: Tensor,
) -> Sums:
    """`out`, if there is one, and `partials` may have room for more tokens. The label's entry is left zero."""
    (tokens, hidden), classes, groups = input.shape, len(weight), cdiv(len(input), 16)
    picked, references, recompute = scratch(tokens), scratch(tokens), scratch(groups, dtype=torch.int32)
    width = 0 if out is None else out.stride(0)

    def gemm(flags: Tensor | None) -> None:
        arguments = (out, width, partials, labels, references, flags, tokens, classes, hidden, softcap)
        HopperGemm(kernels, 2).run(
            "linear_cross_entropy_gemm", input, None, [weight], *arguments, CAPPED=softcap > 0, GRADIENT=out is not None
        )

    operands = (input, input.stride(0), weight, weight.stride(0), labels)
    run_triton(_label_logits, tokens, *operands, picked, references, classes, hidden, ignore_index, softcap or None)
    gemm(None)
    run_triton(_raise_references, groups, partials, references, recompute, tokens, len(partials))
    gemm(recompute)
    return Sums(partials, picked, references)
