"""[B, H, S, D] tensors as Hopper's CUDA kernels take them: in place if TMA can, and else through a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.heads.tiles import load_rows, matrices, padded, store_rows
from justgoal_kernels.launch import cdiv, run_triton, scratch, tiles


@triton.jit(do_not_specialize=["heads", "length", "parts"])
def _add_heads(source, to, heads, length, parts, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    n_tiles = tl.cdiv(length, ROWS)
    index, first = tl.program_id(0) // n_tiles, tl.program_id(0) % n_tiles * ROWS
    batch, head = index // heads, index % heads
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for part in range(parts):
        total += load_rows(source, batch, head * parts + part, first, length, ROWS, DIM, WIDTH).to(tl.float32)
    store_rows(to, batch, head, first, length, total, DIM)


def _copy(source: Tensor, to: Tensor) -> None:
    """Adds up adjacent heads, if `source` has more."""
    batch, heads, length, dim = to.shape
    rows = 4096 // padded(dim)
    run_triton(
        _add_heads,
        batch * heads * cdiv(length, rows),
        matrices(source, rows, tma=False),
        matrices(to, rows, tma=False),
        heads,
        length,
        source.shape[1] // heads,
        rows,
        dim,
        padded(dim),
    )


def _in_place(tensor: Tensor) -> Tensor | None:
    """The tensor, if all its rows start and end on 16-byte boundaries."""
    strides = [step if size > 1 else 8 for size, step in zip(tensor.shape[:3], tensor.stride(), strict=False)]
    fits = tensor.shape[3] % 8 == 0 and all(step > 0 and step % 8 == 0 for step in strides)
    return tensor.as_strided(tensor.shape, (*strides, 1)) if fits else None


def _spare(tensor: Tensor, parts: int = 1) -> Tensor:
    batch, heads, length, dim = tensor.shape
    return scratch(batch, heads * parts, length, 8 * cdiv(dim, 8), dtype=tensor.dtype)[..., :dim]


def readable(tensor: Tensor) -> Tensor:
    """A [B, H, S, D] tensor that TMA can read: this one, or else a copy."""
    if (view := _in_place(tensor)) is None:
        _copy(tensor, view := _spare(tensor))
    return view


@contextmanager
def writable(tensor: Tensor | None, parts: int = 1) -> Iterator[tuple[Any, ...]]:
    """The fields of an `Output`. With `parts`, it has that many heads for each of the tensor's, added up afterwards."""
    if tensor is None:
        yield None, 0, 0, 0, 0
        return
    direct = _in_place(tensor) if parts == 1 else None
    view = _spare(tensor, parts) if direct is None else direct
    yield view, *view.stride()[:3], 8 * cdiv(view.shape[3], 8)
    if direct is None:
        _copy(view, tensor)


def panels(tensor: Tensor, rows: int) -> Any:
    """The `TensorMap` for `load_rows`."""
    return tiles(tensor, (1, 1, rows, 64))
