"""Quantises each output's gradient both ways in one pass, side by side. Two GEMMs then serve all layers.

The first's operands lie in the memory of the second's results, unless those are small. Then the two GEMMs overlap.
"""

from torch import Tensor

from generated._shared.fp8.activations import quantise
from generated._shared.fp8.gemm import Schedule, has_few_long_tiles, project_and_add
from generated._shared.fp8.layers import bias_gradient, input_columns, shared_input_gradients
from generated._shared.fp8.operands import Blocked, Groups, Spare
from generated._shared.fp8.weights import Together, Weight


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor | None,
    grad_second_output: Tensor | None,
    grad_third_output: Tensor | None,
    weight: Tensor | None,
    data: Tensor | None,
    scale: Tensor | None,
    transposed: Tensor | None,
    second_weight: Tensor | None,
    second_data: Tensor | None,
    second_scale: Tensor | None,
    second_transposed: Tensor | None,
    third_weight: Tensor | None,
    third_data: Tensor | None,
    third_scale: Tensor | None,
    third_transposed: Tensor | None,
    held_input: Tensor | None,
    columns: Tensor | None,
    column_scale: Tensor | None,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    grad_second_weight: Tensor | None,
    grad_second_bias: Tensor | None,
    grad_third_weight: Tensor | None,
    grad_third_bias: Tensor | None,
) -> None:
    second = Weight(second_weight, second_data, second_scale, second_transposed)
    third = Weight(third_weight, third_data, third_scale, third_transposed)
    layers = [
        (grad_output, Weight(weight, data, scale, transposed), grad_weight, grad_bias),
        (grad_second_output, second, grad_second_weight, grad_second_bias),
        (grad_third_output, third, grad_third_weight, grad_third_bias),
    ]
    grads, weights, for_weights, for_biases = zip(*(layer for layer in layers if layer[0] is not None), strict=True)
    groups, elements = Groups(len(grads[0])), sum(out.numel() for out in for_weights if out is not None)
    for_input = 0 if grad_input is None else grad_input.shape[1] * sum(grad.shape[1] for grad in grads)
    schedule, together = Schedule.of(groups.rows * (elements + for_input)), Together()
    overlaps = has_few_long_tiles(groups.rows, elements)
    spare, schedule = (Spare(), schedule.overlapping()) if overlaps else (Spare(*for_weights), schedule)
    rows, row_parts = spare.by_rows(groups, [0 if grad_input is None else grad.shape[1] for grad in grads])
    transposes = Spare().by_columns(groups, [0 if out is None else len(out) for out in for_weights])
    for grad, by_rows, by_columns in zip(grads, row_parts, transposes[1], strict=True):
        quantise(grad, by_rows, by_columns, groups, together)
    x = input_columns(Blocked(columns, column_scale), held_input, together)
    matrices = [each.mT.matrices(spare, together) for each in weights if grad_input is not None]
    if grad_input is not None and not overlaps:
        project_and_add(rows, matrices, grad_input, groups, schedule)
    shared_input_gradients(transposes, x, for_weights, groups, schedule, grads[0].dtype)
    if grad_input is not None and overlaps:  # its shorter tiles come last
        project_and_add(rows, matrices, grad_input, groups, schedule)
    for grad, out in zip(grads, for_biases, strict=True):
        bias_gradient(grad, out, groups)
