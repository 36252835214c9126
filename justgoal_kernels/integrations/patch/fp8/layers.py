"""A linear layer in FP8. It has a plan of its own, so it runs in FP8 wherever it is called from.

A parent's fast path that stands for several such layers asks each for its `weight_of`, and fuses their calls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....ops.fp8.linear import PREFIXES, linears
from ....ops.fp8.mlp import fp8_gated_mlp
from ....ops.fp8.weights import Fp8Weight
from ....ops.mlp.glu import ACTIVATIONS
from ....runtime.dispatch.memo import PLAIN
from ...peft.versions import is_adapted
from .. import recompute, subclass
from ..assumptions import other_than_linear, replaced_linear
from ..fastpath import ModulePath, Replacement, note
from ..guards import BASE, PLAN, Guard, base_class, parameter
from ..probe import Refused
from ..skipping import Skip
from . import nodes, settings, support
from .copies import with_copies
from .settings import PART
from .support import LINEAR, MLP

_ACTIVATION_NAMES = {kind: name for name, kind in ACTIVATIONS.items()}


class Kind(NamedTuple):
    """How a class of linear layers keeps its weight."""

    weight: Callable[[Any], Tensor | Fp8Weight]  # of a layer, as [N, K]
    shape: tuple[int, int]
    guard: Guard
    quantised: bool = False  # already, so that it gains at any size


Recogniser = Callable[[nn.Module], Kind | None]  # may raise `Refused`


def _torchs(module: nn.Module) -> Kind | None:
    if not hasattr(module, "in_features") or not hasattr(module, "out_features") or is_adapted(module):
        return None
    if type(module) is not nn.Linear:
        raise Refused(other_than_linear(module))
    shape = module.out_features, module.in_features
    return Kind(functools.partial(parameter, name="weight"), shape, lambda layer: replaced_linear())


def weight_of(layer: Any, x: Any) -> Any:
    """The weight, if this call of the layer runs in FP8, and else None."""
    if (plan := layer.__dict__.get(PLAN)) is None or not isinstance(kind := getattr(plan, "detail", None), Kind):
        return None
    weight, bias = kind.weight(layer), parameter(layer, "bias")
    plain = bias is None or type(bias) in PLAIN
    note(layer, PART, reason := support.obstacle(LINEAR, x, [weight]) if plain else "its bias is no plain tensor")
    return None if reason else weight


def runs_wide(layer: Any, x: Any) -> bool:
    """Whether it is an `nn.Linear` with our plan, which does not take this call to FP8."""
    return vars(type(layer)).get(BASE) is nn.Linear and weight_of(layer, x) is None


def is_planned(layer: Any) -> bool:
    """Whether it is an `nn.Linear` with our plan, and with no other class on top of ours."""
    plan = layer.__dict__.get(PLAN)
    return (
        getattr(plan, "op", None) == LINEAR and BASE in vars(type(layer)) and issubclass(base_class(layer), nn.Linear)
    )


def obstacle(layer: Any) -> str | None:
    """For a layer that `is_planned`: why a call of it does not reach that plan."""
    return subclass.detour(layer) or layer.__dict__[PLAN].guard(layer)


def _with_copies(x: Tensor, layers: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
    return [with_copies(layer, weight, x) for layer, weight in zip(layers, weights, strict=True)]


def _joined(x: Tensor, layers: Sequence[Any], weights: Sequence[Any], untouched: Any = False) -> Sequence[Tensor]:
    weights, biases = _with_copies(x, layers, weights), [parameter(layer, "bias") for layer in layers]
    if torch.compiler.is_compiling() or "recompute" in layers[0].__dict__[PLAN].skip:
        return linears(x, weights, biases)
    if untouched and (source := recompute.source(x)):
        return nodes.recomputing(source, linears, x, weights, biases)[: len(layers)]
    return linears(x, weights, biases, hold_input=recompute.is_kept_anyway(x))


def _compute(layer: Any, x: Any = None, *more: Any) -> Tensor | None:
    return None if more or (weight := weight_of(layer, x)) is None else _joined(x, [layer], [weight])[0]


def projected(x: Any, layers: Sequence[Any], heads: Any, untouched: Any) -> Sequence[Tensor] | None:
    """As `fastpaths.linears.linears`. None if no layer runs in FP8, or if one has adapters."""
    weights = [weight_of(layer, x) for layer in layers]
    chosen = [index for index, weight in enumerate(weights) if weight is not None]
    if not chosen or any(map(is_adapted, layers)):
        return None
    found: dict[int, Tensor] = {}
    for start in range(0, len(chosen), len(PREFIXES)):
        group = chosen[start : start + len(PREFIXES)]
        found.update(
            zip(group, _joined(x, [layers[i] for i in group], [weights[i] for i in group], untouched), strict=True)
        )
    results = [found[index] if index in found else layer(x) for index, layer in enumerate(layers)]
    return results if heads is None else [each.view(heads).transpose(1, 2) for each in results]


def mlp(x: Any, layers: Sequence[Any], kind: int, untouched: Any) -> Tensor | None:
    """As `fastpaths.mlp.mlp`, in one op. None unless the three layers run in FP8, and have no biases."""
    weights = [weight_of(layer, x) for layer in layers]
    if len({type(weight) is Fp8Weight for weight in weights}) > 1 or any([weight is None for weight in weights]):
        return None
    if any([parameter(layer, "bias") is not None for layer in layers]) or weights[0].shape != weights[1].shape:
        return None
    if support.obstacle(MLP, x, weights):
        return None
    operands = x, _with_copies(x, layers, weights), _ACTIVATION_NAMES[kind]
    if untouched and (source := recompute.source(x)):
        return nodes.recomputing(source, fp8_gated_mlp, *operands)[0]
    nodes.finish_recomputation(fp8_gated_mlp, *operands)
    return fp8_gated_mlp(*operands)


def _status(layer: Any) -> list[tuple[str, str, str | None]]:
    plan = layer.__dict__.get(PLAN)
    if plan is None:  # it is being installed
        return []
    reason = support.device_obstacle(LINEAR, parameter(layer, "weight"), (plan.detail.shape,))
    return [(PART, LINEAR, reason or plan.notes.get(PART))]


def paths(skip: Skip, others: Sequence[Recogniser]) -> list[ModulePath]:
    """`others` know the layers of other libraries."""
    if (least := settings.min_size(skip, LINEAR)) is None or "linears" in skip:
        return []

    def recognise(module: nn.Module) -> Replacement | None:
        if (kind := next(filter(None, (each(module) for each in (*others, _torchs))), None)) is None:
            return None
        if not kind.quantised and (reason := settings.too_small(kind.shape[0] * kind.shape[1], least)):
            raise Refused(reason)
        return Replacement(LINEAR, _compute, kind.guard, kind, _status)

    return [ModulePath(PART, recognise)]
