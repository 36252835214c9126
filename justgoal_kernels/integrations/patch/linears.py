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
from ...runtime.routing import transforming
from .norms import parameter
from .swap import PLAN, is_bare

_autocasting = torch._C._is_any_autocast_enabled


class _Linears(torch.autograd.Function):
    """Takes the input, and then each layer's weight and bias."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> Any:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.shape = x.shape
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        ctx.set_materialize_grads(False)
        # With a bias the result is a view, which autograd would forbid the model to change in place.
        pairs = zip(weights, biases, strict=True)
        return tuple([F.linear(x, w) if b is None else F.linear(x, w, b).detach() for w, b in pairs])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (x, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = None if x is None else x.reshape(-1, x.shape[-1])
        total, found = None, [None] * (2 * len(grads))
        for index, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
            if grad is None:
                continue
            grad = grad.reshape(-1, grad.shape[-1])
            if total is None:
                total = grad.mm(weight)
            else:  # autocast does not reach ops that work in place
                total = total.addmm(grad, weight) if _autocasting() else total.addmm_(grad, weight)
            found[2 * index] = grad.t().mm(rows) if needs[2 * index + 1] else None
            found[2 * index + 1] = grad.sum(0) if needs[2 * index + 2] else None
        return None if total is None else total.view(ctx.shape), *found


_apply = super(torch.autograd.Function, _Linears).apply  # skips a wrapper that serves torch.func


def is_linear(layer: Any) -> bool:
    return type(layer) is nn.Linear and is_bare(layer)


def _intercepted() -> bool:
    """Whether a mode may give `F.linear` another meaning. A default device is a mode too, but a harmless one."""
    return any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def linears(owner: Any, x: Any, *layers: Any) -> Sequence[Any]:
    """`layer(x)` for each layer."""
    eager = not (torch.compiler.is_compiling() or _autocasting() or transforming() or torch._C._is_tracing())
    if eager and type(x) is Tensor and x.requires_grad and PLAN in owner.__dict__ and all(map(is_linear, layers)):
        parameters = [parameter(layer, name) for layer in layers for name in ("weight", "bias")]
        dense = x.layout is torch.strided and not x.is_nested and x.is_floating_point() and x.numel() > 0
        if dense and all(each is None or type(each) in PLAIN for each in parameters) and not _intercepted():
            return _apply(x, *parameters)
    return [layer(x) for layer in layers]
