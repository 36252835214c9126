"""A plan: all that one call does on the GPU, as plain data that can cross a process boundary as JSON.

Buffers are numbered: the spec's tensor inputs, then its outputs, then scratch.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypedDict

import torch

from ..compilers.cache import Binary


class View(NamedTuple):
    """A tensor as a kernel sees it: a window on one buffer."""

    buffer: int
    offset: int  # in elements
    shape: Sequence[int]
    stride: Sequence[int]
    dtype: str

    @property
    def itemsize(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)


class Tiles(NamedTuple):
    """A view that the kernel reads through the tensor memory accelerator, one block at a time."""

    view: View
    block: Sequence[int]


@dataclass(frozen=True)
class Number:
    """Stands for one of a spec's `Varying` numbers."""

    index: int
    integer: bool = False

    @property
    def param(self) -> "Param":
        return ("integer" if self.integer else "number", self.index)


# One kernel parameter: ("pointer", buffer, bytes), ("map", view, box, swizzle), ("number", index) for a varying float,
# ("integer", index) for a varying integer, or a `struct` code and a value.
Param = Sequence[Any]


class Step(TypedDict):
    binary: str  # its key in the compile cache
    name: str
    grid: Sequence[int]
    threads: int
    shared: int
    overlap: bool
    params: list[Param]


class Product(NamedTuple):
    """A plain matrix product for cuBLAS: out = a @ b, or out += a @ b."""

    a: View
    b: View
    out: View
    accumulate: bool


class Plan(TypedDict):
    inputs: int
    outputs: int
    copies: list[int]  # inputs that are first made contiguous
    updates: list[int]  # inputs that are changed in place
    numbers: int
    buffers: list[View | None]  # the outputs, then scratch
    steps: list[Step | Product]


class Program(Protocol):
    """One variant of one GPU function, with the arguments of one launch."""

    @property
    def key(self) -> str: ...

    def code(self) -> list[str]:
        """All that decides what the function does on a given toolchain, without names and line numbers."""

    def build(self) -> Binary: ...

    def step(self, binary: Binary) -> Step: ...


def launches(plan: Plan) -> list[Step]:
    return [step for step in plan["steps"] if isinstance(step, dict)]


def window(buffer: torch.Tensor, view: View) -> torch.Tensor:
    return buffer.as_strided(view.shape, view.stride, buffer.storage_offset() + view.offset)


def pointer(view: View) -> Param:
    return ("pointer", view.buffer, view.offset * view.itemsize)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Takes these items of a sequence, as a tuple, several times faster than a comprehension."""
    if len(indices) == 1:
        (index,) = indices
        return lambda items: (items[index],)
    return operator.itemgetter(*indices) if indices else lambda items: ()


def aligned(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """The tensor on a 16-byte boundary, with the strides that its plan was made for."""
    if tensor is None or tensor.data_ptr() % 16 == 0:
        return tensor
    return (
        tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))
        .clone()
        .as_strided(tensor.shape, tensor.stride())
    )


def span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
