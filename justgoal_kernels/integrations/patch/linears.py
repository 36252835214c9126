"""Linear layers that read one input, such as q, k and v, as one autograd node.

The products are torch's. Their gradients add up inside the backward's products, which saves a pass over memory for each
layer but the first, and one node costs the host less than four a layer.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ...runtime.memo import PLAIN
from . import recompute
from .eager import is_plain_training
from .norms import parameter
from .swap import PLAN, is_bare

_autocasting = torch._C._is_any_autocast_enabled


def accumulated(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total + a @ b`. Autocast does not reach ops that work in place."""
    return total.addmm(a, b) if _autocasting() else total.addmm_(a, b)


class _Linears(torch.autograd.Function):
    """Takes what to keep instead of the input, and `heads`, if any; the input; and each layer's weight and bias."""

    @staticmethod
    def forward(ctx: Any, source: recompute.Source | None, heads: Any, x: Tensor, *parameters: Any) -> Any:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.shape, ctx.heads, (ctx.make, kept) = x.shape, heads, source or (None, (x,))
        ctx.save_for_backward(*weights, *kept if any(ctx.needs_input_grad[3::2]) else ())
        ctx.set_materialize_grads(False)
        # Autograd would forbid the model to change a view in place, and with a bias even the product is one.
        pairs = zip(weights, biases, strict=True)
        if heads is not None:
            return tuple([F.linear(x, w, b).view(heads).transpose(1, 2).detach() for w, b in pairs])
        return tuple([F.linear(x, w) if b is None else F.linear(x, w, b).detach() for w, b in pairs])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        if ctx.heads is not None:
            grads = tuple([None if grad is None else grad.transpose(1, 2) for grad in grads])
        given = [(i, grad.reshape(-1, saved[i].shape[0])) for i, grad in enumerate(grads) if grad is not None]
        rows, total, found = None, None, [None] * len(needs)
        if kept := saved[len(grads) :]:
            rows = (ctx.make(*kept) if ctx.make else kept[0]).reshape(-1, ctx.shape[-1])
        for index, grad in given:
            found[2 * index] = grad.t().mm(rows) if needs[2 * index] else None
            found[2 * index + 1] = grad.sum(0) if needs[2 * index + 1] else None
        del rows  # so that the input's gradient can take its memory
        for index, grad in given:
            total = grad.mm(saved[index]) if total is None else accumulated(total, grad, saved[index])
        return None, None, None if total is None else total.view(ctx.shape), *found


_apply = super(torch.autograd.Function, _Linears).apply  # skips a wrapper that serves torch.func


def is_linear(layer: Any) -> bool:
    return type(layer) is nn.Linear and is_bare(layer)


def _intercepted() -> bool:
    """Whether a mode may give `F.linear` another meaning. A default device is a mode too, but a harmless one."""
    return any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def _casts(x: Tensor, parameters: Sequence[Any]) -> bool:
    """Whether autocast would change an operand."""
    if not _autocasting():
        return False
    if x.is_meta or not torch.is_autocast_enabled(device := x.device.type):
        return True
    return any(each is not None and each.dtype != torch.get_autocast_dtype(device) for each in (x, *parameters))


def plain_parameters(x: Tensor, layers: Sequence[Any]) -> list[Any] | None:
    """Each layer's weight and bias, if calling it would be torch's plain product with them."""
    if not (all(map(is_linear, layers)) and x.is_floating_point() and x.numel() > 0):
        return None
    parameters = [parameter(layer, name) for layer in layers for name in ("weight", "bias")]
    plain = all(each is None or type(each) in PLAIN for each in parameters)
    return parameters if plain and not _casts(x, parameters) and not _intercepted() else None


def linears(owner: Any, x: Any, *layers: Any, heads: Any = None) -> Sequence[Any]:
    """`layer(x)` for each layer, or with a shape in `heads`, `layer(x).view(heads).transpose(1, 2)`."""
    if is_plain_training(x) and (recipe := owner.__dict__.get(PLAN)) is not None:
        source = recompute.source(x) if recipe.recompute else None
        if (source or len(layers) > 1) and (parameters := plain_parameters(x, layers)):
            return _apply(source, heads, x, *parameters)
    return [layer(x) if heads is None else layer(x).view(heads).transpose(1, 2) for layer in layers]
