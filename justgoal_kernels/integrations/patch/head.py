"""A language model's head and its loss, as transformers defines them."""

import functools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.losses.cross_entropy import cross_entropy
from ...ops.losses.linear import linear_cross_entropy
from .linears import is_linear
from .logits import LazyLogits
from .probe import agree, attempt, noise
from .swap import PLAN, Function


def is_plain(head: Any, at_rest: bool = False) -> bool:
    """Whether the head is its weight and bias, and no more: not adapted, quantised, sharded or hooked.

    Between steps, FSDP keeps as a DTensor what will be a plain weight during the forward pass.
    """
    if not is_linear(head):
        return False
    return type(head.weight) in (Tensor, nn.Parameter) or (at_rest and type(head.weight).__name__ == "DTensor")


def project(owner: Any, head: Any, hidden: Tensor, labels: Any) -> Any:
    """`head(hidden)`, put off in a training step. DataParallel can gather only real tensors from its replicas."""
    training = labels is not None and owner.training and torch.is_grad_enabled()
    if not training or PLAN not in owner.__dict__ or "_is_replica" in owner.__dict__ or not is_plain(head):
        return head(hidden)
    weight, dtype, device = head.weight, hidden.dtype, hidden.device.type
    if device != "meta" and dtype != torch.float64 and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    elif weight.dtype != dtype:
        return head(hidden)
    return LazyLogits(hidden, weight, head.bias, dtype, dtype, None)


def softcap(logits: Any, cap: Any) -> Any:
    if isinstance(logits, LazyLogits) and logits.softcap is None:
        return logits.altered(logits.dtype, cap)
    return torch.tanh(logits / cap) * cap


def _causal_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    reduction = "mean" if num_items_in_batch is None else "sum"
    if isinstance(logits, LazyLogits) and logits.weight.shape[0] == vocab_size:
        hidden = logits.hidden
        loss = linear_cross_entropy(
            hidden.reshape(-1, hidden.shape[-1]), logits.weight, target.reshape(-1).to(hidden.device),
            linear_bias=logits.bias, reduction=reduction, ignore_index=ignore_index, softcap=logits.softcap,
        )  # fmt: skip
    else:
        flat = logits.reshape(-1, vocab_size)
        loss = cross_entropy(flat, target.reshape(-1).to(flat.device), ignore_index=ignore_index, reduction=reduction)
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch)


def loss(owner: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, which is the model's `loss_function`."""
    if (recipe := owner.__dict__.get(PLAN)) is not None and function is recipe.loss:
        return _causal_loss(*args, **kwargs)
    args = tuple(each.tensor() if isinstance(each, LazyLogits) else each for each in args)
    return function(*args, **{k: v.tensor() if isinstance(v, LazyLogits) else v for k, v in kwargs.items()})


@functools.cache
def _confirmed(function: Function) -> bool:
    logits, labels = noise(2, 5, 7), torch.tensor([[3, 1, -100, 6, 0], [2, 2, 5, 1, 4]])
    variations: list[dict[str, Any]] = [
        {"labels": labels},
        {"labels": labels, "num_items_in_batch": torch.tensor(11)},
        {"labels": labels, "shift_labels": labels.clamp(min=0), "ignore_index": 2},
    ]
    return all(
        agree(_causal_loss(logits, vocab_size=7, **each)[None], function(logits, vocab_size=7, **each)[None])
        for each in variations
    )


def recognise(model: nn.Module) -> Function | None:
    """The model's loss function, if it is transformers' own for causal language models."""
    known = getattr(sys.modules.get("transformers.loss.loss_utils"), "ForCausalLMLoss", None)
    return known if known and getattr(model, "loss_function", None) is known and attempt(_confirmed, known) else None
