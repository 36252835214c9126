"""Launches the FP8 GEMM of gemm.cu, in the three forms that a linear layer's forward and backward need."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from generated._shared.fp8.operands import Blocked, Groups, Matrices
from generated._shared.fp8.weights import Together
from generated._shared.gemm.tile_queue import TileCounters
from justgoal_kernels.launch import CudaFile, cdiv, target, tiles

Tile = tuple[int, int]  # its rows and columns

SHARED_BYTES = 227 * 1024
# The nanoseconds of one k-block of a tile, on an H200.
M_GROUPED = {(128, 256): 765, (128, 192): 600, (128, 128): 450}
K_GROUPED = {(128, 256): 1030, (128, 192): 790, (192, 128): 780, (128, 128): 590}
FEW_ROWS = (128, 64)  # where reading the weights sets the pace, which takes many SMs
FEW_WAVES, MANY_TOKENS = 6, 4096

kernels = CudaFile(__file__)


class Schedule(NamedTuple):
    """How a call's GEMMs come by their tiles. Those that are launched `together` fill one another's last waves."""

    counters: TileCounters
    together: Together | None = None

    @classmethod
    def of(cls, work: int) -> "Schedule":
        """For so many multiply-adds in all. It may launch a kernel, and must come before the quantising.

        A GEMM takes its first tile while the kernel before it ends, so that one may write no counter, and no ends.
        """
        return cls(TileCounters(work))

    def overlapping(self) -> "Schedule":
        return self._replace(together=Together())

    def arguments(self) -> tuple[Tensor | None, bool]:
        return self.counters.take(), self.together is not None and self.together.join()


def has_few_long_tiles(tokens: int, elements: int) -> bool:
    """Of a weight's gradient. If some SMs are busy they take a whole wave more, unless another GEMM fills that up."""
    return tokens >= MANY_TOKENS and elements <= FEW_WAVES * target().sm_count * 128 * 256


def _fastest(times: Mapping[Tile, int], count: Callable[[Tile], int]) -> Tile:
    """`count` gives the number of tiles of a shape."""
    return min(times, key=lambda tile: times[tile] * cdiv(count(tile), target().sm_count))


def _segment(b: Tensor, block_n: int, scale: tuple[Any, ...], out: Tensor, bias: Any, size: int, first: int) -> Any:
    """As stages.cuh has it. Results in float32 never use their map."""
    maps = tiles(b, (1, block_n // 2, 128)), tiles(out if out.ndim == 3 else out[None], (1, 64, 64))
    return *maps, *scale, out, bias, size, first


def _launch(
    tile: Tile, a: Blocked, segments: list[Any], groups: Groups, rest: tuple[Any, ...], count: int, **defines: Any
) -> None:
    """`rest` are the kernel's last arguments. `count` is at least that of the tiles."""
    unused = (*segments[0][:-1], 2**31 - 1)
    kernels.run(
        f"fp8_gemm_{tile[0]}x{tile[1]}",
        2 * min(cdiv(count, 2), target().sm_count // 2),
        tiles(a.data, (1, tile[0], 128)),
        *a.arguments()[1:],
        *(value for segment in [*segments, unused, unused][:3] for value in segment),
        *groups.arguments(),
        *rest,
        threads=128 + 2 * tile[0],
        shared=SHARED_BYTES,
        overlap=True,
        SHARED_BYTES=SHARED_BYTES,
        **defines,
    )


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
    high = min(cdiv(groups.rows, 128) + groups.number // 2 + tail, groups.rows)

    def wide(tile: Tile) -> int:
        return sum(cdiv(width, tile[1]) for width in widths)

    tile = FEW_ROWS if groups.rows <= 128 else _fastest(M_GROUPED, lambda tile: high * wide(tile))
    segments, first = [], 0
    for (data, scale), out, bias in zip(weights, outs, biases, strict=True):
        segments.append(_segment(data, tile[1], (scale, *scale.stride()), out, bias, out.shape[1], first))
        first += cdiv(data.shape[2], 128) if chained else cdiv(out.shape[1], tile[1])
    rest = (0, widths[0], wide(tile), len(a.data), chained, tail, *schedule.arguments())
    types = {"ELEMENT": outs[0].dtype, "RESULT": outs[0].dtype, "BIASED": any(bias is not None for bias in biases)}
    _launch(tile, a, segments, groups, rest, high * wide(tile), K_GROUPED=False, **types)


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

    tile, scale = _fastest(K_GROUPED, count), (right.scale, 0, 1, right.scale.stride(0))
    segments, first = [], 0
    for out in outs:
        segments.append(_segment(right.data, tile[1], scale, out, None, out.shape[-2], first))
        first += cdiv(out.shape[-2], 128) * 128
    rest = (height, width, cdiv(width, tile[1]), 0, False, False, *schedule.arguments())
    types = {"ELEMENT": dtype, "RESULT": outs[0].dtype, "BIASED": False}
    _launch(tile, left, segments, groups, rest, count(tile), K_GROUPED=True, **types)
