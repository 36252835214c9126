"""Brings the quantised copies of a weight up to date in place, and writes only the blocks that have changed."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.dispatch.dispatcher import register
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import Op, Spec
from ..cases import cases_in
from ..common import require_shape, total_bytes
from .fingerprint import WORDS, fingerprints
from .recipe import BLOCK, E4M3, blocks_in, quantise
from .weights import ALIGNED, Weight, aligned_matrices, class_of


class Copies(NamedTuple):
    """Of a weight [..., N, K]. The first three are as in a `Weight`."""

    data: Tensor
    scale: Tensor
    transposed: Tensor
    fingerprint: Tensor  # of the values that each block was made from

    @staticmethod
    def empty(shape: torch.Size, device: torch.device) -> "Copies":
        *batch, height, width = shape
        blocks = (*batch, blocks_in(height), blocks_in(width))
        return Copies(
            torch.empty(shape, dtype=E4M3, device=device),
            torch.empty(blocks, dtype=torch.float32, device=device),
            torch.empty((*batch, width, height), dtype=E4M3, device=device),
            torch.zeros((*blocks, WORDS), dtype=torch.int32, device=device),
        )


def refresh_fp8(weight: Tensor, copies: Copies) -> None:
    """Afterwards they hold what `quantize_fp8` gives. The host does not wait, and a CUDA graph may hold the call."""
    _run((weight.detach(), *copies), ())


class Forward(NamedTuple):
    """weight is [N, K] or [G, N, K], with contiguous rows. The others are contiguous.

    data, in e4m3, has its shape, and transposed is [..., K, N]. Each block of 128 x 128 has a scale, and four int32 in
    fingerprint. Where those are not the block's `fingerprints`, all four inputs get its new values, and else none.
    """

    weight: Tensor
    data: Tensor
    scale: Tensor
    transposed: Tensor
    fingerprint: Tensor


def _updated(a: Forward) -> list[Tensor]:
    (data, scale), found = quantise(a.weight, BLOCK), fingerprints(a.weight)
    changed, (height, width) = (found != a.fingerprint).any(-1), a.weight.shape[-2:]
    inside = changed.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., :height, :width]
    return [
        torch.where(inside, data.float(), a.data.float()).to(E4M3),
        torch.where(changed, scale, a.scale),
        torch.where(inside.mT, data.mT.float(), a.transposed.float()).to(E4M3),
        found,
    ]


def _fallback(a: Forward) -> tuple[()]:
    for copy, values in zip(a[1:], _updated(a), strict=True):
        copy.copy_(values)
    return ()


def _check(a: Forward) -> None:
    Weight(*a[:4]).check("weight")
    if a.fingerprint.dtype != torch.int32:
        raise TypeError(f"fingerprint must be {torch.int32}, not {a.fingerprint.dtype}")
    require_shape(
        "fingerprint", a.fingerprint, (*a.scale.shape, WORDS), f"[..., ceil(N / 128), ceil(K / 128), {WORDS}]"
    )


def _bits(a: Forward, words: Tensor) -> Tensor:
    """So that the gate's bound allows no wrong one."""
    return (words[..., None] >> torch.arange(32, device=words.device)) & 1


def _aligned_rows(tensor: Tensor) -> Tensor | None:
    return aligned_matrices(tensor) if tensor.stride(-1) == 1 else None


def _example(
    draw: Draw,
    height: int,
    width: int,
    groups: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    changed: float = 0.5,
) -> Forward:
    """About the share `changed` of the blocks has one wrong bit in its fingerprint, or with 1 none is right.

    The copies hold noise, so a needless write shows too.
    """
    weight = draw.data((height, width) if groups is None else (groups, height, width), dtype)
    data, scale, transposed, fingerprint = Copies.empty(weight.shape, weight.device)
    if changed < 1 and not weight.is_meta:
        wrong = draw.labels(scale.shape, 32 * WORDS, 1 - changed, -1)[..., None]
        flips = torch.where(wrong // 32 == torch.arange(WORDS, device=weight.device), 1 << (wrong % 32), 0)
        fingerprint = fingerprints(weight) ^ flips.to(torch.int32)
    noise = draw.normal(data.shape, E4M3), draw.normal(scale.shape, torch.float32, std=1e-3)
    return Forward(weight, *noise, draw.normal(transposed.shape, E4M3), fingerprint)


_run = register(
    Op(
        name="refresh_fp8",
        functions={},
        forward=Spec(
            "forward",
            Forward,
            (),
            lambda a: (),
            lambda a: [each.flatten() for each in _updated(a)],
            lambda a: (0, total_bytes(a.weight)),
            updates=Copies._fields,
            tie_aware={"fingerprint": _bits},
        ),
        backward=None,
        results=0,
        check=_check,
        fallback=_fallback,
        classes=ALIGNED,
        classify=lambda a: "kernels take at most 3 axes" if a.weight.ndim > 3 else class_of(None, Weight(a.weight)),
        example=_example,
        load_cases=cases_in("refresh_fp8"),
        layouts={"weight": _aligned_rows},
    )
)
