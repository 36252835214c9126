"""A head and its cross-entropy that keeps the exponentials of all its tokens, for the backward."""

from torch import Tensor

from generated._shared.losses.cross_entropy import reduce_losses
from generated.linear_cross_entropy.portable.exponentials import TokenLosses, exponentiate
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
    sums = exponentiate(input, linear_weight, target, ignore_index, softcap, exponentials)
    results = TokenLosses(target, classes, ignore_index, softcap, z_loss, losses, statistics, factors)
    results.record(sums, kept=exponentials)
    reduce_losses(losses, target, None, classes, ignore_index, loss, total)
