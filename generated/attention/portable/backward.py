"""Attention backward, in a query pass and a KV pass: the tile sizes for kernel_backward.py.

With packed documents both are launched again, and recompute the tiles that another document's NaN has reached.
"""

from torch import Tensor

from generated._shared.heads.tiles import padded
from generated.attention.portable.kernel_backward import AttentionBackward
from generated.attention.portable.masks import is_additive
from generated.attention.portable.repair import new_nan_flag
from generated.attention.portable.tiles import Tiling, is_hopper, row_spans

# By tile width: the query pass, then the KV pass. With a third
# entry, the value gradient has a pass of its own, since both accumulators would not fit in registers.
HOPPER = {
    64: [Tiling(rows=64, step=64, warps=4, stages=3), Tiling(rows=64, step=64, warps=4, stages=3)],
    128: [Tiling(rows=128, step=64, warps=8, stages=3), Tiling(rows=64, step=64, warps=4, stages=2)],
    256: [
        Tiling(rows=128, step=32, warps=8, stages=3),
        Tiling(rows=128, step=32, warps=8, stages=3),
        Tiling(rows=128, step=32, warps=8, stages=4),
    ],
    512: [
        Tiling(rows=64, step=32, warps=8, stages=1),
        Tiling(rows=64, step=32, warps=8, stages=1),
        Tiling(rows=64, step=32, warps=8, stages=2),
    ],
}
HOPPER_EXTRAS = HOPPER | {
    128: [Tiling(rows=64, step=64, warps=4, stages=2), Tiling(rows=128, step=64, warps=8, stages=3)]
}
HOPPER_ADDITIVE = HOPPER | {
    64: [Tiling(rows=64, step=32, warps=4, stages=4), Tiling(rows=64, step=64, warps=4, stages=2)],
    128: [Tiling(rows=128, step=64, warps=8, stages=2), Tiling(rows=128, step=32, warps=8, stages=3)],
    256: [Tiling(rows=128, step=32, warps=8, stages=2)] * 3,
}
HOPPER_FEW = [
    Tiling(rows=16, step=64, warps=4, stages=4),
    Tiling(rows=64, step=16, warps=4, stages=3),
]  # up to 16 queries against more keys, at widths up to 128
SMALL = {  # within 99 KiB
    64: [Tiling(rows=64, step=64, warps=4, stages=2), Tiling(rows=64, step=32, warps=4, stages=2)],
    128: [Tiling(rows=64, step=32, warps=4, stages=2), Tiling(rows=64, step=32, warps=4, stages=2)],
    256: [
        Tiling(rows=64, step=16, warps=4, stages=2),
        Tiling(rows=64, step=16, warps=4, stages=2),
        Tiling(rows=64, step=32, warps=4, stages=2),
    ],
    512: [
        Tiling(rows=16, step=16, warps=4, stages=1),
        Tiling(rows=16, step=16, warps=4, stages=1),
        Tiling(rows=16, step=16, warps=4, stages=1),
    ],
}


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
    length, key_length = query.shape[2], key.shape[2]
    extras = left >= 0 or document_ids is not None or cu_seq_q is not None or attn_mask is not None
    table = (HOPPER_EXTRAS if extras else HOPPER) if is_hopper() else SMALL
    if is_additive(attn_mask) and is_hopper():
        table = HOPPER_ADDITIVE
    width = max(padded(query.shape[3]), padded(value.shape[3]), 64)
    few = is_hopper() and length <= 16 < key_length and width <= 128 and cu_seq_q is None
    query_tiling, *key_tilings = HOPPER_FEW if few else table[width]

    nan_flag = new_nan_flag(document_ids, cu_seq_q)
    call = AttentionBackward(
        grad_output, grad_lse, query, key, value, attn_mask, cu_seq_q, output, lse, scale, softcap, nan_flag
    )
    query_spans = row_spans(length, key_length, left, right, bottom_right, document_ids, cu_seq_q, cu_seq_k)
    call.query_pass(query_tiling, query_spans, grad_query)
    if grad_sinks is not None:
        call.sink_pass(sinks, grad_sinks)
    key_spans = None
    if grad_key is not None:
        key_spans = row_spans(key_length, length, right, left, bottom_right, document_ids, cu_seq_k, cu_seq_q)
        passes = [(grad_key, grad_value)] if len(key_tilings) == 1 else [(grad_key, None), (None, grad_value)]
        for tiling, grads in zip(key_tilings, passes, strict=True):
            call.key_pass(tiling, key_spans, *grads)
    call.repair(query_spans, key_spans, grad_query, grad_key, grad_value)
