"""Puts off a head's product in a call with labels, so that the loss can take its operands instead of the logits."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import CAN_RESTORE_AUTOGRAD, HAS_LAZY_TENSORS, jit_tracing
from ...ops.common import KERNEL_DTYPES
from ...ops.losses.linear import linear_cross_entropy
from ...ops.losses.scored import is_capturing
from ...runtime.dispatch.memo import PLAIN
from ...runtime.dispatch.routing import transforming
from .assumptions import other_than_linear
from .autocast import dtype_for
from .fastpath import child_guard, note
from .guards import Guard
from .logits import Projection

NOT_STRAIGHT = "its logits do not go straight from a linear layer to the loss"
_LARGE_HEAD_BYTES = 2**26


def _projection_obstacle(owner: nn.Module, weight: Tensor, hidden: Tensor) -> str | None:
    if type(hidden) is not Tensor or type(weight) not in PLAIN or hidden.is_meta or transforming():
        return "its head's weight or its input is no plain tensor"
    if torch.compiler.is_compiling():
        return None
    if jit_tracing():
        return "torch.jit would trace logits that are put off as a constant"
    if not (owner.training and torch.is_grad_enabled()) and is_capturing(hidden):
        return "an evaluation that is captured must hold its logits"
    # The model's own loss takes about ten bytes for each logit, and logits that are put off keep a copy of the weight.
    few_tokens = 4 * hidden.shape[:-1].numel() < hidden.shape[-1]
    if few_tokens and weight.nbytes >= _LARGE_HEAD_BYTES:
        return "the logits of so few tokens take less memory than a copy of its head's weight"
    return None


def project(owner: Any, head: Any, hidden: Any, labels: Any, counted: Any) -> Any:
    """`head(hidden)`, put off in a call with labels."""
    if not isinstance(hidden, Tensor) or labels is None:
        return head(hidden)
    note(owner, "linear_cross_entropy", obstacle := _projection_obstacle(owner, head.weight, hidden))
    autocast = None if obstacle or hidden.dtype == torch.float64 else dtype_for(hidden)
    if obstacle or not (autocast or head.weight.dtype == hidden.dtype):
        return head(hidden)
    if "forward" in head.__dict__:  # accelerate's, which would move it
        hidden = hidden.to(head.weight.device)
    return Projection(hidden, head.weight, head.bias, autocast or hidden.dtype, counted=counted)


def _head_obstacle(head: Any) -> str | None:
    """Only a forward that a compiler starts from can be finished outside its graph."""
    if not (HAS_LAZY_TENSORS and CAN_RESTORE_AUTOGRAD):
        return "this torch has no way to put off the logits"
    return "its caller is compiled" if torch.compiler.is_compiling() else other_than_linear(head)


def head_guard(name: str) -> Guard:
    return child_guard(name, _head_obstacle, moves_input=True)


def fused_loss(projection: Projection, rows: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
    """The cross-entropy of the projection's head on these rows of its hidden states."""
    weight = projection.weight
    if weight.dtype != projection.dtype and weight.dtype in KERNEL_DTYPES:  # as autocast would
        weight = weight.to(projection.dtype)
        projection.cast_weight = weight.detach()
    head: dict[str, Any] = {"linear_bias": projection.bias, "softcap": projection.softcap}
    return linear_cross_entropy(rows, weight, target, skip_ignored=False, **head, **options)
