"""Attention forward, with an online softmax: the tile sizes for kernel_forward.py.

With packed documents a second launch follows, which recomputes the tiles that another document's NaN has reached.
"""

from torch import Tensor

from generated._shared.heads.tiles import padded
from generated.attention.portable.kernel_forward import AttentionForward
from generated.attention.portable.masks import is_additive
from generated.attention.portable.repair import new_nan_flag
from generated.attention.portable.tiles import Tiling, is_hopper, row_spans

# By tile width. Triton keeps a block's warps in step, so on Hopper the softmax overlaps
# the GEMMs only where two blocks share an SM.
HOPPER = {
    64: Tiling(rows=64, step=64, warps=4, stages=3),
    128: Tiling(rows=128, step=64, warps=4, stages=2),
    256: Tiling(rows=128, step=64, warps=8, stages=2),
    512: Tiling(rows=64, step=32, warps=8, stages=2),
}
HOPPER_EXTRAS = HOPPER | {128: Tiling(rows=64, step=64, warps=4, stages=3)}
HOPPER_ADDITIVE = HOPPER | {
    128: Tiling(rows=64, step=64, warps=4, stages=2),
    256: Tiling(rows=128, step=32, warps=8, stages=3),
}
SMALL = {
    64: Tiling(rows=128, step=64, warps=4, stages=2),
    128: Tiling(rows=128, step=64, warps=8, stages=2),
    256: Tiling(rows=64, step=32, warps=4, stages=2),
    512: Tiling(rows=32, step=16, warps=8, stages=2),
}  # within 99 KiB
SMALL_ADDITIVE = SMALL | {128: Tiling(rows=64, step=32, warps=4, stages=2)}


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
    extras = left >= 0 or softcap or document_ids is not None or cu_seq_q is not None or attn_mask is not None
    table = (HOPPER_EXTRAS if extras else HOPPER) if is_hopper() else SMALL
    if is_additive(attn_mask):
        table = HOPPER_ADDITIVE if is_hopper() else SMALL_ADDITIVE
    nan_flag = new_nan_flag(document_ids, cu_seq_q)
    length, key_length = query.shape[2], key.shape[2]
    spans = row_spans(length, key_length, left, right, bottom_right, document_ids, cu_seq_q, cu_seq_k)
    call = AttentionForward(query, key, value, attn_mask, sinks, spans, scale, softcap, output, lse, nan_flag)
    call.run(table[max(padded(query.shape[3]), padded(value.shape[3]), 64)])
    call.repair()
