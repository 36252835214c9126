"""The tiles that the delta rule's kernels move: 64 tokens of one head, and blocks of scratch.

A *matrix* is a tuple: a TMA descriptor alone, or a tensor with its row stride. A chunk is given by `at`, which is
(its sequence, its place in it, its first token among all B * S, its number of tokens).

Head dimensions are run-time values, so that all of them run the same tiles. The assembler in Triton 3.6 gets the
descriptors of some Hopper products wrong, depending on the code around them, so few variants are safer than many.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.arithmetic import FAR
from generated._shared.recurrent.sequences import slot_span
from justgoal_kernels.launch import tiles

CHUNK = tl.constexpr(64)
KEYS = tl.constexpr(128)  # K is padded to this
VALUES = tl.constexpr(64)  # V goes in blocks of this


def token_matrix(tensor: Tensor, columns: int = 0) -> tuple[Any, ...]:
    """A [B, S, H, D] tensor. With `columns` it goes through TMA if it can, which does not know where documents end."""
    descriptor = tiles(tensor.transpose(1, 2), (1, 1, CHUNK.value, columns)) if columns else None
    return (descriptor,) if descriptor else (tensor, tensor.stride(1))


def block_matrix(tensor: Tensor, columns: int = 0) -> tuple[Any, ...]:
    """A contiguous tensor as blocks of 64 rows, which with `columns` go through TMA if they can."""
    descriptor = tiles(tensor.view(-1, CHUNK.value, tensor.shape[-1]), (1, CHUNK.value, columns)) if columns else None
    return (descriptor,) if descriptor else (tensor, tensor.shape[-1])


@triton.jit
def find_chunk(index, offsets, count, length, heads):
    """For an index into slots x heads: the head, and `at`. An unused slot has no tokens."""
    sequence, start, size, first = slot_span(index // heads, offsets, count, length, CHUNK)
    return index % heads, (sequence, first, start + first, size - first)


@triton.jit
def unless_fed(at, fed):
    """A chunk that reads as zeros if `fed` is 0."""
    return at[0], tl.where(fed == 0, FAR, at[1]), at[2], at[3] * fed


@triton.jit
def _chunk_addresses(matrix, at, head, first, dim, COLUMNS: tl.constexpr):
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (rows < at[3]) & (first + columns < dim)
    return matrix[0] + (at[2] * matrix[1] + head * dim + first) + (rows * matrix[1] + columns), inside


@triton.jit
def load_chunk(matrix, at, head, first, dim, COLUMNS: tl.constexpr):
    """[CHUNK, COLUMNS] of one head from the channel `first` on, with zeros past the sequence and past dim."""
    if len(matrix) == 1:
        tile = matrix[0].load([at[0], head, at[1], first]).reshape(CHUNK, COLUMNS)
    else:
        pointers, inside = _chunk_addresses(matrix, at, head, first, dim, COLUMNS)
        tile = tl.load(pointers, inside, 0.0)
    return tile


@triton.jit
def store_chunk(matrix, at, head, first, tile, dim):
    if len(matrix) == 1:
        matrix[0].store([at[0], head, at[1], first], tile.to(matrix[0].dtype).reshape(1, 1, CHUNK, tile.shape[1]))
    else:
        pointers, inside = _chunk_addresses(matrix, at, head, first, dim, tile.shape[1])
        tl.store(pointers, tile.to(matrix[0].dtype.element_ty), inside)


@triton.jit
def as_product(tile):
    """The tile in float32, by way of the tensor cores. It waits in shared memory, and arrives in their layout."""
    place = tl.arange(0, CHUNK)
    return tl.dot(tl.where(place[:, None] == place[None, :], 1.0, 0.0).to(tile.dtype), tile)


@triton.jit
def _block_addresses(matrix, index, first, COLUMNS: tl.constexpr):
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, COLUMNS)[None, :]
    return matrix[0] + (tl.cast(index, tl.int64) * CHUNK * matrix[1] + first) + (rows * matrix[1] + columns)


@triton.jit
def load_block(matrix, index, first=0, COLUMNS: tl.constexpr = CHUNK):
    if len(matrix) == 1:
        tile = matrix[0].load([index, 0, first]).reshape(CHUNK, COLUMNS)
    else:
        tile = tl.load(_block_addresses(matrix, index, first, COLUMNS))
    return tile


@triton.jit
def store_block(matrix, index, tile):
    if len(matrix) == 1:
        matrix[0].store([index, 0, 0], tile.to(matrix[0].dtype).reshape(1, CHUNK, tile.shape[1]))
    else:
        tl.store(_block_addresses(matrix, index, 0, tile.shape[1]), tile.to(matrix[0].dtype.element_ty))


@triton.jit
def load_per_token(vector, at, head, heads):
    """A chunk of a contiguous [B, S, HV] tensor."""
    place = tl.arange(0, CHUNK)
    return tl.load(vector + (at[2] * heads + head) + place * heads, place < at[3], 0.0).to(tl.float32)


@triton.jit
def store_per_token(vector, at, head, heads, values):
    place = tl.arange(0, CHUNK)
    tl.store(vector + (at[2] * heads + head) + place * heads, values, place < at[3])
