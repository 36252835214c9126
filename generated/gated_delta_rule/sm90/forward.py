"""The gated delta rule. With a decay per head, one kernel solves the chunks and carries the state through them.

With a decay per channel, or so few heads that sequences are cut into segments, a CUDA kernel solves every chunk on its
own, and the portable scan follows. A call on one token per sequence updates the state directly, in float32.

A call with documents follows the runtime's check of their offsets, so there the walk is launched with PDL.
"""

from torch import Tensor

from generated.gated_delta_rule.portable.scan import scan_outputs
from generated.gated_delta_rule.portable.step import delta_step
from generated.gated_delta_rule.sm90.launches import HopperDelta, token_panels
from justgoal_kernels.launch import CudaFile, target

STAGES = 3

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    qk_l2norm: bool,
    output: Tensor,
    final_state: Tensor | None,
) -> None:
    if v.shape[1] == 1 and cu_seqlens is None:
        delta_step(q, k, v, g, beta, initial_state, scale, qk_l2norm, output, final_state)
        return
    call = HopperDelta(kernels, q, k, v, g, beta, initial_state, cu_seqlens, scale, qk_l2norm)
    packed, sms = cu_seqlens is not None, target().sm_count
    if call.walks_whole(1):
        longest_first = int(packed and call.walkers(1) > sms)
        call.walk(1, token_panels(v), g, beta, initial_state, output, final_state, longest_first, overlap=packed)
        return
    scan_outputs(call.prepare(), v, initial_state, output, final_state, STAGES)
    if packed:  # unlike the portable `clear_unused`, this one can be launched with PDL
        width = call.heads * v.shape[3]
        kernels.run("clear_unused", sms, output, *call.sequences, width, threads=256, overlap=True, **call.macros)
