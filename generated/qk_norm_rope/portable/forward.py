"""RMSNorm of each head and the rotary embedding, for q and k in one launch.

The weights fold into the rotation's factors, so a result is rstd * (own * x + other * partner's x).
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.rotary.rotation import (
    head_rows,
    head_start,
    head_tile,
    load_partners,
    rotary_factors,
    rotary_options,
)
from generated._shared.rows.tiles import load_scale
from justgoal_kernels.launch import run_triton

TILE = 512
WARPS = 1


@triton.jit
def norm_and_rotate(
    source,
    weight,
    output,
    cos,
    sin,
    where,
    mask,
    eps,
    offset,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PER_PAIR: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    start, columns = head_start(source, where), tl.arange(0, COLUMNS)[None, :]
    x = tl.load(start + columns, mask & (columns < DIM), 0.0).to(tl.float32)
    partners = load_partners(start, mask, ROTARY, INTERLEAVED, COLUMNS)
    own, other = rotary_factors(cos, sin, where, mask, ROTARY, INTERLEAVED, PER_PAIR, COLUMNS, False)
    if weight is not None:
        weight += tl.zeros_like(where[1])  # each row loads its own copy, or it would pass through shared memory
        own *= load_scale(weight, columns, offset, DIM)
        other *= load_partners(weight, True, ROTARY, INTERLEAVED, COLUMNS) + offset
    r = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
    tl.store(head_start(output, where) + columns, (own * x + other * partners) * r, mask & (columns < DIM))


@triton.jit(do_not_specialize=["tokens", "batch"])
def qk_norm_rope_forward(
    q,
    k,
    q_out,
    k_out,
    q_weight,
    k_weight,
    eps,
    offset,
    cos,
    sin,
    tokens,
    batch,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PER_PAIR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    wait_for_previous_kernel(PDL)
    tile, q_tiles = tl.program_id(0), tl.cdiv(tokens * Q_HEADS, ROWS)
    if tile < q_tiles:
        q_where, q_mask = head_tile(tile, tokens, batch, Q_HEADS, ROWS)
        norm_and_rotate(
            q, q_weight, q_out, cos, sin, q_where, q_mask, eps, offset, DIM, ROTARY, INTERLEAVED, PER_PAIR, COLUMNS
        )
    else:
        k_where, k_mask = head_tile(tile - q_tiles, tokens, batch, K_HEADS, ROWS)
        norm_and_rotate(
            k, k_weight, k_out, cos, sin, k_where, k_mask, eps, offset, DIM, ROTARY, INTERLEAVED, PER_PAIR, COLUMNS
        )


def supports() -> str | None:
    return None


def launch(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    weight_offset: float,
    rotary_dim: int,
    interleaved: bool,
    q_out: Tensor,
    k_out: Tensor,
) -> None:
    tiles, options = rotary_options(q, k, cos, sin, rotary_dim, interleaved, TILE)
    arguments = (*map(head_rows, (q, k, q_out, k_out)), q_weight, k_weight, eps, weight_offset)
    run_triton(qk_norm_rope_forward, tiles, *arguments, **options, num_warps=WARPS, **pdl_options())
