"""Attention backward, in a query pass and a KV pass: kernel_backward.py, in the tile sizes of tilings.py.

With packed documents both are launched again, and recompute the tiles that another document's NaN has reached.
"""

from torch import Tensor

from generated._shared.attention.kernel_backward import AttentionBackward, Gradients
from generated._shared.attention.repair import new_nan_flag
from generated._shared.attention.tiles import Visibility
from generated._shared.attention.tilings import backward_tilings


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
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    output: Tensor,
    lse: Tensor,
    scale: float,
    left: int,
    right: int,
    bottom_right: bool,
    softcap: float,
    grad_query: Tensor | None,
    grad_key: Tensor | None,
    grad_value: Tensor | None,
    grad_sinks: Tensor | None,
) -> None:
    visibility = Visibility(left, right, bottom_right, document_ids, cu_seq_q, cu_seq_k)
    nan_flag = new_nan_flag(document_ids, cu_seq_q)
    call = AttentionBackward(
        grad_output, grad_lse, query, key, value, attn_mask, cu_seq_q, output, lse, scale, softcap, nan_flag
    )
    grads = Gradients(grad_query, grad_key, grad_value, grad_sinks)
    call.run(backward_tilings(query, value, attn_mask, visibility), visibility, sinks, grads)
