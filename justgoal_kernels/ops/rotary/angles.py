"""What the rotary ops share: the rotation itself, their checks and layouts."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.specs.cases import Draw
from ..common import compute_dtype, integer, require_floating, require_tensor, unsupported_dtype

CLASSES = {"any": "head dimensions of up to 1,024, with any rotary_dim, pairing and width of cos"}


def turning(cos: Any, rotary_dim: Any) -> int:
    if rotary_dim is not None:
        return integer("rotary_dim", rotary_dim)
    require_tensor("cos", cos)
    return cos.shape[-1] if cos.ndim else 0


def _per_channel(table: Tensor, a: Any, dtype: torch.dtype) -> Tensor:
    if table.shape[-1] != a.rotary_dim:
        table = table.repeat_interleave(2, -1) if a.interleaved else torch.cat([table, table], -1)
    return table.to(dtype).unsqueeze(-3)


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


def rotate(tensor: Tensor, a: Any, transposed: bool = False) -> Tensor:
    """Turns by a.cos and a.sin, without rounding. The transposed map carries gradients back."""
    x = tensor.to(compute_dtype(tensor))
    cos, sin = _per_channel(a.cos, a, x.dtype), _per_channel(a.sin, a, x.dtype)
    whole = a.rotary_dim == x.shape[-1]
    front = x if whole else x[..., : a.rotary_dim]
    if transposed:
        front = front * cos - _quarter_turn(front * sin, a.interleaved)
    else:
        front = front * cos + _quarter_turn(front, a.interleaved) * sin
    return front if whole else torch.cat([front, x[..., a.rotary_dim :]], -1)


def check(a: Any) -> None:
    require_floating(a, "q", "k", "cos", "sin")
    if a.cos.ndim not in (2, 3) or a.cos.shape != a.sin.shape:
        shapes = f"{list(a.cos.shape)} and {list(a.sin.shape)}"
        raise ValueError(f"cos and sin must both be [B or 1, S, width] or [S, width], not {shapes}")
    if a.rotary_dim % 2 or a.rotary_dim < 0 or a.rotary_dim not in (a.cos.shape[-1], 2 * a.cos.shape[-1]):
        width = a.cos.shape[-1]
        raise ValueError(f"rotary_dim must be even, and once or twice the width of cos ({width}), not {a.rotary_dim}")
    for name, tensor in (("q", a.q), ("k", a.k)):
        if tensor.ndim != 4:
            raise ValueError(f"{name} must be [B, H, S, D], but its shape is {list(tensor.shape)}")
        if tensor.shape[3] < a.rotary_dim:
            raise ValueError(f"rotary_dim is {a.rotary_dim}, but {name} has only {tensor.shape[3]} channels")
        if any(size not in (1, own) for size, own in zip(a.cos.shape[-2::-1], tensor.shape[2::-2], strict=False)):
            raise ValueError(f"cos has shape {list(a.cos.shape)}, which does not fit {name}'s {list(tensor.shape)}")


def classify(q: Tensor, k: Tensor, a: Any, *others: Tensor | None) -> str:
    if reason := unsupported_dtype(q, k, a.cos, a.sin, *others):
        return reason
    if (q.shape[0], *q.shape[2:]) != (k.shape[0], *k.shape[2:]):
        return "kernels take q and k that differ only in their number of heads"
    if q.shape[3] > 1024 or max(q.numel(), k.numel()) // q.shape[3] >= 2**30:
        return "kernels take head dimensions of up to 1,024, and fewer than 2**30 rows"
    return "any"


def _heads(tensor: Tensor) -> Tensor | None:
    """Adjacent channels. Rows are 16-byte aligned whenever their width allows it."""
    steps = [step for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    aligned = tensor.shape[-1] * tensor.itemsize % 16 != 0 or all(step * tensor.itemsize % 16 == 0 for step in steps)
    return tensor if aligned and (tensor.stride(-1) == 1 or tensor.shape[-1] == 1) else None


def _table(tensor: Tensor) -> Tensor | None:
    return _heads(tensor if tensor.ndim == 3 else tensor[None])


LAYOUTS = {"cos": _table, "sin": _table}
LAYOUTS |= {prefix + name: _heads for name in ("q", "k", "q_out", "k_out") for prefix in ("", "grad_")}


def draw_operands(
    draw: Draw,
    batch: int,
    length: int,
    heads: int = 32,
    key_heads: int = 8,
    dim: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    per_pair: bool = False,
    per_sample: bool = False,
    angles: torch.dtype | None = None,
    repeated: bool = False,
) -> tuple[Any, ...]:
    """q, k, cos, sin, rotary_dim and interleaved. Partners share their angle only if `repeated`, as in models."""
    rotary_dim = rotary_dim or dim
    q, k = (draw.data((batch, count, length, dim), dtype) for count in (heads, key_heads))
    width = rotary_dim // 2 if per_pair or repeated else rotary_dim
    turns = draw.normal((batch if per_sample else 1, length, width), torch.float32, std=3.0).repeat(1, 1, 1 + repeated)
    return q, k, turns.cos().to(angles or dtype), turns.sin().to(angles or dtype), rotary_dim, interleaved
