"""Attention forward, with an online softmax: kernel_forward.py, in the tile sizes of tilings.py.

With packed documents a second launch follows, which recomputes the tiles that another document's NaN has reached.
"""

from torch import Tensor

from generated._shared.attention.kernel_forward import AttentionForward
from generated._shared.attention.repair import new_nan_flag
from generated._shared.attention.tiles import Visibility
from generated._shared.attention.tilings import forward_tiling


def supports() -> str | None:
    return None


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    sinks: Tensor | None,
    document_ids: Tensor | None,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    scale: float,
    left: int,
    right: int,
    bottom_right: bool,
    softcap: float,
    output: Tensor,
    lse: Tensor,
) -> None:
    visibility = Visibility(left, right, bottom_right, document_ids, cu_seq_q, cu_seq_k)
    nan_flag = new_nan_flag(document_ids, cu_seq_q)
    spans = visibility.query_spans(query.shape[2], key.shape[2])
    call = AttentionForward(query, key, value, attn_mask, sinks, spans, scale, softcap, output, lse, nan_flag)
    call.run(forward_tiling(query, value, attn_mask, visibility, softcap))
    call.repair()
