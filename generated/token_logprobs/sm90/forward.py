"""Log-probabilities, entropy and argmax, with the softmax inside the GEMM, so that no logit is stored.

The epilogue leaves a summary of each tile of classes, and a second kernel merges them. Calls with a bias, in float32 or
with unaligned rows go through cuBLAS. So do classes that are no multiple of 8: cuBLAS adds up those in another order,
and a backward that used it would round a few logits the other way.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import FAR, LOWEST
from generated._shared.gemm.hopper import BLOCK_N, HopperGemm, suits_hopper_gemm
from generated._shared.losses.cross_entropy import load_label
from generated.token_logprobs.portable.logprobs import logprobs_forward, moved, store_logprobs
from justgoal_kernels.launch import CudaFile, cdiv, run_triton, scratch

TOKENS = 8192  # per block

kernels = CudaFile(__file__)


@triton.jit(do_not_specialize=["first", "count", "ignore_index", "classes"])
def token_logprobs_merge(summaries, picked, target, results, first, count, sharpness, ignore_index, classes):
    token, own = tl.program_id(0).to(tl.int64) + first, summaries + tl.program_id(0) * count * 4
    peaks, places = tl.full((256,), LOWEST, tl.float32), tl.zeros((256,), tl.int32)
    sums, moments = tl.zeros((256,), tl.float32), tl.zeros((256,), tl.float32)
    for start in range(0, count, 256):
        tile = start + tl.arange(0, 256)
        at, inside = own + 4 * tile, tile < count
        best = tl.load(at, inside, LOWEST)
        places = tl.where(best > peaks, tl.load(at + 3, inside, 0.0).to(tl.int32), places)
        higher = tl.maximum(peaks, best)
        sums, moments = moved(sums, moments, (peaks - higher) * sharpness)
        terms, weighted = moved(tl.load(at + 1, inside, 0.0), tl.load(at + 2, inside, 0.0), (best - higher) * sharpness)
        peaks, sums, moments = higher, sums + terms, moments + weighted
    peak = tl.max(peaks)
    sums, moments = moved(sums, moments, (peaks - peak) * sharpness)
    _, counts, valid = load_label(target, token, classes, ignore_index)
    place, logit = tl.min(tl.where(peaks == peak, places, FAR)), tl.load(picked + tl.program_id(0), valid, 0.0)
    store_logprobs(results, token, peak, tl.sum(sums), tl.sum(moments), place, logit, counts, valid, sharpness)


def supports() -> str | None:
    return None


def launch(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    temperature: float,
    softcap: float,
    ignore_index: int,
    logprobs: Tensor,
    entropy: Tensor,
    argmax: Tensor,
    statistics: Tensor,
) -> None:
    results, classes = [logprobs, entropy, argmax, statistics], len(linear_weight)
    if linear_bias is not None or len(linear_weight) % 8 or not suits_hopper_gemm(input, linear_weight):
        logprobs_forward(input, linear_weight, linear_bias, target, temperature, softcap, ignore_index, results)
        return
    size, count = min(TOKENS, len(input)), cdiv(classes, BLOCK_N)
    summaries, picked = scratch(size, count, 4), scratch(size)
    for first in range(0, len(input), size):
        x = input[first : first + size]
        HopperGemm(kernels, 2).run(
            "token_logprobs_gemm",
            x,
            None,
            [linear_weight],
            summaries,
            picked,
            target[first:],
            *x.shape,
            classes,
            1 / temperature,
            softcap,
            CAPPED=softcap > 0,
        )
        run_triton(
            token_logprobs_merge,
            len(x),
            summaries,
            picked,
            target,
            results,
            first,
            count,
            1 / temperature,
            ignore_index,
            classes,
            debug=True,
            num_warps=2,
        )
