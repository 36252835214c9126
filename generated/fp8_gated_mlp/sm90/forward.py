"""Two GEMMs. The first applies the gate, and quantises its result, and the up values for the backward."""

from torch import Tensor

from generated._shared.fp8.activations import quantise
from generated._shared.fp8.gemm import Schedule, project, project_and_gate
from generated._shared.fp8.operands import Blocked, Groups, Spare
from generated._shared.fp8.weights import Together, Weight
from generated._shared.gemm.gates import Gating


def supports() -> str | None:
    return None


def launch(
    input: Tensor,
    gate_weight: Tensor | None,
    gate_data: Tensor | None,
    gate_scale: Tensor | None,
    gate_transposed: Tensor | None,
    up_weight: Tensor | None,
    up_data: Tensor | None,
    up_scale: Tensor | None,
    up_transposed: Tensor | None,
    down_weight: Tensor | None,
    down_data: Tensor | None,
    down_scale: Tensor | None,
    down_transposed: Tensor | None,
    activation: int,
    output: Tensor,
    gate: Tensor,
    ups: Tensor,
    ups_scale: Tensor,
    columns: Tensor | None,
    column_scale: Tensor | None,
) -> None:
    groups, inner, together = Groups(len(input)), gate.shape[1], Together()
    schedule = Schedule.of(3 * input.numel() * inner)
    hidden, _ = Spare().by_rows(groups, [inner])
    spare = Spare(output)  # for the first GEMM's operands
    rows, _ = spare.by_rows(groups, [input.shape[1]])
    quantise(input, rows, Blocked(columns, column_scale), groups, together)
    first = [
        Weight(gate_weight, gate_data, gate_scale, gate_transposed).matrices(spare, together),
        Weight(up_weight, up_data, up_scale, up_transposed).matrices(spare, together),
    ]
    down, beside = Weight(down_weight, down_data, down_scale, down_transposed), Together()
    moved = 0 if down.data is not None else down.wide.nbytes + down.wide.numel()
    narrower = schedule.leaving_room(2 * input.numel() * inner, moved, beside)
    saved = Blocked(ups, ups_scale)
    project_and_gate(rows, first, [gate, None], Gating(activation), hidden, groups, narrower, gate.dtype, saved)
    project(hidden, [down.matrices(Spare(), beside)], [output], [None], groups, schedule)
