"""The backward of the gated delta rule, from the forward's inputs alone.

One launch carries the state forward and its gradient back, and keeps both for every chunk; that also gives v's
gradient. With a decay per head it solves the chunks on its way. Otherwise, or if sequences are cut into segments, they
are solved first and the portable scan follows. A last kernel finds the other gradients, for each chunk on its own.
"""

from collections.abc import Sequence

from torch import Tensor

from generated._shared.recurrent.sequences import clear_unused
from generated.gated_delta_rule.portable.scan import scan_gradients
from generated.gated_delta_rule.portable.tiles import CHUNK, KEYS, VALUES
from generated.gated_delta_rule.sm90.launches import HopperDelta, token_panels
from justgoal_kernels.launch import CudaFile, scratch, target, tiles

SCAN_STAGES = 3

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor | None,
    grad_final_state: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    qk_l2norm: bool,
    grad_q: Tensor | None,
    grad_k: Tensor | None,
    grad_v: Tensor | None,
    grad_g: Tensor | None,
    grad_beta: Tensor | None,
    grad_initial_state: Tensor | None,
) -> None:
    grads = (grad_q, grad_k, grad_v, grad_g, grad_beta)
    to_q, to_k, to_v, to_g, to_beta = (
        scratch(*like.shape, dtype=like.dtype) if grad is None else grad
        for grad, like in zip(grads, (q, k, v, g, beta), strict=True)
    )
    call = HopperDelta(kernels, q, k, v, g, beta, initial_state, cu_seqlens, scale, qk_l2norm)
    incoming, fed = token_panels(v if grad_output is None else grad_output), int(grad_output is not None)
    if call.walks_whole(2):
        shape = (call.slots * call.heads, call.blocks * VALUES.value)
        kept: Sequence[Tensor] = [scratch(*shape, each.value, dtype=v.dtype) for each in (KEYS, CHUNK, KEYS)]
        factors = call.new_factors()
        ends = (initial_state, grad_final_state)
        call.walk(2, token_panels(v), incoming, g, beta, *ends, *kept, factors, to_v, grad_initial_state, fed)
    else:
        chunks = call.prepare()
        given = (initial_state, grad_output, grad_final_state)
        kept, factors = scan_gradients(chunks, v, *given, to_v, grad_initial_state, SCAN_STAGES), chunks.factors

    programs = min(call.slots * q.shape[2], target().sm_count)
    held = scratch(programs, 2, CHUNK.value, KEYS.value) if call.group > 1 else None
    maps = [tiles(each.flatten(0, 1), (VALUES.value, 64)) for each in kept]
    gradients, results = (incoming, token_panels(to_v)), (to_q, to_k, to_g, to_beta)
    call.run("gradients", programs, 256, *gradients, *maps, g, factors, held, *results, call.slots, fed)
    clear_unused(cu_seqlens, *grads)
