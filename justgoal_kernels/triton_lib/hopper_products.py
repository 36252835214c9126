"""Launches the CUDA kernels on csrc/products.cuh. A candidate's `.cu` file includes the headers that hold them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import CudaFile, cdiv, run_triton, scratch, target, tiles

from .experts import Gate, Routes

TILE_WIDTH = 256


def _map(lines: Tensor) -> Any:
    """Of one matrix or a stack, as it lies in memory. The stride of an axis of one can be anything."""
    shape, strides = (1, *lines.shape)[-3:], (0, *lines.stride())[-3:]
    outer = [step if size > 1 else 8 for size, step in zip(shape[:2], strides, strict=False)]
    return tiles(lines.as_strided(shape, (*outer, strides[2])), (1, 64, 64))


def _ragged_map(lines: Tensor) -> Any:
    """Of the 64 rows from each row on. No kernel asks for those past the last."""
    whole = _map(lines)
    (_, count, width), (_, step, _) = whole.view.shape, whole.view.stride
    return whole._replace(view=whole.view._replace(shape=(count, 64, width), stride=(step, step, 1)))


def _is_flipped(matrices: Tensor) -> bool:
    return matrices.stride(-1) != 1


def _lines(matrices: Tensor) -> Tensor:
    return matrices.mT if _is_flipped(matrices) else matrices


def suits_core(*operands: Tensor) -> bool:
    """Whether each is in half precision, and has lines of whole 16-byte chunks in either orientation."""
    return all(each.itemsize == 2 and _lines(each).shape[-1] % 8 == 0 and _map(_lines(each)) for each in operands)


@triton.jit
def _group_sizes(ends, groups, count):
    inside = groups < count
    return tl.load(ends + groups, inside, 0) - tl.load(ends + groups - 1, inside & (groups > 0), 0)


@triton.jit(do_not_specialize=["count"])
def _order_groups(ends, order, count, BLOCK: tl.constexpr):
    """The largest first."""
    groups = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    sizes, ahead = _group_sizes(ends, groups, count), tl.zeros((BLOCK, 128), tl.int32)
    for first in range(0, count, 128):
        others = first + tl.arange(0, 128)[None, :]
        theirs = _group_sizes(ends, others, count)
        ahead += (others < count) & ((theirs > sizes) | ((theirs == sizes) & (others < groups)))
    tl.store(order + tl.sum(ahead, 1, keep_dims=True), groups, groups < count)


class Core(NamedTuple):
    kernels: CudaFile
    cluster: int

    def run(
        self, name: str, a: Tensor, table: Tensor | None, bs: list[Tensor], *args: Any,
        staged: Tensor | None = None, ragged_sum: bool = False, finished: bool = False, **macros: Any,
    ) -> None:  # fmt: skip
        """a @ b.mT for each of `bs`, with a's rows in memory named by `table`, if any.

        `staged` is for staged.cuh, and `finished` for finishers.cuh.
        """
        lines, map_of = _lines(a), _ragged_map if ragged_sum else _map
        left = [map_of(lines)] if table is None else [lines, lines.stride(0), table, lines.shape[1]]
        maps = [map_of(_lines(b)) for b in bs] + ([] if staged is None else [_map(_lines(staged))])
        macros = {"PAIRED": 0, name.upper(): 1} | {key: value for key, value in macros.items() if value is not None}
        finishers = 0 if not finished else 3 if table is None else 4
        shared = 210 if finished else 193 if staged is None else 225
        self.kernels.run(
            name, target().sm_count // self.cluster * self.cluster, *left, *maps, *args,
            threads=512 if finishers == 4 else 384, shared=shared * 1024, ELEMENT=a.dtype, CLUSTER=self.cluster,
            A_FLIPPED=_is_flipped(a), B_FLIPPED=_is_flipped(bs[0]), GATHER=table is not None, FINISHERS=finishers,
            **macros,
        )  # fmt: skip

    def rows(
        self, a: Tensor, b: Tensor, out: Tensor, ends: Tensor, bias: Tensor | None = None, places: Tensor | None = None
    ) -> None:
        """As `grouped_rows`, for `a` and `out` with adjacent columns."""
        arguments = (out, bias, places, ends, len(ends), *a.shape, out.shape[1])
        macros = {"OFFSET": ends.dtype, "BIAS": _dtype(bias), "SCATTER": places is not None}
        self.run("grouped_rows", a, None, [b.mT], *arguments, finished=True, **macros)

    def sums(self, a: Tensor, b: Tensor, out: Tensor, ends: Tensor, table: Tensor | None = None) -> None:
        """out[group] = a[rows].T @ b[rows], or with a table a[table[rows]], for operands with adjacent columns."""
        order = scratch(len(ends), dtype=torch.int32)
        run_triton(_order_groups, cdiv(len(ends), 8), ends, order, len(ends), BLOCK=8)
        self.run(
            "grouped_sums", a.T, table, [b.T], ends, order, len(ends), len(b), *out.shape[1:],
            staged=out, ragged_sum=True, OFFSET=ends.dtype, TRANSPOSED=_is_flipped(out),
        )  # fmt: skip

    def gate_forward(
        self, input: Tensor, weights: list[Tensor], saved: list[Tensor], hidden: Tensor, gate: Gate,
        routes: Routes | None = None, bias: Tensor | None = None,
    ) -> None:  # fmt: skip
        """`weights` and `saved` are the gate's and the up values', or twice the same if they are interleaved."""
        ends, pairs, tokens = routes or (None, None, None)
        sizes = (1 if ends is None else len(ends), len(hidden), input.shape[1], hidden.shape[1], saved[0].stride(0))
        self.run(
            "gate_forward", input, tokens, weights, *saved, hidden, bias, pairs, ends, *sizes, gate.alpha, gate.limit,
            ACTIVATION=gate.activation, INTERLEAVED=gate.interleaved, PAIRED=not gate.interleaved, BIAS=_dtype(bias),
            SORTED=pairs is not None, finished=True,
        )  # fmt: skip

    def gate_backward(
        self, grad: Tensor, down: Tensor, saved: list[Tensor], slopes: list[Any], hidden: Tensor | None, gate: Gate,
        routes: Routes | None = None, weights: Tensor | None = None, shares: Tensor | None = None,
    ) -> None:  # fmt: skip
        """`slopes` take the gradients of `saved`, and have its strides. `routes` and `weights` come together."""
        ends, pairs, tokens = routes or (None, None, None)
        sizes = (1 if ends is None else len(ends), len(saved[0]), *down.shape[-2:], saved[0].stride(0))
        self.run(
            "gate_backward", grad, tokens, [down.mT], *saved, *slopes, hidden, weights, shares, pairs, ends, *sizes,
            gate.alpha, gate.limit, ACTIVATION=gate.activation, INTERLEAVED=gate.interleaved,
            WEIGHT=_dtype(weights) or grad.dtype, SORTED=pairs is not None, finished=True,
        )  # fmt: skip


def _dtype(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.dtype
