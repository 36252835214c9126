"""Recognises an RMS norm with an output gate by what it computes, and runs it."""

import inspect
import itertools
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...ops.norms.gated import gated_rms_norm
from .norms import parameter, probe_rows
from .probe import agree, attempt, noise, twin
from .swap import PLAN, Function, original_forward


class GatedNorm(NamedTuple):
    """`eps` and `weight` name attributes, which are read at each call."""

    eps: str
    weight: str
    activation: str
    op: str = "gated_rms_norm"

    def __call__(self, module: Any, x: Tensor, gate: Tensor) -> Tensor:
        weight, eps = parameter(module, self.weight), getattr(module, self.eps)
        return gated_rms_norm(x, gate, weight, eps, activation=self.activation)

    def forward(self, original: Function) -> Function:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            plan = self.__dict__.get(PLAN)
            if plan is not None and len(args) == 2 and not kwargs and all(isinstance(arg, Tensor) for arg in args):
                if args[0].shape == args[1].shape:
                    return plan(self, *args)
            return original(self, *args, **kwargs)

        return forward


def _confirm(module: nn.Module) -> GatedNorm | None:
    ((name, weight),) = module.named_parameters()
    (width,), numbers = weight.shape, [key for key, value in vars(module).items() if isinstance(value, float)]
    x, gate = probe_rows(width), 3 * noise(5, width)
    copies = [twin(module, training) for training in (False, True)]
    if copies[0](x.bfloat16(), gate.bfloat16()).dtype != x.bfloat16().dtype:
        return None
    for eps, activation in itertools.product(numbers, ("silu", "sigmoid")):
        plan = GatedNorm(eps, name, activation)
        if "eps" in eps and all(agree(plan(copy, x, gate), copy(x.clone(), gate.clone())) for copy in copies):
            return plan
    return None


def recognise(module: nn.Module) -> GatedNorm | None:
    if module._modules or module._buffers or len(module._parameters) != 1:
        return None
    signature = attempt(inspect.signature, original_forward(type(module)))
    return attempt(_confirm, module) if signature and len(signature.parameters) == 3 else None
