"""Torch's own ways to run an op, as contenders."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import dynamo_config
from ..runtime.specs.definition import Op
from .samples import Sample
from .timing import Contender

Function = Callable[[Any], Sequence[Tensor]]


@functools.cache
def torch_functions(op: Op) -> dict[str, Function]:
    """`torch` is where a call goes when it falls back; `compile` is torch.compile of the plain expression."""
    if op.expression is None:
        return {"torch": op.fallback}
    dynamo_config.recompile_limit = dynamo_config.accumulated_recompile_limit  # one graph per case
    return {"torch": op.fallback, "compile": torch.compile(op.expression, dynamic=False, fullgraph=True)}


def gradients(results: Sequence[Tensor], leaves: Sequence[Tensor], grads: Sequence[Any]) -> Sequence[Tensor]:
    graded = [index for index, grad in enumerate(grads) if grad is not None and results[index].requires_grad]
    if not graded:
        return ()
    return torch.autograd.grad([results[i] for i in graded], leaves, [grads[i] for i in graded], materialize_grads=True)


def contenders(sample: Sample, names: Sequence[str]) -> dict[str, Contender]:
    """The sample's direction alone, as it runs in training."""
    args, grads = sample.draw("cuda")
    args, leaves = sample.trainable(args)

    def contender(function: Function) -> Contender:
        if sample.spec == "forward":
            return Contender(lambda _: function(args))
        return Contender(lambda results: gradients(results, leaves, grads), before=lambda: function(args))

    functions = torch_functions(sample.definition[0])
    return {name: contender(functions[name]) for name in names if name in functions}
