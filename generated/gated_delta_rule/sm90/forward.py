"""The gated delta rule. With a decay per head, one kernel solves the chunks and carries the state through them.

With a decay per channel, or so few heads that sequences are cut into segments, a CUDA kernel solves every chunk on its
own, and the portable scan follows. A call on one token per sequence updates the state directly, in float32.
"""

from torch import Tensor

from generated._shared.recurrent.sequences import clear_unused
from generated.gated_delta_rule.portable.scan import scan_outputs
from generated.gated_delta_rule.portable.step import delta_step
from generated.gated_delta_rule.sm90.launches import HopperDelta, token_panels
from justgoal_kernels.launch import CudaFile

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
    if call.walks_whole(1):
        call.walk(1, token_panels(v), g, beta, initial_state, output, final_state)
    else:
        scan_outputs(call.prepare(), v, initial_state, output, final_state, STAGES)
    clear_unused(cu_seqlens, output)
