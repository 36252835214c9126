"""The arguments of Hopper's CUDA attention kernels, as common.cuh takes them."""

from typing import Any

from torch import Tensor

from generated._shared.attention.dropout import Dropout
from justgoal_kernels.launch import cdiv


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


def dropout_fields(dropout: Dropout | None, holds_keys: bool) -> tuple[Any, ...]:
    """The `DROPOUT_PARAMETERS` of dropout.cuh."""
    if dropout is None:
        return ()
    return (dropout.key_seeds, dropout.query_seeds, *dropout[2:]) if holds_keys else tuple(dropout)
