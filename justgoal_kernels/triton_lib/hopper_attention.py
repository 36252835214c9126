"""The arguments of Hopper's CUDA attention kernels, as csrc/attention.cuh takes them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import cdiv, run_triton, scratch, tiles

from .attention import load_rows, matrices, padded, store_rows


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
        _add_heads, batch * heads * cdiv(length, rows),
        matrices(source, rows, tma=False), matrices(to, rows, tma=False),
        heads, length, source.shape[1] // heads, rows, dim, padded(dim),
    )  # fmt: skip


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


def panel_width(tensor: Tensor) -> int:
    """The columns of a `Tile` that holds the tensor's rows."""
    return 64 * cdiv(tensor.shape[3], 64)


def query_sections(query: Tensor, key: Tensor, value: Tensor) -> list[int]:
    """A `Schedule`'s sections for tasks that hold queries: about 6 MiB of keys and values, and 20 in the last."""
    head_bytes = key.shape[2] * (panel_width(key) + panel_width(value)) * key.itemsize
    return [query.shape[1] // key.shape[1] * max(1, (mib << 20) // head_bytes) for mib in (6, 20)]


def mask_fields(spans: tuple[Any, ...]) -> tuple[Any, ...]:
    """The first three fields of a `Mask`, from `row_spans`."""
    return (spans[0], 0, 0) if len(spans) == 1 else (None, *spans)
