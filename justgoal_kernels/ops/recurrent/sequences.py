"""The sequences of a [B, S, ...] tensor: its rows, or with `cu_seqlens` the documents packed in its one row."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.specs.cases import Draw
from ...runtime.specs.offsets import Offsets
from ..common import require_integers, rows


def sequence_count(tokens: Tensor, cu_seqlens: Tensor | None) -> int:
    return tokens.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def bounds_of(tokens: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """The N + 1 offsets of the sequences among all B * S tokens."""
    if cu_seqlens is None:
        return torch.arange(tokens.shape[0] + 1, device=tokens.device) * tokens.shape[1]
    return cu_seqlens.long().contiguous()


def check_offsets(name: str, tokens: Tensor, cu_seqlens: Tensor | None) -> None:
    if cu_seqlens is None:
        return
    require_integers("cu_seqlens", cu_seqlens)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens must hold N + 1 offsets, two or more, but its shape is {list(cu_seqlens.shape)}")
    if tokens.shape[0] != 1:
        raise ValueError(f"with cu_seqlens the batch must be one packed row, but {name} has {tokens.shape[0]}")


def declared_offsets(tokens: Tensor, cu_seqlens: Tensor | None) -> list[Offsets]:
    return [] if cu_seqlens is None else [Offsets("cu_seqlens", tokens.shape[1], "the number of tokens")]


def packed(draw: Draw, lengths: Sequence[int] | None) -> Tensor | None:
    """A case's cu_seqlens."""
    return None if lengths is None else draw.integers([0, *itertools.accumulate(lengths)], torch.int32)


def token_rows(tensor: Tensor) -> Tensor | None:
    """The layout [B, S, ...] in which each token is contiguous, and all B * S tokens have one stride."""
    batch, length, *inner = tensor.shape
    try:
        matrix = rows(tensor.view(batch, length, -1))
    except RuntimeError:
        return None
    if matrix is None:
        return None
    step, within = matrix.stride(0), torch.empty(inner, device="meta").stride()
    return matrix.as_strided(tensor.shape, (length * step, step, *within))
