"""Launches the FP8 GEMM of gemm.cu, in the forms that the layers' forward and backward need."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from generated._shared.fp8.operands import UNWANTED, Blocked, Groups, Matrices
from generated._shared.fp8.weights import Together
from generated._shared.gemm.gates import Gating
from generated._shared.gemm.tile_queue import TileCounters
from justgoal_kernels.launch import CudaFile, cdiv, target, tiles

Tile = tuple[int, int]  # its rows and columns

SHARED_BYTES = 227 * 1024
NEVER = 2**31 - 1  # the start of a segment that follows no other
# The nanoseconds of one k-block of a tile, on an H200.
M_GROUPED = {(128, 256): 765, (128, 192): 600, (128, 128): 450}
K_GROUPED = {(128, 256): 965, (128, 192): 790, (192, 128): 780, (128, 128): 590}
WIDEST = (128, 256)
FEW_ROWS = (128, 64)  # where reading the weights sets the pace, which takes many SMs
FEW_WAVES, MANY_TOKENS = 6, 4096
BYTE_COST = 90  # the multiply-adds that take one SM as long as a byte of a pass over memory

kernels = CudaFile(__file__)


class Schedule(NamedTuple):
    """How a call's GEMMs come by their tiles. Those that are launched `together` fill one another's last waves."""

    counters: TileCounters
    together: Together | None = None
    spared: int = 0  # the clusters that are left out

    @classmethod
    def of(cls, work: int) -> "Schedule":
        """For so many multiply-adds in all. It may launch a kernel, and must come before the quantising.

        A GEMM takes its first tile while the kernel before it ends, so that one may write no counter, and no ends.
        """
        return cls(TileCounters(work))

    def overlapping(self) -> "Schedule":
        return self._replace(together=Together())

    def leaving_room(self, work: int, moved: int, together: Together) -> "Schedule":
        """For a GEMM of so many multiply-adds, beside which the passes that follow it `together` move so many bytes.

        Alone those would be bound by memory, and hold all SMs for work that a few can do meanwhile.
        """
        share = min(BYTE_COST * moved / (BYTE_COST * moved + work), 1 / 4)
        return self._replace(together=together, spared=int(share * target().sm_count / 2))

    def arguments(self) -> tuple[Tensor | None, bool]:
        return self.counters.take(), self.together is not None and self.together.join()


def has_few_long_tiles(tokens: int, elements: int) -> bool:
    """Of a weight's gradient. If some SMs are busy they take a whole wave more, unless another GEMM fills that up."""
    return tokens >= MANY_TOKENS and elements <= FEW_WAVES * target().sm_count * 128 * 256


def _fastest(times: Mapping[Tile, int], count: Callable[[Tile], int], filler: int = 0) -> Tile:
    """`count` gives the number of tiles of a shape. `filler` is the time of others, which can fill up the last wave."""
    sms = target().sm_count

    def time(tile: Tile) -> float:
        return max(times[tile] * cdiv(count(tile), sms), (times[tile] * count(tile) + filler) / sms)

    return min(times, key=time)


def _segment(b: Tensor, block_n: int, scale: tuple[Any, ...], out: Any, bias: Any, size: int, first: int) -> Any:
    """As stages.cuh has it. Results in float32 never use their map, nor do those of a gated GEMM, which may be None."""
    b_map = tiles(b, (1, block_n // 2, 128))
    out_map = b_map if out is None else tiles(out if out.ndim == 3 else out[None], (1, 64, 64))
    return b_map, out_map, *scale, out, bias, size, first


def _launch(
    tile: Tile,
    a: Blocked,
    segments: list[Any],
    groups: Groups,
    sizes: tuple[int, ...],
    count: int,
    schedule: Schedule,
    gate: tuple[Any, ...] = (),
    **defines: Any,
) -> None:
    """`sizes` and `gate` are runs of the kernel's arguments. `count` is at least that of the tiles."""
    unused = (*segments[0][:-1], NEVER)
    kernels.run(
        "fp8_gated_gemm" if gate else f"fp8_gemm_{tile[0]}x{tile[1]}",
        2 * min(cdiv(count, 2), target().sm_count // 2 - schedule.spared),
        tiles(a.data, (1, tile[0], 128)),
        *a.arguments()[1:],
        *(value for segment in [*segments, unused, unused][:3] for value in segment),
        *groups.arguments(),
        *(*sizes, *schedule.arguments(), *gate),
        threads=128 + 2 * tile[0],
        shared=SHARED_BYTES,
        overlap=True,
        SHARED_BYTES=SHARED_BYTES,
        GATED=bool(gate),
        RAGGED=groups.ends is not None and not defines["K_GROUPED"],
        **defines,
    )


def _tiles_high(groups: Groups, tail: bool) -> int:
    return min(cdiv(groups.rows, 128) + groups.number // 2 + tail, groups.rows)


def _m_grouped(
    a: Blocked,
    weights: Sequence[Matrices],
    outs: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    groups: Groups,
    schedule: Schedule,
    chained: bool,
    tail: bool,
) -> None:
    widths = [out.shape[1] for out in outs[: 1 if chained else None]]
    high = _tiles_high(groups, tail)

    def wide(tile: Tile) -> int:
        return sum(cdiv(width, tile[1]) for width in widths)

    tile = FEW_ROWS if groups.rows <= 128 else _fastest(M_GROUPED, lambda tile: high * wide(tile))
    segments, first = [], 0
    for (data, scale), out, bias in zip(weights, outs, biases, strict=True):
        segments.append(_segment(data, tile[1], (scale, *scale.stride()), out, bias, out.shape[1], first))
        first += cdiv(data.shape[2], 128) if chained else cdiv(out.shape[1], tile[1])
    sizes = (0, widths[0], wide(tile), len(a.data), chained, tail)
    types: dict[str, Any] = {"ELEMENT": outs[0].dtype, "RESULT": outs[0].dtype}
    biased = any(bias is not None for bias in biases)
    _launch(tile, a, segments, groups, sizes, high * wide(tile), schedule, K_GROUPED=False, BIASED=biased, **types)


def project(
    rows: Blocked,
    weights: Sequence[Matrices],
    outs: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    groups: Groups,
    schedule: Schedule,
    tail: bool = False,
) -> None:
    """For up to three layers, out[a group's rows] = rows @ weights[group].T + bias[group]. Each `out` is contiguous.

    With `tail`, the rows past the last end get zeros.
    """
    _m_grouped(rows, weights, outs, biases, groups, schedule, False, tail)


def project_and_gate(
    rows: Blocked,
    weights: Sequence[Matrices],
    outs: Sequence[Tensor | None],
    gate: Gating,
    hidden: Blocked,
    groups: Groups,
    schedule: Schedule,
    dtype: torch.dtype,
    saved: Blocked = UNWANTED,
    routing: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    """Projects the gate and the up values into `outs`, where wanted, and quantises the gated values into `hidden`.

    The rows of `outs` have one stride, and those past the last end get zeros. The up values may be `saved` by rows
    instead. `routing` is the pair of each row, and what gets the row of each pair.
    """
    inner, stride = weights[0].data.shape[1], 0 if outs[0] is None else outs[0].stride(0)
    tile, wide, tail = WIDEST, cdiv(inner, 128), groups.ends is not None and outs[0] is not None
    segments = [
        _segment(data, tile[1], (scale, *scale.stride()), out, None, inner, first)
        for (data, scale), out, first in zip(weights, outs, (0, NEVER), strict=True)
    ]
    sizes, count = (0, inner, wide, len(rows.data), False, tail), _tiles_high(groups, tail) * wide
    arguments = (gate.alpha, gate.limit, stride, *hidden.arguments(), *saved.arguments(), *routing)
    defines = {"ELEMENT": dtype, "RESULT": dtype, "ACTIVATION": gate.activation, "SAVES_UP": saved.data is not None}
    _launch(tile, rows, segments, groups, sizes, count, schedule, arguments, K_GROUPED=False, **defines)


def project_and_add(
    rows: Blocked, weights: Sequence[Matrices], out: Tensor, groups: Groups, schedule: Schedule
) -> None:
    """The sum of up to three such products, whose left operands lie side by side in `rows`."""
    _m_grouped(rows, weights, [out] * len(weights), [None] * len(weights), groups, schedule, True, False)


def weight_gradients(
    left: Blocked, right: Blocked, outs: Sequence[Tensor], groups: Groups, schedule: Schedule, dtype: torch.dtype
) -> None:
    """out[group] = left[its rows].T @ right[its rows], rounded to `dtype`, from copies that are quantised by columns.

    Up to three left operands lie side by side, for contiguous results of one type. A single result may be transposed.
    """
    if outs[0].stride(-1) != 1:
        left, right, outs = right, left, [outs[0].mT]
    height, width = left.scale.shape[1], right.scale.shape[1]

    def count(tile: Tile) -> int:
        return groups.number * cdiv(height, tile[0]) * cdiv(width, tile[1])

    # The input's gradient, which is at least as large, comes last among GEMMs that overlap.
    filler = 0 if schedule.together is None else M_GROUPED[WIDEST] * count(WIDEST)
    tile, scale = _fastest(K_GROUPED, count, filler), (right.scale, 0, 1, right.scale.stride(0))
    segments, first = [], 0
    for out in outs:
        segments.append(_segment(right.data, tile[1], scale, out, None, out.shape[-2], first))
        first += cdiv(out.shape[-2], 128) * 128
    sizes = (height, width, cdiv(width, tile[1]), 0, False, False)
    types: dict[str, Any] = {"ELEMENT": dtype, "RESULT": outs[0].dtype, "BIASED": False}
    _launch(tile, left, segments, groups, sizes, count(tile), schedule, K_GROUPED=True, **types)
