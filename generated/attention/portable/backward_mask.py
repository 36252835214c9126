"""Attention backward with an attn_mask alone: kernel_backward.py, which reads a dense additive one as a tiled bias."""

from torch import Tensor

from generated._shared.attention.kernel_backward import AttentionBackward, Gradients
from generated._shared.attention.tiles import Visibility
from generated._shared.attention.tilings import backward_tilings, is_tiled_bias


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
    grad_lse: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    output: Tensor,
    lse: Tensor,
    scale: float,
    right: int,
    grad_query: Tensor | None,
    grad_key: Tensor | None,
    grad_value: Tensor | None,
) -> None:
    visibility, tiled = Visibility(-1, right, False, None), is_tiled_bias(query, value, attn_mask)
    call = AttentionBackward(
        grad_output, grad_lse, query, key, value, attn_mask, None, output, lse, scale, 0.0, None, None, tiled
    )
    tilings = backward_tilings(query, value, attn_mask, visibility, tiled)
    call.run(tilings, visibility, None, Gradients(grad_query, grad_key, grad_value, None))
