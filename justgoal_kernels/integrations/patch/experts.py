"""Moves a transformers model's experts to `moe`, through its experts interface, where a probe knows their gate."""

import copy
import inspect
import itertools
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ...ops.moe import ACTIVATIONS, moe
from ...ops.moe_reference import gated
from .attention import NAME
from .probe import agree, attempt, noise
from .report import Report
from .swap import SWITCHED, obstacle, original_forward
from .switch import own_configs

_TORCHS_OWN = (None, "eager", "auto", "grouped_mm", "batched_mm")


class Experts(NamedTuple):
    """One module's gate. Unpickling it imports this module, and so registers the function that the config names."""

    activation: str
    interleaved: bool
    alpha: float
    limit: float
    previous: str | None

    def undo(self, module: Any) -> None:
        if module.config._experts_implementation == NAME:
            module.config._experts_implementation_internal = self.previous


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if (plan := self.__dict__.get(SWITCHED)) is None:  # a module that was made from a patched model's config
        return original_forward(type(self)).__wrapped__(self, hidden_states, top_k_index, top_k_weights)
    gate_up, down = (each.mT if self.is_transposed else each for each in (self.gate_up_proj, self.down_proj))
    biases = {"gate_up_bias": self.gate_up_proj_bias, "down_bias": self.down_proj_bias} if self.has_bias else {}
    options = {"activation": plan.activation, "interleaved": plan.interleaved, "alpha": plan.alpha, "limit": plan.limit}
    return moe(hidden_states, gate_up, down, top_k_index, top_k_weights, **options, **biases).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)


def _interface(module: nn.Module) -> Any:
    """The registry that its forward looks into, if any. Quantised experts have one of their own."""
    forward = original_forward(type(module))
    if "experts_interface" not in getattr(getattr(forward, "__code__", None), "co_freevars", ()):
        return None
    return inspect.getclosurevars(forward).nonlocals["experts_interface"]


def _recognise(module: Any) -> Experts | None:
    """The interface fixes all but the gate. That runs on a copy with no parameters, since ours could use none."""
    bare = copy.copy(module)
    bare._parameters, bare._buffers = {}, {}
    width = module.gate_up_proj.shape[2 if module.is_transposed else 1]
    values = noise(60, width) * torch.logspace(-2, 4, 60, dtype=torch.float64)[:, None]  # far enough to meet a clamp
    found = bare._apply_gate(values.clone())
    alpha, limit = (
        next((float(value) for prefix in ("", "swiglu_") if (value := getattr(module, prefix + name, None))), default)
        for name, default in (("alpha", 1.702), ("limit", 7.0))
    )
    for activation, interleaved in itertools.product(ACTIVATIONS, (False, True)):
        plan = Experts(activation, interleaved, alpha, limit, module.config._experts_implementation)
        if agree(
            found, gated(values, SimpleNamespace(**plan._asdict() | {"activation": ACTIVATIONS[activation]})), 1e-6
        ):
            return plan
    return None


def _plan(module: Any) -> Experts | str:
    """Or why there is none."""
    if reason := obstacle(module):
        return reason
    if _interface(module) is not ALL_EXPERTS_FUNCTIONS:
        return "it has an experts interface of its own, as quantised experts do"
    if (current := module.config._experts_implementation) not in _TORCHS_OWN:
        return f"it was set to {current}"
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return "its experts are no plain gated MLPs"
    return attempt(_recognise, module) or "a probe found no SiLU, GELU or gpt-oss gate"


def switch_experts(model: nn.Module, report: Report) -> None:
    """The config chooses for all modules that share it, so they move together or not at all."""
    groups: dict[int, dict[str, Any]] = {}
    for name, module in model.named_modules():
        if _interface(module) is not None:
            groups.setdefault(id(module.config), {})[name] = module
    chosen = []
    for group in groups.values():
        plans = [_plan(module) for module in group.values()]
        reason = next((plan for plan in plans if isinstance(plan, str)), None)
        chosen += [] if reason else list(zip(group.values(), plans, strict=True))
        for name, module in group.items():
            report.add("moe", name, module, reason)
    if chosen:
        own_configs(model)
    for module, plan in chosen:
        vars(module)[SWITCHED] = plan
        module.config._experts_implementation_internal = NAME
