"""The gated delta rule. With a decay per head, one kernel solves the chunks and carries the state through them.

With a decay per channel, or so few heads that sequences are cut into segments, a CUDA kernel solves every chunk on its
own, and the portable scan follows. A call on one token per sequence updates the state directly, in float32.
"""

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import CudaFile, cdiv, run_triton
from justgoal_kernels.triton_lib import (
    KEYS,
    HopperDelta,
    clear_unused,
    inverse_length,
    log2_decay,
    scan_outputs,
    token_matrix,
    token_panels,
)

STAGES = 3
BLOCK = 32  # value channels per program, for one token

kernels = CudaFile(__file__)


@triton.jit
def load_unit(matrix, sequence, head, DIM: tl.constexpr, NORMALISE: tl.constexpr):
    """One token's q or k, as a column."""
    channels = tl.arange(0, KEYS)[None, :]
    x = tl.load(matrix[0] + sequence * matrix[1] + head * DIM + channels, channels < DIM, 0.0)
    return tl.trans(x * inverse_length(x, NORMALISE)[:, None])


@triton.jit(do_not_specialize=["heads", "group"])
def delta_rule_step(
    q, k, v, g, beta, initial, output, final, heads, group, scale,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CHANNELS: tl.constexpr, NORMALISE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    stream = tl.program_id(0).to(tl.int64)
    sequence, head = stream // heads, stream % heads
    rows, columns = tl.arange(0, KEYS)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    entries, inside = (stream * DIM + rows) * VALUE_DIM + columns, (rows < DIM) & (columns < VALUE_DIM)
    state = tl.zeros((KEYS, BLOCK), tl.float32)
    if initial is not None:
        gates = tl.load(g + stream * DIM + rows, rows < DIM, 0.0) if CHANNELS else tl.load(g + stream)
        state = tl.load(initial + entries, inside, 0.0) * tl.exp2(log2_decay(gates))
    key = load_unit(k, sequence, head // group, DIM, NORMALISE)
    value = tl.load(v[0] + sequence * v[1] + head * VALUE_DIM + columns, columns < VALUE_DIM, 0.0)
    state += key * ((value - tl.sum(key * state, 0, keep_dims=True)) * tl.load(beta + stream))
    result = tl.sum(load_unit(q, sequence, head // group, DIM, NORMALISE) * state, 0, keep_dims=True)
    tl.store(output + stream * VALUE_DIM + columns, result * scale, columns < VALUE_DIM)
    if final is not None:
        tl.store(final + entries, state, inside)


def supports() -> str | None:
    return None


def launch(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, qk_l2norm: bool, output: Tensor, final_state: Tensor | None,
) -> None:  # fmt: skip
    batch, length, heads, value_dim = v.shape
    if length == 1 and cu_seqlens is None:
        run_triton(
            delta_rule_step, (batch * heads, cdiv(value_dim, BLOCK)), *map(token_matrix, (q, k, v)), g, beta,
            initial_state, output, final_state, heads, heads // q.shape[2], scale,
            DIM=q.shape[3], VALUE_DIM=value_dim, CHANNELS=g.ndim == 4, NORMALISE=qk_l2norm, BLOCK=BLOCK,
        )  # fmt: skip
        return
    call = HopperDelta(kernels, q, k, v, g, beta, initial_state, cu_seqlens, scale, qk_l2norm)
    if call.walks_whole(1):
        call.walk(1, token_panels(v), g, beta, initial_state, output, final_state)
    else:
        scan_outputs(call.prepare(), v, initial_state, output, final_state, STAGES)
    clear_unused(cu_seqlens, output)
