"""Rotary embedding of q and k in one launch. A program reads a few heads, and their channels' partners from L1."""

from torch import Tensor

from generated._shared.rotary.rotation import apply_rotary_qk

TILE = 1024
WARPS = 2


def supports() -> str | None:
    return None


def launch(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int, interleaved: bool, q_out: Tensor, k_out: Tensor
) -> None:
    apply_rotary_qk((q, k), (q_out, k_out), False, WARPS, cos, sin, rotary_dim, interleaved, TILE)
