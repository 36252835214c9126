"""Launches queued.cuh, and gives the grouped GEMMs that it does not take to the shared code.

It takes operands, a bias and a result of one half-precision dtype, in rows of whole 16-byte chunks, where the ragged
axis is nowhere the innermost. A K-grouped GEMM also needs 128 rows in all.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from generated._shared.gemm.grouped import grouped_gemm
from generated._shared.gemm.hopper import HopperGemm, suits_hopper_gemm
from generated._shared.gemm.portable import GemmConfig, gemm_options
from justgoal_kernels.launch import CudaFile, cdiv, scratch, target, tiles

# As in tile_list.cuh and queued.cuh.
ABSENT, M_GROUPED_K_MAJOR, M_GROUPED_N_MAJOR, K_GROUPED = range(4)
TILE, PANEL, CLUSTER, CONSUMERS = 256, 64, 2, 2
ENTRY_WORDS, LIST_THREADS = 8, 128
MAX_EXTENT = 2**30  # coordinates have 32 bits


class Config(NamedTuple):
    stages: int
    a_box_rows: int  # of one multicast of an M-grouped GEMM's A
    band_bytes: int  # of an operand, which the tile swizzle keeps in L2
    interleave_bytes: int  # up to this size of a group's matrix, two GEMMs alternate by group and share operands in L2

    def shared_bytes(self) -> int:
        """`Shared`: the stages of A and B, two staging buffers for each consumer, and the tile with the barriers."""
        panels = self.stages * (TILE // PANEL + CONSUMERS) + 2 * CONSUMERS
        return panels * 2 * PANEL * PANEL + 256


CONFIG = Config(stages=4, a_box_rows=32, band_bytes=16 << 20, interleave_bytes=12 << 20)
TRITON_CONFIG = GemmConfig(block_m=128, block_n=256, block_k=64, warps=8, stages=4)


class Gemm(NamedTuple):
    """out = a @ b, in any form of `grouped_mm` with a ragged axis."""

    a: Tensor
    b: Tensor
    out: Tensor

    def transposed(self) -> "Gemm":
        return Gemm(self.b.mT, self.a.mT, self.out.mT)


class _Mapped(NamedTuple):
    """A GEMM as the kernel takes it."""

    form: int
    ragged: int
    fixed: int  # K of an M-grouped GEMM, and M of a K-grouped one
    width: int
    most_tiles: int
    maps: tuple[Any, ...]  # of A, B and the result
    out: Tensor


def _windows(rows: Tensor) -> Any:
    """A map of all runs of PANEL consecutive rows."""
    return tiles(rows.unfold(0, PANEL, 1).mT, (1, PANEL, PANEL))


def _mapped(gemm: Gemm, bias: Tensor | None) -> _Mapped | None:
    """None if the kernel does not take it."""
    is_transposed = gemm.a.ndim == 3 or (gemm.b.ndim == 2 and gemm.out.stride(-1) != 1)
    a, b, out = gemm.transposed() if is_transposed else gemm
    width = b.shape[-1]
    if out.dtype != a.dtype or (bias is not None and bias.dtype != a.dtype) or not out.is_contiguous() or width % 8:
        return None
    out_rows = out.view(-1, width)
    if max(*a.shape, *out_rows.shape) > MAX_EXTENT:
        return None
    if b.ndim == 3:
        ragged, fixed = a.shape
        high = cdiv(ragged, TILE) + len(b)
        a_map = tiles(a, (CONFIG.a_box_rows, PANEL))
        if b.stride(1) == 1:
            form, b_map = M_GROUPED_K_MAJOR, tiles(b.mT, (1, CONSUMERS * PANEL, PANEL))
        else:
            form, b_map = M_GROUPED_N_MAJOR, tiles(b, (1, PANEL, PANEL))
    else:
        fixed, ragged = a.shape
        if ragged < 2 * PANEL:  # a group that ends within the first window needs one that starts with it
            return None
        high = len(out) * cdiv(fixed, TILE)
        form, a_map, b_map = K_GROUPED, _windows(a.T), _windows(b)
    maps = (a_map, b_map, tiles(out_rows, (PANEL, PANEL)))
    if any(each is None for each in maps):
        return None
    return _Mapped(form, ragged, fixed, width, high * cdiv(width, TILE), maps, out)


def _launch(kernels: CudaFile, gemms: list[_Mapped], ends: Tensor, bias: Tensor | None) -> None:
    groups = len(ends)
    # The longer k-loops go first, so that the shorter ones fill the last wave.
    gemms = sorted(gemms, key=lambda each: -(each.ragged // groups if each.form == K_GROUPED else each.fixed))
    first, last = gemms[0], gemms[-1]
    most_tiles = sum(each.most_tiles for each in gemms)
    queue = scratch(most_tiles + 2, ENTRY_WORDS, dtype=torch.int32)  # with its header and its STOP
    macros: dict[str, Any] = {
        "ELEMENT": first.out.dtype,
        "OFFSET": ends.dtype,
        "FORM_0": first.form,
        "FORM_1": last.form if len(gemms) == 2 else ABSENT,
        "HAS_BIAS": bias is not None,
        "STAGES": CONFIG.stages,
        "A_BOX_ROWS": CONFIG.a_box_rows,
        "BAND_BYTES": CONFIG.band_bytes,
        "SHARED_BYTES": CONFIG.shared_bytes(),
    }
    sizes = (groups, first.ragged, first.fixed, first.width, last.fixed, last.width)
    interleave = int(2 * first.fixed * first.width <= CONFIG.interleave_bytes)
    kernels.run("list_tiles", groups + 1, queue, ends, *sizes, interleave, threads=LIST_THREADS, **macros)
    kernels.run(
        "queued_gemm",
        CLUSTER * min(target().sm_count // CLUSTER, most_tiles),
        queue,
        *(*first.maps, first.out, first.width),
        *(*last.maps, last.out, last.width),
        bias,
        *((0, 0) if bias is None else bias.stride()),
        threads=128 * (CONSUMERS + 1),
        shared=CONFIG.shared_bytes(),
        overlap=True,
        **macros,
    )


def _run_on_shared_code(hopper: HopperGemm, gemm: Gemm, ends: Tensor, bias: Tensor | None) -> None:
    """`hopper` takes the forms in which the ragged axis is nowhere the innermost, and Triton the others."""
    a, b, out = gemm.transposed() if gemm.a.ndim == 3 else gemm
    ragged = (a.T, b) if b.ndim == 2 else (a, out)
    fits = out.dtype == a.dtype and suits_hopper_gemm(a, b, out)
    fits = fits and all(each.stride(1) == 1 and each.shape[1] % 8 == 0 for each in ragged)
    # It tells layouts by their strides, which a K-grouped GEMM over one row leaves open.
    if not fits or (b.ndim == 2 and len(b) == 1):
        grouped_gemm(a, b, out, ends, gemm_options(TRITON_CONFIG), bias)
    elif b.ndim == 2:
        hopper.k_grouped(a.T, b, out, ends)
    else:
        hopper.m_grouped(a, b, out, ends, bias)


def run_gemms(kernels: CudaFile, gemms: Sequence[Gemm], ends: Tensor, bias: Tensor | None = None) -> None:
    """Runs up to two GEMMs over the same groups. Only a single one takes a bias."""
    taken = []
    for gemm in gemms:
        if mapped := _mapped(gemm, bias):
            taken.append(mapped)
        else:
            _run_on_shared_code(HopperGemm(kernels, CLUSTER), gemm, ends, bias)
    if taken:
        _launch(kernels, taken, ends, bias)
