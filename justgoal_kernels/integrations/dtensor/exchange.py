"""A differentiable all-to-all of tensors of any shapes.

DTensor's own move from one sharded axis to another cannot send a piece to several ranks, as grouped heads need, and on
the CPU it gathers the whole tensor.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import all_to_all
from .split import arrived


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, shapes: Sequence[Sequence[int]], *pieces: Tensor) -> Any:
        ctx.group, ctx.shapes = group, [piece.shape for piece in pieces]
        sent, expected = [piece.numel() for piece in pieces], [math.prod(shape) for shape in shapes]
        packed = pieces[0].new_empty(sum(sent))
        for place, piece in zip(packed.split(sent), pieces, strict=True):
            place.view(piece.shape).copy_(piece)
        received = arrived(all_to_all(packed, expected, sent, group))
        return tuple(flat.view(shape) for flat, shape in zip(received.split(expected), shapes, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *_AllToAll.apply(ctx.group, ctx.shapes, *grads)


def exchange(pieces: Sequence[Tensor], dim: int, sizes: Sequence[int], group: Any) -> Tensor:
    """Sends each rank of the group its piece, and joins what arrives along `dim`.

    The piece from rank `r` has `sizes[r]` along `dim`, and otherwise the shape of the one that this rank keeps.
    """
    kept = pieces[group.rank()]
    dim %= kept.ndim
    shapes = [(*kept.shape[:dim], size, *kept.shape[dim + 1 :]) for size in sizes]
    return torch.cat(_AllToAll.apply(group, shapes, *pieces), dim)
