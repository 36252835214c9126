"""The arithmetic of cross-entropy on logits [..., classes], in torch.

`a` supplies the options: weight, ignore_index, reduction, label_smoothing, softcap (0 for none) and z_loss.
"""

from typing import Any

import torch
from torch import Tensor

from ..common import compute_dtype

NONE, MEAN, SUM = 0, 1, 2


def capped(logits: Tensor, softcap: float) -> Tensor:
    z = logits.to(compute_dtype(logits))
    return softcap * torch.tanh(z / softcap) if softcap else z


def cap_slope(z: Tensor, softcap: float) -> Tensor | float:
    return 1 - (z / softcap).square() if softcap else 1.0


def counted(target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Which tokens count, and their labels as an index [..., 1] that is valid for the others too."""
    mask = target != ignore_index
    return mask, torch.where(mask, target, 0).unsqueeze(-1)


def token_weights(target: Tensor, a: Any, dtype: torch.dtype) -> Tensor:
    """Each token's share in the denominator of a mean."""
    mask, index = counted(target, a.ignore_index)
    if a.weight is None:
        return mask.to(dtype)
    return torch.where(mask, a.weight.gather(0, index.flatten()).view(mask.shape), 0).to(dtype)


def _gain(z: Tensor, target: Tensor, a: Any) -> Tensor:
    """The factor of the softmax in a token's gradient."""
    gain = (1 - a.label_smoothing) * token_weights(target, a, z.dtype)
    gain = gain + a.label_smoothing * (1.0 if a.weight is None else a.weight.to(z.dtype).mean())
    return gain + 2 * a.z_loss * z.logsumexp(-1) if a.z_loss else gain


def token_losses(logits: Tensor, target: Tensor, a: Any) -> Tensor:
    z = capped(logits, a.softcap)
    log_p, (mask, index) = z.log_softmax(-1), counted(target, a.ignore_index)
    losses = -token_weights(target, a, z.dtype) * log_p.gather(-1, index).squeeze(-1)
    if a.label_smoothing:
        spread = -(log_p if a.weight is None else log_p * a.weight.to(z.dtype)).mean(-1)
        losses = (1 - a.label_smoothing) * losses + a.label_smoothing * spread
    if a.z_loss:
        losses = losses + a.z_loss * z.logsumexp(-1).square()
    return torch.where(mask, losses, 0)


def peak_and_log_sum(z: Tensor) -> list[Tensor]:
    """The log-sum-exp as two terms, since their sum would lose the digits of a confident token."""
    return [z.amax(-1), -z.log_softmax(-1).amax(-1)]


def token_statistics(logits: Tensor, target: Tensor, a: Any) -> Tensor:
    """[tokens, 3]: the peak, the log-sum and the gain. Zeros for an ignored token."""
    z = capped(logits, a.softcap)
    statistics = torch.stack([*peak_and_log_sum(z), _gain(z, target, a)], -1)
    return torch.where((target != a.ignore_index).unsqueeze(-1), statistics, 0).view(-1, 3)


def reduced(losses: Tensor, target: Tensor, a: Any) -> tuple[Tensor, Tensor | None]:
    """The loss, and for a mean its denominator."""
    if a.reduction != MEAN:
        return losses if a.reduction == NONE else losses.sum(), None
    total = token_weights(target, a, losses.dtype).sum()
    # Where no token counts, the loss is NaN and the gradients are zero, as in torch.
    return losses.sum() / torch.where(total == 0, 1, total) + 0 / total.detach(), total


def per_token(grad_loss: Tensor, target: Tensor, a: Any) -> Tensor:
    """The gradient of each token's loss."""
    if a.reduction == MEAN:
        total = token_weights(target, a, grad_loss.dtype).sum()
        grad_loss = grad_loss / torch.where(total == 0, 1, total)
    return grad_loss.expand(target.shape)


def logit_gradients(logits: Tensor, target: Tensor, grads: Tensor, a: Any) -> Tensor:
    """Given the gradient of each token's loss. They are not rounded."""
    z = capped(logits, a.softcap)
    mask, index = counted(target, a.ignore_index)
    result = z.softmax(-1) * _gain(z, target, a).unsqueeze(-1)
    result = result.scatter_add(-1, index, (a.label_smoothing - 1) * token_weights(target, a, z.dtype).unsqueeze(-1))
    if a.label_smoothing:
        result = result - a.label_smoothing / z.shape[-1] * (1.0 if a.weight is None else a.weight.to(z.dtype))
    return torch.where(mask.unsqueeze(-1), result * cap_slope(z, a.softcap) * grads.unsqueeze(-1), 0)
