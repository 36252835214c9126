"""Cross-entropy over sharded tokens and a sharded vocabulary. Only a few numbers per token cross between ranks."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import assert_async
from ...ops.common import compute_dtype
from ...ops.losses.head import over_tokens
from ...ops.losses.softmax import MEAN, NONE, SUM, capped, token_weights
from ...runtime.dispatch.dispatcher import Dispatcher
from .softmax import shard_softmax
from .split import Axes, Split

_CLASSES = "classes"


def loss(dispatcher: Dispatcher, a: Any) -> Tensor:
    tokens: dict[Hashable, int] = {dim: dim for dim in range(a.input.ndim - 1)}
    classes: Axes = {_CLASSES: 0}
    inputs: dict[str, Axes]
    if fused := hasattr(a, "linear_weight"):
        # The weight comes first: beside a sharded vocabulary, it is the hidden states that are gathered.
        inputs = {"linear_weight": classes, "input": tokens, "target": tokens, "linear_bias": classes}
    else:
        logits = tokens | {_CLASSES: -1}
        inputs = {"input": logits, "target": logits if a.target.is_floating_point() else tokens}
    split = Split(a, inputs | {"weight": classes})
    local = split.local_inputs()
    if split.dims(_CLASSES):
        losses, shares = _over_vocabulary(split, local, (a.linear_weight.size(0) if fused else a.input.size(-1)))
    else:
        summed = local._replace(reduction=NONE if a.reduction == NONE else SUM)
        losses, shares = dispatcher(*dispatcher.op.forward.split(summed))[0], _shares(local)
    if a.reduction == NONE:
        return split.result(losses, tokens)
    total, count = split.gather(torch.stack([losses.sum(), shares.sum()]), split.dims(*tokens)).sum(0)
    if a.reduction == MEAN:  # where no token counts, the loss is NaN and the gradients are zero, as in torch
        total = total / torch.where(count == 0, 1, count) + 0 / count.detach()
    return split.result(total, {})


def _shares(a: Any) -> Tensor:
    """Each token's share in the denominator of a mean."""
    if a.target.is_floating_point():
        return a.input.new_ones(a.input.shape[:-1], dtype=compute_dtype(a.input))
    return token_weights(a.target, a, compute_dtype(a.input))


def _terms(logits: Tensor, target: Tensor, a: Any, start: int, classes: int) -> Sequence[Tensor]:
    """One shard's part in each token's loss, which is `mass * log-sum-exp - sum(density * logits)` over all shards.

    They are its peak; its log-sum and its weighted sum, both of the logits less that peak; its mass; and the token's
    share in a mean.
    """
    soft, width, smoothing = target.is_floating_point(), logits.size(-1), a.label_smoothing
    label = logits.new_zeros(logits.shape[:-1], dtype=torch.int64) if soft else target - start
    index = label.clamp(0, width - 1)
    peak, log_sum, picked = shard_softmax(logits, index, a.softcap)
    weight = peak.new_ones(width) if a.weight is None else a.weight.to(peak.dtype)
    owned = (label == index) & (label != a.ignore_index - start) & (not soft)
    share = torch.where(owned, weight[index], 0)
    mass = (1 - smoothing) * share
    weighted = mass * torch.where(owned, picked - peak, 0)
    if soft or smoothing:
        density = weight * (
            (1 - smoothing) * target.to(peak.dtype) + smoothing / classes if soft else smoothing / classes
        )
        weighted = weighted + (density * (capped(logits, a.softcap) - peak.unsqueeze(-1))).sum(-1)
        mass = mass + density.sum(-1)
    return peak, log_sum, weighted, mass, share


def _over_vocabulary(split: Split, a: Any, classes: int) -> tuple[Tensor, Tensor]:
    """Each token's loss and its share in a mean, from a rank's local inputs."""
    start, soft = split.offset(_CLASSES), a.target.is_floating_point()
    if not soft:
        valid = (a.target == a.ignore_index) | ((a.target >= 0) & (a.target < classes))
        assert_async(valid.all(), "a label in target is neither a class nor ignore_index")
    if hasattr(a, "linear_weight"):
        terms = torch.stack(over_tokens(lambda logits, target: _terms(logits, target, a, start, classes), a))
    else:
        terms = torch.stack(list(_terms(a.input, a.target, a, start, classes)))
    terms = terms.view(len(terms), *a.input.shape[:-1])
    peaks, log_sums, weighted, masses, shares = split.gather(terms, split.dims(_CLASSES)).unbind(1)
    # Everything is taken from the highest peak, since sums of large logits would lose a confident token's digits.
    peak = peaks.detach().amax(0)
    drops = peak - peaks.detach()
    log_sum = (log_sums - drops).logsumexp(0)
    losses = (masses * (log_sum + drops) - weighted).sum(0)
    if a.z_loss:
        losses = losses + a.z_loss * (peak + log_sum).square()
    return (
        (losses, torch.ones_like(losses))
        if soft
        else (torch.where(a.target == a.ignore_index, 0, losses), shares.sum(0))
    )
