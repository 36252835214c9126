"""Quantises the gradient both ways in one pass. An M-grouped and a K-grouped GEMM follow."""

from torch import Tensor

from generated._shared.fp8.activations import quantise
from generated._shared.fp8.gemm import Schedule, project, weight_gradients
from generated._shared.fp8.layers import bias_gradient
from generated._shared.fp8.operands import Blocked, Groups, Spare
from generated._shared.fp8.weights import Together, Weight


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
    weight: Tensor | None,
    data: Tensor | None,
    scale: Tensor | None,
    transposed: Tensor | None,
    offs: Tensor,
    columns: Tensor | None,
    column_scale: Tensor | None,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    (count, width), spare, together = grad_output.shape, Spare(grad_weight), Together()
    groups = Groups(count, offs)
    depths = [out.shape[-1] for out in (grad_input, grad_weight) if out is not None]
    schedule = Schedule.of(count * width * sum(depths))
    rows, _ = spare.by_rows(groups, [0 if grad_input is None else width])
    transpose, _ = Spare().by_columns(groups, [0 if grad_weight is None else width])
    quantise(grad_output, rows, transpose, groups, together)
    if grad_input is not None:
        matrices = Weight(weight, data, scale, transposed).mT.matrices(spare, together)
        project(rows, [matrices], [grad_input], [None], groups, schedule, tail=True)
    if grad_weight is not None:
        weight_gradients(transpose, Blocked(columns, column_scale), [grad_weight], groups, schedule, grad_output.dtype)
    bias_gradient(grad_output, grad_bias, groups)
