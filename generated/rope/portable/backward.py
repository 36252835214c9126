"""The backward of the rotary embedding: the forward's kernel, with the transposed rotation."""

from torch import Tensor

from generated._shared.rotary.rotation import apply_rotary_qk

TILE = 1024
WARPS = 2


def supports() -> str | None:
    return None


def launch(
    grad_q_out: Tensor | None,
    grad_k_out: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    rotary_dim: int,
    interleaved: bool,
    grad_q: Tensor | None,
    grad_k: Tensor | None,
) -> None:
    apply_rotary_qk((grad_q_out, grad_k_out), (grad_q, grad_k), True, WARPS, cos, sin, rotary_dim, interleaved, TILE)
