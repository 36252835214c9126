"""The gated delta rule. One kernel solves every chunk on its own, and a second carries the state through them.

No state is written on the way. A call on one token per sequence instead updates the state directly, in float32.
"""

from torch import Tensor

from generated._shared.recurrent.sequences import clear_unused
from generated.gated_delta_rule.portable.chunks import prepare_chunks
from generated.gated_delta_rule.portable.scan import scan_outputs
from generated.gated_delta_rule.portable.step import delta_step

STAGES = 3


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
    chunks = prepare_chunks(q, k, g, beta, cu_seqlens, scale, qk_l2norm)
    scan_outputs(chunks, v, initial_state, output, final_state, STAGES)
    clear_unused(cu_seqlens, output)
