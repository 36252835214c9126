"""Attention forward with an attn_mask alone: kernel_forward.py, which reads a dense additive one as a tiled bias."""

from torch import Tensor

from generated._shared.attention.kernel_forward import AttentionForward
from generated._shared.attention.tiles import Visibility
from generated._shared.attention.tilings import forward_tiling, is_tiled_bias


def supports() -> str | None:
    return None


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    scale: float,
    right: int,
    output: Tensor,
    lse: Tensor,
) -> None:
    visibility, tiled = Visibility(-1, right, False, None), is_tiled_bias(query, value, attn_mask)
    spans = visibility.query_spans(query.shape[2], key.shape[2])
    call = AttentionForward(query, key, value, attn_mask, None, spans, scale, 0.0, output, lse, None, None, tiled)
    call.run(forward_tiling(query, value, attn_mask, visibility, 0.0, tiled))
