"""Recognises an RMS norm with an output gate by what it computes, and runs it."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ....ops.norms.gated import gated_rms_norm
from .. import assumptions, probe
from ..fastpath import ModulePath, Replacement
from ..guards import parameter
from ..probe import Refused, noise, twin
from .norms import eps_names, is_small, probe_rows, probe_width


class GatedNorm(NamedTuple):
    """`eps` and `weight` name attributes, which are read at each call."""

    eps: str
    weight: str
    activation: str

    def run(self, module: Any, *args: Any) -> Tensor | None:
        if len(args) != 2 or not all(isinstance(arg, Tensor) for arg in args):
            return None
        (x, gate), weight = args, parameter(module, self.weight)
        if x.shape != gate.shape or weight.shape != x.shape[-1:]:
            return None
        return gated_rms_norm(x, gate, weight, getattr(module, self.eps), activation=self.activation)


def _confirm(module: nn.Module) -> GatedNorm:
    ((name, _),), width = module.named_parameters(), probe_width(module)
    inputs, copies = [probe_rows(width), 3 * noise(5, width)], [twin(module, training) for training in (False, True)]
    halves = [each.bfloat16() for each in inputs]
    if copies[0].forward(*halves).dtype != halves[0].dtype:
        raise Refused("its result is wider than its input")

    def trials(norm: GatedNorm) -> Iterator[str | None]:
        return (probe.difference(functools.partial(norm.run, c), c.forward, inputs, c.parameters()) for c in copies)

    options = itertools.product(eps_names(module), ("silu", "sigmoid"))
    return probe.first_match((GatedNorm(eps, name, kind) for eps, kind in options), trials, "a gated RMS norm")


def _recognise(module: nn.Module) -> Replacement | None:
    if not is_small(module, inputs=2) or len(list(module.parameters())) != 1:
        return None
    assumed = assumptions.of_forward(module)
    norm = probe.remembered(("gated norm", assumed, probe.parameter_shapes(module)), lambda: _confirm(module))
    return Replacement("gated_rms_norm", norm.run, assumed.without(norm.eps).broken)


PATH = ModulePath("norms", _recognise)
