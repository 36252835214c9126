"""Four GEMMs. The gate's backward makes all five quantised operands of the last three in one pass.

Operands lie in the memory of the gradients that are written after their last use. Small weights' gradients lend none,
so that the last three GEMMs can overlap.
"""

from torch import Tensor

from generated._shared.fp8.activations import quantise
from generated._shared.fp8.gates import gate_backward
from generated._shared.fp8.gemm import Schedule, has_few_long_tiles, project, project_and_add, weight_gradients
from generated._shared.fp8.layers import input_columns, shared_input_gradients
from generated._shared.fp8.operands import Blocked, Groups, Spare
from generated._shared.fp8.weights import Together, Weight
from generated._shared.gemm.gates import Gating


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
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
    held_input: Tensor | None,
    gate: Tensor,
    ups: Tensor,
    ups_scale: Tensor,
    columns: Tensor | None,
    column_scale: Tensor | None,
    activation: int,
    grad_input: Tensor | None,
    grad_gate_weight: Tensor | None,
    grad_up_weight: Tensor | None,
    grad_down_weight: Tensor | None,
) -> None:
    groups, together, inner, width = Groups(len(gate)), Together(), gate.shape[1], grad_output.shape[1]
    for_input, for_down, for_first = (
        grad_input is not None,
        grad_down_weight is not None,
        (grad_gate_weight, grad_up_weight),
    )
    wanted = 1 + 2 * for_input + for_down + sum(out is not None for out in for_first)
    schedule, overlaps = Schedule.of(wanted * gate.numel() * width), has_few_long_tiles(len(gate), inner * width)
    until_down = Spare() if overlaps else Spare(*for_first)
    until_input = Spare() if overlaps else Spare(grad_down_weight, longer=until_down)
    until_gate = Spare(grad_input, longer=until_input)
    for_hidden = until_gate.take(*gate.shape, dtype=gate.dtype)
    rows, row_parts = until_input.by_rows(groups, [inner * for_input] * 2)
    transposes = Spare().by_columns(groups, [0 if out is None else inner for out in for_first])
    hidden, _ = until_down.by_columns(groups, [inner * for_down])
    grad_rows, _ = until_gate.by_rows(groups, [width])
    grad_columns, _ = until_down.by_columns(groups, [width * for_down])

    quantise(grad_output, grad_rows, grad_columns, groups, together)
    x = input_columns(Blocked(columns, column_scale), held_input, together)
    weights = (
        Weight(gate_weight, gate_data, gate_scale, gate_transposed),
        Weight(up_weight, up_data, up_scale, up_transposed),
    )
    first = [each.mT.matrices(until_input, together) for each in weights if for_input]
    down = Weight(down_weight, down_data, down_scale, down_transposed).mT.matrices(until_gate, together)
    project(grad_rows, [down], [for_hidden], [None], groups, schedule)
    gate_backward(
        for_hidden, gate, Blocked(ups, ups_scale), Gating(activation), groups, row_parts, transposes[1], hidden
    )
    if overlaps:
        schedule = schedule.overlapping()
    if grad_input is not None and not overlaps:
        project_and_add(rows, first, grad_input, groups, schedule)
    if grad_down_weight is not None:
        weight_gradients(grad_columns, hidden, [grad_down_weight], groups, schedule, gate.dtype)
    shared_input_gradients(transposes, x, for_first, groups, schedule, gate.dtype)
    if grad_input is not None and overlaps:  # its shorter tiles come last
        project_and_add(rows, first, grad_input, groups, schedule)
