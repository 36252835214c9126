"""The backward of RMSNorm and the rotary embedding, in one pass. rstd is recomputed.

A fixed number of programs stride over the tiles of k and then of q. Each rotates the incoming gradient back, and keeps
its share of the weight's gradient in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.common.pdl import pdl_options, wait_for_previous_kernel
from generated._shared.rotary.rotation import apply_rotary, head_rows, head_start, head_tile, rotary_options
from generated._shared.rows.tiles import add_shares, load_scale, store_share
from justgoal_kernels.launch import run_triton, scratch, target

TILE = 512
WARPS = 2
PER_SM = 16  # programs


@triton.jit
def one_side(
    grad_out,
    source,
    weight,
    grad_source,
    shares,
    cos,
    sin,
    tokens,
    batch,
    eps,
    offset,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PER_PAIR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    columns = tl.arange(0, COLUMNS)[None, :]
    scale, share = load_scale(weight, columns, offset, DIM), tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(tokens * HEADS, ROWS), tl.num_programs(0)):
        where, mask = head_tile(tile, tokens, batch, HEADS, ROWS)
        x = tl.load(head_start(source, where) + columns, mask & (columns < DIM), 0.0).to(tl.float32)
        grad = apply_rotary(grad_out, cos, sin, where, mask, DIM, ROTARY, INTERLEAVED, PER_PAIR, COLUMNS, True)
        r = tl.where(mask, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps), 0.0)
        normed = x * r
        share += grad * normed
        if grad_source is not None:
            grad *= scale
            result = (grad - normed * (tl.sum(grad * normed, 1, keep_dims=True) / DIM)) * r
            tl.store(head_start(grad_source, where) + columns, result, mask & (columns < DIM))
    store_share(shares, share, DIM)


@triton.jit(do_not_specialize=["tokens", "batch"])
def qk_norm_rope_backward(
    grad_q_out,
    grad_k_out,
    q,
    k,
    grad_q,
    grad_k,
    q_weight,
    k_weight,
    q_shares,
    k_shares,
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
    wait_for_previous_kernel(PDL, LET_NEXT_START=True)
    if grad_k_out is not None:
        one_side(
            grad_k_out,
            k,
            k_weight,
            grad_k,
            k_shares,
            cos,
            sin,
            tokens,
            batch,
            eps,
            offset,
            K_HEADS,
            DIM,
            ROTARY,
            INTERLEAVED,
            PER_PAIR,
            ROWS,
            COLUMNS,
        )
    if grad_q_out is not None:
        one_side(
            grad_q_out,
            q,
            q_weight,
            grad_q,
            q_shares,
            cos,
            sin,
            tokens,
            batch,
            eps,
            offset,
            Q_HEADS,
            DIM,
            ROTARY,
            INTERLEAVED,
            PER_PAIR,
            ROWS,
            COLUMNS,
        )


def supports() -> str | None:
    return None


def launch(
    grad_q_out: Tensor | None,
    grad_k_out: Tensor | None,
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
    grad_q: Tensor | None,
    grad_k: Tensor | None,
    grad_q_weight: Tensor | None,
    grad_k_weight: Tensor | None,
) -> None:
    tiles, options = rotary_options(q, k, cos, sin, rotary_dim, interleaved, TILE)
    programs = min(tiles, PER_SM * target().sm_count)
    shares = [None if total is None else scratch(programs, len(total)) for total in (grad_q_weight, grad_k_weight)]
    run_triton(
        qk_norm_rope_backward,
        programs,
        *map(head_rows, (grad_q_out, grad_k_out, q, k, grad_q, grad_k)),
        q_weight,
        k_weight,
        *shares,
        eps,
        weight_offset,
        **options,
        num_warps=WARPS,
        **pdl_options(),
    )
    add_shares((shares[0], grad_q_weight), (shares[1], grad_k_weight))
