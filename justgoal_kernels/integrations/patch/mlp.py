"""A gated MLP of three plain linear layers, as one autograd node. It costs the host less than one for each step."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.gated_mlp import gated_mlp
from ...runtime.autograd import torch_gradients
from ...runtime.dispatch import DISPATCHERS
from ...runtime.modes import state
from . import recompute
from .activations import gated, glu_options
from .eager import is_plain_training
from .linears import accumulated, linears, plain_parameters
from .swap import PLAN

_GLU, _WHOLE = DISPATCHERS["glu"], DISPATCHERS[gated_mlp.__name__]


class _MLP(torch.autograd.Function):
    """Runs the kernels of `gated_mlp` if `whole`, or else torch's products around those of `glu`."""

    @staticmethod
    def forward(ctx: Any, options: tuple[int], recomputing: bool, whole: bool, x: Tensor, *weights: Tensor) -> Any:
        ctx.make, kept = (recomputing and recompute.source(x)) or (None, (x,))
        ctx.options, ctx.strict, ctx.whole = options, state.strict, whole
        if whole:
            if state.observer:
                state.observer(_WHOLE.op, _WHOLE.op.forward.inputs(x, *weights, *options))
            output, *halves = _WHOLE.forward((x, *weights), options, ctx.strict)
            ctx.save_for_backward(*weights, *halves, None, *kept)
            return output
        gate, up = F.linear(x, weights[0]), F.linear(x, weights[1])
        (product,) = _GLU((gate, up), options)
        ctx.save_for_backward(*weights, gate, up, None if recomputing and recompute.pays(product) else product, *kept)
        return F.linear(product, weights[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        gate_weight, up_weight, down_weight, gate, up, product, *kept = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, which the saved activations cannot give

            def again(inputs: Any) -> Sequence[Tensor]:
                halves = F.linear(inputs[0], inputs[1]), F.linear(inputs[0], inputs[2])
                return [F.linear(_GLU(halves, ctx.options)[0], inputs[3])]

            inputs = (ctx.make(*kept) if ctx.make else kept[0], gate_weight, up_weight, down_weight)
            return None, None, None, *torch_gradients(again, inputs, [grad])
        if ctx.whole:
            tensors = (grad, ctx.make(*kept) if ctx.make else kept[0], gate_weight, up_weight, down_weight, gate, up)
            return None, None, None, *_WHOLE.backward(tensors, (*ctx.options, True, True, True, True), ctx.strict)
        inner, width = gate_weight.shape
        grad = grad.reshape(-1, grad.shape[-1])
        for_down = grad.t().mm((_GLU((gate, up), ctx.options)[0] if product is None else product).view(-1, inner))
        grad = grad.mm(down_weight).view(gate.shape)
        halves: Any = _GLU.backward((grad, gate, up), (*ctx.options, True, True), ctx.strict)
        del grad
        for_gate, for_up = halves[0].view(-1, inner), halves[1].view(-1, inner)
        x = ctx.make(*kept) if ctx.make else kept[0]
        rows = x.reshape(-1, width)
        for_weights = for_gate.t().mm(rows), for_up.t().mm(rows), for_down
        for_x = accumulated(for_gate.mm(gate_weight), for_up, up_weight).view(x.shape)
        return None, None, None, for_x, *for_weights


_apply = super(torch.autograd.Function, _MLP).apply  # skips a wrapper that serves torch.func


def _trained_weights(x: Tensor, layers: Sequence[Any]) -> list[Tensor] | None:
    if (parameters := plain_parameters(x, layers)) is None or any(bias is not None for bias in parameters[1::2]):
        return None
    gate, up, down = weights = parameters[::2]
    fits = gate.requires_grad and up.requires_grad and down.requires_grad and gate.shape == up.shape and down.numel()
    return weights if fits else None


def mlp(owner: Any, x: Any, gate: Any, up: Any, down: Any, activation: Any) -> Any:
    """`down(activation(gate(x)) * up(x))`."""
    # Checkpointing stops repeating a forward at its last saved tensor, which would be after the last product.
    if is_plain_training(x) and not recompute.saving_hooks(True) and PLAN in owner.__dict__:
        if (options := glu_options(activation)) and (weights := _trained_weights(x, (gate, up, down))):
            if _GLU.has_kernel((x, x), options, state.strict):  # for this dtype and device
                alike = all(each.dtype == x.dtype for each in weights)  # or else torch has an error to raise
                whole = alike and _WHOLE.has_kernel((x, *weights), options, False)
                return _apply(options, owner.__dict__[PLAN].recompute, whole, x, *weights)
    return linears(owner, gated(activation, *linears(owner, x, gate, up)), down)[0]
