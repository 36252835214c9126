"""Attention forward with dropout: attention's own Triton kernel, which drops weights after it has summed them."""

from torch import Tensor

from generated._shared.attention.dropout import dropout_of
from generated._shared.attention.kernel_forward import AttentionForward
from generated._shared.attention.repair import new_nan_flag
from generated._shared.attention.tiles import Visibility
from generated._shared.attention.tilings import forward_tiling, is_tiled_bias


def supports() -> str | None:
    return None


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    sinks: Tensor | None,
    document_ids: Tensor | None,
    seeds: Tensor,
    scale: float,
    left: int,
    right: int,
    bottom_right: bool,
    softcap: float,
    dropout_p: float,
    output: Tensor,
    lse: Tensor,
) -> None:
    visibility, tiled = Visibility(left, right, bottom_right, document_ids), is_tiled_bias(query, value, attn_mask)
    nan_flag, dropout = new_nan_flag(document_ids, None), dropout_of(query, seeds, dropout_p)
    spans = visibility.query_spans(query.shape[2], key.shape[2])
    call = AttentionForward(
        query, key, value, attn_mask, sinks, spans, scale, softcap, output, lse, nan_flag, dropout, tiled
    )
    call.run(forward_tiling(query, value, attn_mask, visibility, softcap, tiled))
    call.repair()
