"""Runs grouped products: by persistent.cuh where TMA can reach the operands, and by strided.py otherwise."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from generated.grouped_mm.sm90.strided import strided_product
from justgoal_kernels.launch import CudaFile, cdiv, scratch, target, tiles

Tensor = Any

# These mirror persistent.cuh.
ABSENT, ROWS_K, ROWS_N, SUMS = range(4)
SIDE, PANEL = 256, 64
JOB_WORDS = 8
PLAN_THREADS, THREADS = 128, 384
SHARED_BYTES = 28 * PANEL * PANEL * 2 + 256

MAX_EXTENT = 2**30
# Two products alternate group by group, and so share an operand in L2, if a group's matrix is at most this large.
INTERLEAVE_BYTES = 12 << 20


class Mapped(NamedTuple):
    """A product as persistent.cuh takes it."""

    form: int
    ragged: int
    fixed: int
    width: int
    most_jobs: int
    maps: tuple[Any, Any, Any]
    out: Tensor


def _tiles(tensor: Tensor, block: Sequence[int]) -> Any:
    return tiles(tensor, block) if tensor.stride(-1) == 1 and min(tensor.stride()) > 0 else None


def _windows(rows: Tensor) -> Any:
    """A map of all runs of PANEL consecutive rows."""
    return _tiles(rows.unfold(0, PANEL, 1).mT, (1, PANEL, PANEL))


def _mapped(a: Tensor, b: Tensor, out: Tensor, left_box: int) -> Mapped | None:
    if b.ndim == 2 and out.stride(-1) != 1:
        a, b, out = b.T, a.T, out.mT
    width = b.shape[-1]
    if not a.dtype == b.dtype == out.dtype != torch.float32 or not out.is_contiguous() or width % 8:
        return None
    flat = out.view(-1, width)
    if max(*a.shape, *flat.shape) > MAX_EXTENT:
        return None
    if b.ndim == 3:
        ragged, fixed = a.shape
        form = ROWS_K if b.stride(1) == 1 else ROWS_N
        left = _tiles(a, (left_box, PANEL))
        right = _tiles(b.mT, (1, 2 * PANEL, PANEL)) if form == ROWS_K else _tiles(b, (1, PANEL, PANEL))
        down = cdiv(ragged, SIDE) + b.shape[0]
    else:
        fixed, ragged = a.shape
        if ragged < 2 * PANEL:
            return None
        form, left, right = SUMS, _windows(a.T), _windows(b)
        down = out.shape[0] * cdiv(fixed, SIDE)
    maps = (left, right, _tiles(flat, (PANEL, PANEL)))
    if any(each is None for each in maps):
        return None
    return Mapped(form, ragged, fixed, width, down * cdiv(width, SIDE), maps, out)


def _run_mapped(cuda: CudaFile, mapped: list[Mapped], offs: Tensor, bias: Tensor | None, tuning: dict) -> None:
    groups = offs.shape[0]
    # The deeper jobs go first, so that the shorter ones fill the last wave.
    mapped = sorted(mapped, key=lambda each: -(each.ragged // groups if each.form == SUMS else each.fixed))
    first, last = mapped[0], mapped[-1]
    most_jobs = sum(each.most_jobs for each in mapped)
    queue = scratch((most_jobs + 2) * JOB_WORDS, dtype=torch.int32)
    defines = {
        "ELEMENT": first.out.dtype,
        "INDEX_BITS": 64 if offs.dtype == torch.int64 else 32,
        "FORM_0": first.form,
        "FORM_1": last.form if len(mapped) == 2 else ABSENT,
        "HAS_BIAS": int(bias is not None),
        **tuning,
    }
    interleave = int(tuning["INTERLEAVE"] and 2 * first.fixed * first.width <= INTERLEAVE_BYTES)
    shapes = (groups, first.ragged, first.fixed, first.width, last.fixed, last.width)
    cuda.run("plan", groups + 1, queue, offs, *shapes, interleave, threads=PLAN_THREADS, **defines)
    cuda.run(
        "multiply",
        2 * min(target().sm_count // 2, most_jobs),
        queue,
        *(*first.maps, first.out, first.width),
        *(*last.maps, last.out, last.width),
        bias,
        *((0, 0) if bias is None else bias.stride()),
        threads=THREADS,
        shared=SHARED_BYTES,
        overlap=True,
        **defines,
    )


def run_products(
    cuda: CudaFile, products: Sequence[tuple[Tensor, Tensor, Tensor]], offs: Tensor, bias: Tensor | None, tuning: dict
) -> None:
    """For each of at most two (a, b, out), fills out with the grouped product. Only a single product takes a bias."""
    mapped = []
    for a, b, out in products:
        if a.ndim == 3:
            a, b, out = b.T, a.mT, out.T
        fits = bias is None or bias.dtype == a.dtype
        each = _mapped(a, b, out, tuning["LEFT_BOX"]) if fits else None
        if each is None:
            strided_product(a, b, out, offs, bias)
        else:
            mapped.append(each)
    if mapped:
        _run_mapped(cuda, mapped, offs, bias, tuning)
