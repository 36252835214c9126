"""Quantises the weights, and the input both ways in one pass. One GEMM then computes all layers."""

from torch import Tensor

from generated._shared.fp8.activations import quantise
from generated._shared.fp8.gemm import Schedule, project
from generated._shared.fp8.operands import Blocked, Groups, Spare
from generated._shared.fp8.weights import Together, Weight


def supports() -> str | None:
    return None


def launch(
    input: Tensor,
    weight: Tensor | None,
    data: Tensor | None,
    scale: Tensor | None,
    transposed: Tensor | None,
    bias: Tensor | None,
    second_weight: Tensor | None,
    second_data: Tensor | None,
    second_scale: Tensor | None,
    second_transposed: Tensor | None,
    second_bias: Tensor | None,
    third_weight: Tensor | None,
    third_data: Tensor | None,
    third_scale: Tensor | None,
    third_transposed: Tensor | None,
    third_bias: Tensor | None,
    output: Tensor,
    second_output: Tensor | None,
    third_output: Tensor | None,
    columns: Tensor | None,
    column_scale: Tensor | None,
) -> None:
    layers = [
        (Weight(weight, data, scale, transposed), output, bias),
        (Weight(second_weight, second_data, second_scale, second_transposed), second_output, second_bias),
        (Weight(third_weight, third_data, third_scale, third_transposed), third_output, third_bias),
    ]
    weights, outs, biases = zip(*(layer for layer in layers if layer[1] is not None), strict=True)
    groups, spare, together = Groups(len(input)), Spare(), Together()
    schedule = Schedule.of(input.shape[1] * sum(out.numel() for out in outs))
    rows, _ = spare.by_rows(groups, [input.shape[1]])
    quantise(input, rows, Blocked(columns, column_scale), groups, together)
    project(rows, [each.matrices(spare, together) for each in weights], outs, biases, groups, schedule)
