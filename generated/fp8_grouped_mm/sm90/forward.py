"""Quantises the weights, and the rows both ways in one pass. An M-grouped GEMM follows."""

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
    offs: Tensor,
    bias: Tensor | None,
    output: Tensor,
    columns: Tensor | None,
    column_scale: Tensor | None,
) -> None:
    groups, spare, together = Groups(len(input), offs), Spare(), Together()
    schedule = Schedule.of(input.shape[1] * output.numel())
    rows, _ = spare.by_rows(groups, [input.shape[1]])
    quantise(input, rows, Blocked(columns, column_scale), groups, together, fills=True)
    matrices = Weight(weight, data, scale, transposed).matrices(spare, together)
    project(rows, [matrices], [output], [bias], groups, schedule, tail=True)
