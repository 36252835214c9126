"""The tile sizes for kernel_forward.py and kernel_backward.py."""

from torch import Tensor

from generated._shared.attention.masks import is_additive, suits_tma
from generated._shared.attention.tiles import Tiling, Visibility, is_hopper
from generated._shared.heads.tiles import padded

# By tile width. Triton keeps a block's warps in step, so on Hopper the softmax overlaps
# the GEMMs only where two blocks share an SM.
FORWARD_HOPPER = {
    64: Tiling(rows=64, step=64, warps=4, stages=3),
    128: Tiling(rows=128, step=64, warps=4, stages=2),
    256: Tiling(rows=128, step=64, warps=8, stages=2),
    512: Tiling(rows=64, step=32, warps=8, stages=2),
}
FORWARD_HOPPER_EXTRAS = FORWARD_HOPPER | {128: Tiling(rows=64, step=64, warps=4, stages=3)}
FORWARD_HOPPER_ADDITIVE = FORWARD_HOPPER | {
    128: Tiling(rows=64, step=64, warps=4, stages=2),
    256: Tiling(rows=128, step=32, warps=8, stages=3),
}
FORWARD_SMALL = {
    64: Tiling(rows=128, step=64, warps=4, stages=2),
    128: Tiling(rows=128, step=64, warps=8, stages=2),
    256: Tiling(rows=64, step=32, warps=4, stages=2),
    512: Tiling(rows=32, step=16, warps=8, stages=2),
}  # within 99 KiB
FORWARD_SMALL_ADDITIVE = FORWARD_SMALL | {128: Tiling(rows=64, step=32, warps=4, stages=2)}

# By tile width: the query pass, then the KV pass. With a third
# entry, the value gradient has a pass of its own, since both accumulators would not fit in registers.
BACKWARD_HOPPER = {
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
BACKWARD_HOPPER_EXTRAS = BACKWARD_HOPPER | {
    128: [Tiling(rows=64, step=64, warps=4, stages=2), Tiling(rows=128, step=64, warps=8, stages=3)]
}
BACKWARD_HOPPER_ADDITIVE = BACKWARD_HOPPER | {
    64: [Tiling(rows=64, step=32, warps=4, stages=4), Tiling(rows=64, step=64, warps=4, stages=2)],
    128: [Tiling(rows=128, step=64, warps=8, stages=2), Tiling(rows=128, step=32, warps=8, stages=3)],
    256: [Tiling(rows=128, step=32, warps=8, stages=2)] * 3,
}
BACKWARD_HOPPER_FEW = [
    Tiling(rows=16, step=64, warps=4, stages=4),
    Tiling(rows=64, step=16, warps=4, stages=3),
]  # up to 16 queries against more keys, at widths up to 128
BACKWARD_SMALL = {  # within 99 KiB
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


# For a tiled bias, on Hopper.
FORWARD_TILED_BIAS = {64: FORWARD_HOPPER[64], 128: Tiling(rows=128, step=64, warps=8, stages=3)}
BACKWARD_TILED_BIAS = {
    64: BACKWARD_HOPPER[64],
    128: [Tiling(rows=128, step=64, warps=8, stages=3), Tiling(rows=64, step=32, warps=4, stages=3)],
}


def is_tiled_bias(query: Tensor, value: Tensor, attn_mask: Tensor | None) -> bool:
    """Whether the mask is best read as one. Its tiles must fit beside those of the heads."""
    if attn_mask is None or not is_hopper() or query.shape[2] <= 16:
        return False
    return tile_width(query, value) * attn_mask.itemsize <= 256 and suits_tma(attn_mask)


def tile_width(query: Tensor, value: Tensor) -> int:
    return max(padded(query.shape[3]), padded(value.shape[3]), 64)


def forward_tiling(
    query: Tensor, value: Tensor, attn_mask: Tensor | None, visibility: Visibility, softcap: float, tiled: bool = False
) -> Tiling:
    if tiled:
        return FORWARD_TILED_BIAS[tile_width(query, value)]
    extras = visibility.left >= 0 or softcap or visibility.is_packed() or attn_mask is not None
    table = (FORWARD_HOPPER_EXTRAS if extras else FORWARD_HOPPER) if is_hopper() else FORWARD_SMALL
    if is_additive(attn_mask):
        table = FORWARD_HOPPER_ADDITIVE if is_hopper() else FORWARD_SMALL_ADDITIVE
    return table[tile_width(query, value)]


def backward_tilings(
    query: Tensor, value: Tensor, attn_mask: Tensor | None, visibility: Visibility, tiled: bool = False
) -> list[Tiling]:
    width = tile_width(query, value)
    if tiled:
        return BACKWARD_TILED_BIAS[width]
    if not is_hopper():
        return BACKWARD_SMALL[width]
    if query.shape[2] <= 16 < value.shape[2] and width <= 128 and visibility.cu_seq_q is None:
        return BACKWARD_HOPPER_FEW
    if is_additive(attn_mask):
        return BACKWARD_HOPPER_ADDITIVE[width]
    extras = visibility.left >= 0 or visibility.is_packed() or attn_mask is not None
    return (BACKWARD_HOPPER_EXTRAS if extras else BACKWARD_HOPPER)[width]
