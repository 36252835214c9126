"""Runs the modules on transformers' experts interface as `moe`, where a probe knows their gate."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.experts.moe import ACTIVATIONS
from ...ops.fp8.weights import Fp8Weight
from ..patch import assumptions, probe, subclass
from ..patch.fastpath import ModulePath, Replacement, child_guard
from ..patch.fastpaths import activations
from ..patch.fastpaths.experts import moe
from ..patch.fp8 import experts as fp8_experts
from ..patch.fp8 import settings
from ..patch.fp8.support import MOE
from ..patch.guards import Guard, all_of
from ..patch.probe import Refused, noise, twin
from . import fp8, versions
from .attend import NAME

_SWITCHES = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm")


class Gate(NamedTuple):
    activation: str
    interleaved: bool
    alpha: float
    limit: float

    def run(self, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor | None:
        """`chosen` has each token's experts."""
        return self.run_with(moe, module, x, chosen, weights) if chosen.shape == weights.shape else None

    def run_with(
        self, op: Callable[..., Tensor], module: Any, x: Tensor, chosen: Tensor, weights: Tensor, kernels: str = MOE
    ) -> Tensor | None:
        """`op` takes the arguments of `moe`, and in FP8 runs those `kernels`. None for FP8 weights that it cannot."""
        stacks = [fp8.stored_weight(module, name) for name in versions.EXPERT_STACKS]
        stacks = [each.mT for each in stacks] if module.is_transposed else stacks
        precision, (gate_up, down) = fp8_experts.prepared(module, x, stacks, kernels)
        if precision is None and isinstance(down, Fp8Weight):
            return None
        return op(
            x,
            gate_up,
            down,
            chosen,
            weights,
            activation=self.activation,
            gate_up_bias=module.gate_up_proj_bias if module.has_bias else None,
            down_bias=module.down_proj_bias if module.has_bias else None,
            interleaved=self.interleaved,
            alpha=self.alpha,
            limit=self.limit,
            precision=precision,
        ).to(x.dtype)


def _small_twin(module: Any) -> Any:
    """With few experts and narrow tokens. The gate keeps its width, which its code may know."""
    copy, inner = twin(module), probe.whole_shape(module.down_proj)[1 if module.is_transposed else 2]
    vars(copy).update(versions.EXPERTS_SIZES)
    copy._modules.update({name: twin(child) for name, child in module.named_children()})
    experts, width = copy.num_experts, copy.hidden_size
    for name, (rows, columns) in {"gate_up_proj": (2 * inner, width), "down_proj": (width, inner)}.items():
        weight = noise(experts, rows, columns)
        copy._parameters[name] = weight.mT if module.is_transposed else weight
        if versions.is_fp8_experts(module):  # with wide weights they run torch's products, and only index their scales
            copy._parameters[name + versions.FP8_SCALE] = noise(experts)
        if module.has_bias:
            copy._parameters[f"{name}_bias"] = noise(experts, rows)
    return copy


def _confirm(module: Any) -> Gate:
    """Against the class's own forward, and the gate that transformers' other implementations take from the class."""
    copy = _small_twin(module)
    own = inspect.unwrap(subclass.original_forward(module))
    x = noise(30, copy.hidden_size) * torch.logspace(-2, 3, 30, dtype=torch.float64)[:, None]  # far enough for a clamp
    chosen = torch.rand(30, copy.num_experts).topk(2).indices
    alpha, limit = (
        next((float(value) for prefix in ("", "swiglu_") if (value := getattr(module, prefix + name, None))), default)
        for name, default in (("alpha", 1.702), ("limit", 7.0))
    )

    def routed(function: Any, x: Tensor, weights: Tensor) -> Tensor:
        return function(copy, x, chosen, weights)

    def trials(gate: Gate) -> Iterator[str | None]:
        ours = functools.partial(routed, gate.run)
        for theirs in (own, versions.BATCHED_EXPERTS):
            yield probe.difference(ours, functools.partial(routed, theirs), [x, noise(30, 2)])

    gates = (Gate(*each, alpha, limit) for each in itertools.product(ACTIVATIONS, (False, True)))
    return probe.first_match(gates, trials, "experts with a SiLU, GELU or gpt-oss gate")


def implementation_obstacle(module: Any) -> str | None:
    name = versions.experts_name(module.config)
    if versions.is_fp8_experts(module):
        return fp8.implementation_obstacle(name)
    function = None if name == NAME else versions.ALL_EXPERTS_FUNCTIONS.get(name)
    if function is None or any(function is own for own in versions.OWN_EXPERTS):
        return None
    return f"it was set to {name}, whose function is not one of transformers' own on torch"


def _status(module: Any) -> list[tuple[str, str, str | None]]:
    return [(settings.PART, *each) for each in fp8_experts.status(module, module, module.is_transposed)]


def _recognise(in_fp8: bool, module: Any) -> Replacement | None:
    if (registry := versions.experts_registry(subclass.original_forward(module))) is None:
        return None
    if (quantised := versions.is_fp8_experts(module)) and not in_fp8:
        raise Refused(fp8.NOT_ASKED_FOR)
    if registry is not versions.ALL_EXPERTS_FUNCTIONS and not quantised:
        raise Refused("it has an experts interface of its own, as quantised experts do")
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        raise Refused("its experts are no plain gated MLPs")
    assumed = assumptions.of_methods(module, "_apply_gate", *_SWITCHES)
    guards: list[Guard] = [implementation_obstacle, assumed.broken]
    if quantised:
        guards.append(fp8.checkpoint_guard(module, *versions.EXPERT_STACKS))
    kinds = []
    for name, child in module.named_children():
        kind, guard = activations.recognise(child)
        kinds.append(kind)
        guards.append(child_guard(name, guard))
    key = ("experts", subclass.original_forward(module), assumed, *kinds, probe.parameter_shapes(module))
    gate = probe.remembered(key, lambda: _confirm(module))
    return Replacement("moe", gate.run, all_of(*guards), gate, _status)


def path(skip: tuple[str, ...]) -> ModulePath:
    return ModulePath("experts", functools.partial(_recognise, settings.min_size(skip, MOE) is not None))


def _by_name(module: nn.Module, *args: Any) -> Any:
    """For a model that version 0.1.0 pickled, whose config names this function and whose experts hold their gate."""
    if (found := vars(module).get("_jg_attention")) is None:  # a module that was made from such a model's config
        return inspect.unwrap(subclass.original_forward(module))(module, *args)
    return Gate(*found[:4]).run(module, *args)


def register_name() -> None:
    versions.ALL_EXPERTS_FUNCTIONS.register(NAME, _by_name)
