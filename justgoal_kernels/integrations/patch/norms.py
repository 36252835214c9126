"""Recognises RMS and layer norms by what they compute, and runs them, alone or with the addition before them."""

import inspect
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...nn import LayerNorm, RMSNorm
from ...ops.norms.add_rms import add_rms_norm
from ...ops.norms.layer import layer_norm
from ...ops.norms.rms import rms_norm
from .probe import agree, attempt, noise, twin
from .swap import PLAN, Function, fusable, original_forward

_autocasting = torch._C._is_any_autocast_enabled


class Norm(NamedTuple):
    """`eps`, `weight` and `bias` name attributes, which are read at each call."""

    op: str
    eps: str
    weight: str | None
    bias: str | None = None
    offset: float = 0.0
    promotes: bool = False  # a wider weight widens the result
    native: bool = False  # torch.nn's own, whose result's dtype is autocast's choice

    def forward(self, original: Function) -> Function:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            plan = self.__dict__.get(PLAN)
            if plan is not None and len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
                if (output := _normalise(self, plan, args[0])) is not None:
                    return output
            return original(self, *args, **kwargs)

        return forward


def parameter(module: Any, name: str | None) -> Any:
    """`nn.Module.__getattr__` costs as much as the rest of a patched forward."""
    if name is None:
        return None
    return module._parameters[name] if name in module._parameters else getattr(module, name)


def _normalise(module: Any, plan: Norm, x: Tensor) -> Tensor | None:
    weight, eps, shape = parameter(module, plan.weight), getattr(module, plan.eps), None
    if plan.native:
        shape = module.normalized_shape
        if x.dtype.itemsize == 2 and _autocasting():
            if plan.op == "rms_norm" or not (x.is_cuda and torch.is_autocast_enabled("cuda")):
                return None
            x = x.float()
    elif plan.promotes and weight.dtype != x.dtype:
        x = x.to(torch.promote_types(x.dtype, weight.dtype))
    if plan.op == "rms_norm":
        return rms_norm(x, shape, weight, eps, weight_offset=plan.offset)
    return layer_norm(x, shape, weight, parameter(module, plan.bias), eps)


def rms_plan(module: Any) -> Norm | None:
    """The plan of a child that a fused op may stand for: an RMS norm over the last axis."""
    plan = fusable(module)
    if not isinstance(plan, Norm) or plan.op != "rms_norm" or (plan.native and len(module.normalized_shape) != 1):
        return None
    return plan


def widens(plan: Norm, weight: Any, dtype: torch.dtype) -> bool:
    """Whether the module may give an input of this dtype a wider result."""
    return weight.dtype != dtype if plan.promotes else plan.native and dtype.itemsize == 2 and _autocasting()


def add_norm(norm: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """`norm(a + b)` and `a + b`."""
    if (plan := rms_plan(norm)) is not None and isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape:
        weight, dtype = parameter(norm, plan.weight), a.dtype
        if dtype != b.dtype:  # the op's result has the dtype of its first operand
            dtype = torch.promote_types(dtype, b.dtype)
            a, b = (a, b) if a.dtype == dtype else (b, a)
        if a.dtype == dtype and b.is_floating_point() and not widens(plan, weight, dtype):
            return add_rms_norm(a, b, weight, getattr(norm, plan.eps), weight_offset=plan.offset)
    total = a + b
    return norm(total), total


def _candidates(module: nn.Module) -> list[Norm]:
    names = [name for name, tensor in module._parameters.items() if tensor is not None]
    found = []
    for eps in (name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)):
        for weight, bias in (([*order, None, None])[:2] for order in itertools.permutations(names)):
            found += [Norm("layer_norm", eps, weight, bias)]
            found += [Norm("rms_norm", eps, weight, None, offset) for offset in (0.0, 1.0) if bias is None]
    return found


def probe_rows(width: int) -> Tensor:
    """Rows near and below sqrt(eps) show where it is added, large ones show clamps, and the mean shows centring."""
    return (noise(5, width) + 0.5) * torch.tensor([1e-6, 1e-3, 1.0, 30.0, 1e4], dtype=torch.float64)[:, None]


def _confirm(module: nn.Module) -> Norm | None:
    candidates, shapes = _candidates(module), {tuple(tensor.shape) for tensor in module.parameters()} or {(24,)}
    if not candidates or len(inspect.signature(original_forward(type(module))).parameters) != 2:
        return None
    ((width,),) = shapes
    rows = probe_rows(width)
    for training in (False, True):
        copy = twin(module, training)
        inputs = [rows, torch.stack([rows, -rows]), torch.stack([rows, 2 * rows, -rows])[None]]
        ran = [(x, y) for x in inputs if (y := attempt(copy, x.clone())) is not None]
        candidates = [c for c in candidates if ran and all(agree(_normalise(copy, c, x), y) for x, y in ran)]
        if not candidates:
            return None
    half = attempt(copy, ran[0][0].bfloat16())
    plan = candidates[0]._replace(promotes=getattr(half, "dtype", None) != torch.bfloat16)
    return None if plan.promotes and plan.weight is None else plan


def recognise(module: nn.Module) -> Norm | None:
    forward = original_forward(type(module))
    if forward in (nn.RMSNorm.forward, RMSNorm.forward):
        return Norm("rms_norm", "eps", "weight", native=True)
    if forward in (nn.LayerNorm.forward, LayerNorm.forward):
        return Norm("layer_norm", "eps", "weight", "bias", native=True)
    small = not (module._modules or module._buffers) and len(module._parameters) <= 2
    return attempt(_confirm, module) if small else None
