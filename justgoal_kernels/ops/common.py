"""Small pieces that op definitions share."""

import numbers
from typing import Any

import torch
from torch import Tensor

HALF = (torch.bfloat16, torch.float16)
KERNEL_DTYPES = (*HALF, torch.float32)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.itemsize < 4 else tensor.dtype


def total_bytes(*tensors: Tensor | None) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors if tensor is not None)


def number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, (numbers.Real, torch.SymInt, torch.SymFloat, Tensor)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return torch.sym_float(value)  # type: ignore[return-value]


def integer(name: str, value: Any) -> int:
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    if not isinstance(value, (numbers.Integral, Tensor)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return int(value)


def rows(tensor: Tensor) -> Tensor | None:
    """The layout [rows, width] with adjacent columns. Rows are 16-byte aligned whenever their width allows it."""
    width = tensor.shape[-1]
    if tensor.is_contiguous():
        return tensor.as_strided((tensor.numel() // width, width), (width, 1))
    try:
        matrix = tensor.view(-1, width)
    except RuntimeError:
        return None
    aligned = matrix.stride(0) * tensor.itemsize % 16 == 0 or width * tensor.itemsize % 16 != 0
    return matrix if matrix.stride(1) == 1 and aligned else None
