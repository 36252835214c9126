"""Attention backward with dropout: attention's own Triton kernels, each of which makes the mask again."""

from torch import Tensor

from generated._shared.attention.dropout import dropout_of
from generated._shared.attention.kernel_backward import AttentionBackward, Gradients
from generated._shared.attention.repair import new_nan_flag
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
    sinks: Tensor | None,
    document_ids: Tensor | None,
    seeds: Tensor,
    output: Tensor,
    lse: Tensor,
    scale: float,
    left: int,
    right: int,
    bottom_right: bool,
    softcap: float,
    dropout_p: float,
    grad_query: Tensor | None,
    grad_key: Tensor | None,
    grad_value: Tensor | None,
    grad_sinks: Tensor | None,
) -> None:
    visibility, tiled = Visibility(left, right, bottom_right, document_ids), is_tiled_bias(query, value, attn_mask)
    nan_flag, dropout = new_nan_flag(document_ids, None), dropout_of(query, seeds, dropout_p)
    call = AttentionBackward(
        grad_output, grad_lse, query, key, value, attn_mask, None, output, lse, scale, softcap, nan_flag, dropout, tiled
    )
    tilings = backward_tilings(query, value, attn_mask, visibility, tiled)
    call.run(tilings, visibility, sinks, Gradients(grad_query, grad_key, grad_value, grad_sinks))
