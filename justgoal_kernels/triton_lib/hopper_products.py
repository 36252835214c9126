"""Launches the CUDA kernels on csrc/products.cuh. A candidate's `.cu` file includes the headers that hold them."""

from typing import Any, NamedTuple

from torch import Tensor

from justgoal_kernels.launch import CudaFile, target, tiles

from .experts import Gate, Routes


def _map(lines: Tensor) -> Any:
    """Of one matrix or a stack, as it lies in memory. The stride of an axis of one can be anything."""
    shape, strides = (1, *lines.shape)[-3:], (0, *lines.stride())[-3:]
    outer = [step if size > 1 else 8 for size, step in zip(shape[:2], strides, strict=False)]
    return tiles(lines.as_strided(shape, (*outer, strides[2])), (1, 64, 64))


def _is_flipped(matrices: Tensor) -> bool:
    return matrices.stride(-1) != 1


def _lines(matrices: Tensor) -> Tensor:
    return matrices.mT if _is_flipped(matrices) else matrices


def suits_core(*operands: Tensor) -> bool:
    """Whether each has lines of whole 16-byte chunks, in either orientation."""
    return all(_lines(each).shape[-1] % 8 == 0 and _map(_lines(each)) for each in operands)


class Core(NamedTuple):
    kernels: CudaFile
    width: int  # TILE_WIDTH
    cluster: int

    def run(self, name: str, a: Tensor, table: Tensor | None, bs: list[Tensor], *args: Any, **macros: Any) -> None:
        """a @ b.mT for each of `bs`, with a's rows in memory named by `table`, if any."""
        lines = _lines(a)
        left = [_map(lines)] if table is None else [lines, lines.stride(0), table, lines.shape[1]]
        macros = {"PAIRED": 0, name.upper(): 1} | {key: value for key, value in macros.items() if value is not None}
        self.kernels.run(
            name, target().sm_count // self.cluster * self.cluster, *left, *(_map(_lines(b)) for b in bs), *args,
            threads=384, shared=193 * 1024, ELEMENT=a.dtype, TILE_WIDTH=self.width, CLUSTER=self.cluster,
            A_FLIPPED=_is_flipped(a), B_FLIPPED=_is_flipped(bs[0]), GATHER=table is not None, **macros,
        )  # fmt: skip

    def rows(
        self, a: Tensor, b: Tensor, out: Tensor, ends: Tensor, bias: Tensor | None = None, places: Tensor | None = None
    ) -> None:
        """As `grouped_rows`, for `a` and `out` with adjacent columns."""
        arguments = (out, bias, places, ends, len(ends), *a.shape, out.shape[1])
        macros = {"OFFSET": ends.dtype, "BIAS": _dtype(bias), "SCATTER": places is not None}
        self.run("grouped_rows", a, None, [b.mT], *arguments, **macros)

    def sums(self, a: Tensor, b: Tensor, out: Tensor, ends: Tensor, table: Tensor | None = None) -> None:
        """out[group] = a[rows].T @ b[rows], or with a table a[table[rows]], for operands with adjacent columns."""
        if table is None and _is_flipped(out):  # which is slower to store
            a, b, out = b, a, out.mT
        arguments = (out, ends, len(ends), len(b), *out.shape[1:])
        self.run("grouped_sums", a.T, table, [b.T], *arguments, OFFSET=ends.dtype, TRANSPOSED=_is_flipped(out))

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
        )  # fmt: skip

    def gate_backward(
        self, grad: Tensor, down: Tensor, saved: list[Tensor], slopes: list[Any], hidden: Tensor | None, gate: Gate,
        routes: Routes | None = None, weights: Tensor | None = None, shares: Tensor | None = None,
    ) -> None:  # fmt: skip
        """`slopes` take the gradients of `saved`, and have its strides."""
        ends, pairs, tokens = routes or (None, None, None)
        sizes = (1 if ends is None else len(ends), len(saved[0]), *down.shape[-2:], saved[0].stride(0))
        self.run(
            "gate_backward", grad, tokens, [down.mT], *saved, *slopes, hidden, weights, shares, pairs, ends, *sizes,
            gate.alpha, gate.limit, ACTIVATION=gate.activation, INTERLEAVED=gate.interleaved,
            WEIGHT=_dtype(weights) or grad.dtype,
        )  # fmt: skip


def _dtype(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.dtype
