"""The operand of the experts' first product, which the backward repeats if the forward has not kept it."""

from torch import Tensor

from generated._shared.fp8.activations import quantise
from generated._shared.fp8.operands import UNWANTED, Blocked, Groups, Spare
from generated._shared.fp8.weights import Together


def gathered_rows(input: Tensor, tokens: Tensor | None, groups: Groups, spare: Spare, together: Together) -> Blocked:
    """Each pair's token is gathered as it is quantised."""
    rows, _ = spare.by_rows(groups, [input.shape[1]])
    quantise(input, rows, UNWANTED, groups, together, tokens)
    return rows
