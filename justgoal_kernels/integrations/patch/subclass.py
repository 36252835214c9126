"""Gives one module another `forward`, by moving it to a subclass of the same name.

A `forward` set on the instance would stay bound to it in the copies that DataParallel makes, and would not pickle.
"""

import functools
import sys
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ..._compat import hide_from_dynamo
from . import placement, walks
from .assumptions import is_library_code
from .guards import BASE, PLAN, REPLACED_FORWARD, base_class, intercepted
from .plans import Plan

_OURS = "_jg_forward"


def _choose(module: Any, base: Any) -> Any:
    plan, current = module.__dict__.get(PLAN), base.forward
    if plan is None or not plan.was_made_for(current) or intercepted():
        return current
    if "forward" in module.__dict__ and not torch.compiler.is_compiling():
        plan.reached_through = id(module.__dict__["forward"])
    return plan.choose(module)


def _uncompiled(function: Any, *args: Any) -> Any:
    return function(*args)


hide_from_dynamo(_uncompiled.__code__)


def _trl(module: nn.Module) -> Any:
    """Our integration, for a module whose forward TRL may have replaced, or else None."""
    if "trl" not in sys.modules or "forward" not in module.__dict__:
        return None
    from .. import trl

    return trl


def _adopt_forward(module: nn.Module) -> None:
    if PLAN in module.__dict__ and (trl := _trl(module)):
        trl.adopt(module)


@functools.cache
def _subclass(base: type, original: Any, finish: Any, methods: Any) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _choose(self, base)(self, *args, **kwargs)

    def finishing_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _uncompiled(finish, _uncompiled(_choose, self, base)(self, *args, **kwargs))

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not patched or PLAN not in self.__dict__:
            return base.__reduce_ex__(self, protocol)  # type: ignore[call-arg]
        from .stored import reduced

        return reduced(self, base)

    def set_attribute(self: Any, name: str, value: Any) -> None:
        base.__setattr__(self, name, value)  # type: ignore[call-arg]
        if name == "forward":
            _adopt_forward(self)

    ours: Any = finishing_forward if finish else forward
    ours.__code__ = ours.__code__.replace()  # Dynamo keeps only a few graphs for each code object
    if finish:
        hide_from_dynamo(ours.__code__, and_callees=False)
    ours = functools.wraps(original)(ours)
    # transformers finds a model's settings by these names.
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    if hasattr(base, "get_output_embeddings"):  # a whole model, which a trainer may give another forward
        names["__setattr__"] = set_attribute
    names |= walks.methods_for(base) | (methods(base) if methods else {})
    patched = type(base.__name__, (base,), names | {"forward": ours, "__reduce_ex__": reduce, BASE: base, _OURS: ours})
    return patched


def _bound_forwards(module: nn.Module, function: Any) -> list[str]:
    """The attributes in which accelerate keeps the module's forward, while it is hooked and afterwards."""
    bound = MethodType(function, module)
    return [name for name in ("forward", placement.OWN_FORWARD) if module.__dict__.get(name) == bound]


def _move(module: Any, cls: Any) -> None:
    names = _bound_forwards(module, type(module).forward)
    module.__class__ = cls
    module.__dict__.update(dict.fromkeys(names, MethodType(cls.forward, module)))


def obstacle(module: nn.Module) -> str | None:
    """Why a module cannot be swapped."""
    if "forward" in module.__dict__ and not _bound_forwards(module, type(module).forward):
        if not ((trl := _trl(module)) and trl.fused_forward(module)):
            return REPLACED_FORWARD
    return "it has parametrizations" if is_parametrized(module) else None


def swap(module: nn.Module, plan: Plan) -> None:
    cls: Any = type(module)
    if not issubclass(cls, _subclass(base_class(module), plan.original, plan.finish, plan.methods)):
        _move(module, _subclass(cls, plan.original, plan.finish, plan.methods))
    module.__dict__[PLAN] = plan
    plan.reached_through = id(module.__dict__.get("forward"))
    _adopt_forward(module)


def restore(module: nn.Module) -> None:
    """Where FSDP has put a class of its own on top, ours stays under it, and with no plan runs the original."""
    if (plan := module.__dict__.pop(PLAN, None)) is not None and plan.adopted is not None:
        plan.adopted.release(module)
        plan.adopted = None  # so that a `swap` back to this plan adopts the forward again
    if base := vars(type(module)).get(BASE):
        _move(module, base)


def _runs_ours(cls: Any) -> bool:
    """transformers decorates the forward of each subclass of its layers."""
    forward: Any = getattr(cls, "forward", None)
    ours = getattr(cls, _OURS, None)
    while forward is not ours and hasattr(forward, "__wrapped__") and is_library_code(forward):
        forward = forward.__wrapped__
    return ours is not None and forward is ours


def original_forward(module: nn.Module) -> Any:
    """None for a TorchScript module."""
    cls = type(module)
    return getattr(getattr(cls, BASE) if _runs_ours(cls) else cls, "forward", None)


def detour(module: Any) -> str | None:
    """Why the class of a patched module no longer leads to its plan."""
    if (plan := module.__dict__.get(PLAN)) is None:
        return "it is not patched"
    cls = type(module)
    return None if _runs_ours(cls) and plan.was_made_for(getattr(cls, BASE).forward) else REPLACED_FORWARD
