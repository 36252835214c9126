"""A head and its cross-entropy that keeps the exponentials of all its tokens, for the backward.

They come from the epilogue of the head's GEMM, where that suits the call.
"""

from torch import Tensor

from generated._shared.losses.cross_entropy import reduce_losses
from generated.linear_cross_entropy.portable.exponentials import TokenLosses, exponentiate
from generated.linear_cross_entropy.sm90.epilogue import exponentiate_in_epilogue, new_partials, suits_epilogue
from justgoal_kernels.launch import scratch


def supports() -> str | None:
    return None


def launch(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    ignore_index: int,
    softcap: float,
    z_loss: float,
    loss: Tensor,
    statistics: Tensor,
    total: Tensor | None,
    exponentials: Tensor,
    factors: Tensor,
) -> None:
    classes, losses = len(linear_weight), scratch(len(input))
    arguments = (input, linear_weight, target, ignore_index, softcap, exponentials)
    if suits_epilogue(input, linear_weight):
        sums = exponentiate_in_epilogue(*arguments, new_partials(len(input), classes))
    else:
        sums = exponentiate(*arguments)
    results = TokenLosses(target, classes, ignore_index, softcap, z_loss, losses, statistics, factors)
    results.record(sums, kept=exponentials)
    reduce_losses(losses, target, None, classes, ignore_index, loss, total)
