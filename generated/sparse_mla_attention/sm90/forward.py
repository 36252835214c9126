"""Sparse latent attention for few heads.

A block serves 16 heads of a token, with a ring of tiles of 32 keys in shared memory. Four warps fill it. Two groups
of four take turns at the scores, each warp over a quarter of the columns, and at the online softmax. Eight add up 64
columns of the values each.

With fewer tokens than SMs, several blocks take turns at a token's tiles. A few such blocks are a cluster, and merge
their results through each other's shared memory. Many leave theirs to a second kernel.
"""

from typing import Any

from torch import Tensor

from generated._shared.latent_decode.sizes import HEADS, PIECES, RECORD_FLOATS, STAGES, THREADS, TILE, shared_bytes
from generated._shared.paged.arguments import LOG2E, divisor, rows
from justgoal_kernels.launch import CudaFile, cdiv, scratch, target

KERNELS = CudaFile(__file__)
MOST_SPLITS = 32
CLUSTERED = 63  # up to so many blocks for a token, a cluster of 8 takes their place


def supports() -> str | None:
    return None


def launch(
    q_nope: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    indices: Tensor,
    scale: float,
    output: Tensor,
    lse: Tensor,
) -> None:
    tokens, heads, _ = q_nope.shape
    pages, page_size, _ = latent_cache.shape
    count, groups = indices.shape[1], cdiv(heads, HEADS)
    arguments = (
        *rows(q_nope, q_rope),
        *rows(latent_cache, rope_cache),
        *(indices, count, pages * page_size, *divisor(page_size)),
        *(float(scale * LOG2E), output, lse, heads),
    )
    defines: dict[str, Any] = dict(ELEMENT=q_nope.dtype, STAGES=STAGES, SLICES=1, EVICT_FIRST=1)

    splits = max(min(target().sm_count // (tokens * groups), cdiv(count, TILE)), 1)
    if splits <= 2 or 8 < splits <= CLUSTERED:
        splits = min(splits, 8)
        defines.update(RECORDED=0, CLUSTER=splits)
        shared = shared_bytes(splits, 1)
        KERNELS.run("attend", (tokens * splits, groups), *arguments, None, threads=THREADS, shared=shared, **defines)
        return

    splits = min(splits, MOST_SPLITS)
    records = scratch(tokens, groups, splits, RECORD_FLOATS)
    defines.update(RECORDED=1, CLUSTER=1)
    shared = shared_bytes(1, 1)
    KERNELS.run("attend", (splits, groups, tokens), *arguments, records, threads=THREADS, shared=shared, **defines)
    team_bits = min(((splits - 1) // 8).bit_length(), 3)
    grid = (PIECES // 8 << team_bits, groups, tokens)
    KERNELS.run("merge", grid, output, lse, heads, records, splits, team_bits, threads=256, overlap=True, **defines)
