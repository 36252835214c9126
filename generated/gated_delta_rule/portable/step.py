"""The gated delta rule on one token per sequence, which updates the state directly, in float32."""

import triton
import triton.language as tl
from torch import Tensor

from generated.gated_delta_rule.portable.chunks import inverse_length, log2_decay
from generated.gated_delta_rule.portable.tiles import KEYS, token_matrix
from justgoal_kernels.launch import cdiv, run_triton


@triton.jit
def _load_unit(matrix, sequence, head, DIM: tl.constexpr, NORMALISE: tl.constexpr):
    """One token's q or k, as a column."""
    channels = tl.arange(0, KEYS)[None, :]
    x = tl.load(matrix[0] + sequence * matrix[1] + head * DIM + channels, channels < DIM, 0.0)
    return tl.trans(x * inverse_length(x, NORMALISE)[:, None])


@triton.jit(do_not_specialize=["heads", "group"])
def _delta_step(
    q,
    k,
    v,
    g,
    beta,
    initial,
    output,
    final,
    heads,
    group,
    scale,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    NORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    stream = tl.program_id(0).to(tl.int64)
    sequence, head = stream // heads, stream % heads
    rows, columns = tl.arange(0, KEYS)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    entries, inside = (stream * DIM + rows) * VALUE_DIM + columns, (rows < DIM) & (columns < VALUE_DIM)
    state = tl.zeros((KEYS, BLOCK), tl.float32)
    if initial is not None:
        gates = tl.load(g + stream * DIM + rows, rows < DIM, 0.0) if CHANNELS else tl.load(g + stream)
        state = tl.load(initial + entries, inside, 0.0) * tl.exp2(log2_decay(gates))
    key = _load_unit(k, sequence, head // group, DIM, NORMALISE)
    value = tl.load(v[0] + sequence * v[1] + head * VALUE_DIM + columns, columns < VALUE_DIM, 0.0)
    state += key * ((value - tl.sum(key * state, 0, keep_dims=True)) * tl.load(beta + stream))
    result = tl.sum(_load_unit(q, sequence, head // group, DIM, NORMALISE) * state, 0, keep_dims=True)
    tl.store(output + stream * VALUE_DIM + columns, result * scale, columns < VALUE_DIM)
    if final is not None:
        tl.store(final + entries, state, inside)


def delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    scale: float,
    normalise: bool,
    output: Tensor,
    final: Tensor | None,
) -> None:
    batch, _, heads, value_dim = v.shape
    run_triton(
        _delta_step,
        (batch * heads, cdiv(value_dim, 32)),
        *map(token_matrix, (q, k, v)),
        g,
        beta,
        initial,
        output,
        final,
        heads,
        heads // q.shape[2],
        scale,
        DIM=q.shape[3],
        VALUE_DIM=value_dim,
        CHANNELS=g.ndim == 4,
        NORMALISE=normalise,
        BLOCK=32,
    )
