"""The experts' first product, which the backward repeats if the forward has not kept it."""

from torch import Tensor

from generated._shared.fp8.activations import quantise
from generated._shared.fp8.gemm_next import Schedule, project
from generated._shared.fp8.operands import UNWANTED, Groups, Matrices, Spare
from generated._shared.fp8.weights import Together


def project_tokens(
    input: Tensor,
    tokens: Tensor | None,
    matrices: Matrices,
    bias: Tensor | None,
    out: Tensor,
    groups: Groups,
    schedule: Schedule,
    spare: Spare,
    together: Together,
    tail: bool = False,
) -> None:
    """Each pair's token is gathered as it is quantised."""
    rows, _ = spare.by_rows(groups, [input.shape[1]])
    quantise(input, rows, UNWANTED, groups, together, tokens)
    project(rows, [matrices], [out], [bias], groups, schedule, tail)
