"""Launches the forward of few_pairs.cu, which is for decoding."""

from typing import Any

from torch import Tensor

from generated._shared.fp8.operands import Matrices
from generated._shared.gemm.gates import Gating
from justgoal_kernels.launch import CudaFile, cdiv, scratch, target

MOST_PAIRS = 32
WARPS = 8
MOST_DEPTH = 4  # k-blocks of weights that a warp's registers hold

kernels = CudaFile(__file__)


def suits_few_pairs(index: Tensor, experts: int) -> bool:
    """Pairs with one expert each read its weights, so there must be few of those."""
    return len(index) == 1 or index.numel() <= min(MOST_PAIRS, experts // 2)


def _arguments(weights: Matrices) -> tuple[Any, ...]:
    return *weights, *weights.data.stride()[:2], *weights.scale.stride()


def few_pairs(
    input: Tensor,
    first: Matrices,
    second: Matrices,
    bias: Tensor | None,
    index: Tensor,
    shares: Tensor,
    gate: Gating,
    out: Tensor,
) -> None:
    (experts, hidden, inner), (tokens, top) = second.data.shape, index.shape
    projected, each_warp = scratch(tokens * top, 2 * inner, dtype=input.dtype), cdiv(hidden, 128 * WARPS)
    options: dict[str, Any] = {"threads": 32 * WARPS, "shared": WARPS * (256 * MOST_DEPTH + 64), "overlap": True}
    options |= {"ELEMENT": input.dtype, "INDEX": index.dtype, "WEIGHT": shares.dtype}
    options |= {"ACTIVATION": gate.activation, "INTERLEAVED": gate.interleaved}
    options["FIRST_DEPTH"] = cdiv(each_warp, cdiv(each_warp, MOST_DEPTH))
    kernels.run(
        "fp8_few_project",
        min(tokens * top * inner // 8, 2 * target().sm_count),
        *(input, input.stride(0), index, *_arguments(first), bias, projected),
        *(tokens * top, top, experts, hidden, 2 * inner),
        **options,
    )
    arguments = (
        projected,
        index,
        shares,
        *_arguments(second),
        out,
        top,
        experts,
        hidden,
        inner,
        gate.alpha,
        gate.limit,
    )
    kernels.run("fp8_few_finish", tokens * hidden // 16, *arguments, **options)
