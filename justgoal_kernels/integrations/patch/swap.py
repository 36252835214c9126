"""Gives one module another `forward`, by moving it to a subclass of the same name.

A `forward` set on the instance would stay bound to it in the copies that DataParallel makes, and would not pickle.
What a probe found is the module's *plan*. A patched forward that finds no plan behaves as the original.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as _torch_module
from torch.nn.utils.parametrize import is_parametrized

PLAN = "_jg_plan"
SWITCHED = "_jg_attention"  # on a transformers model or its experts: the implementation that it had before
Function = Callable[..., Any]


def original_forward(cls: type) -> Any:
    """None for a TorchScript module."""
    return getattr(forward := getattr(cls, "forward", None), "_jg_original", forward)


@functools.cache
def _subclass(cls: type, plan: Any) -> type:
    original = original_forward(cls)
    forward = plan.forward(original)
    forward._jg_original = original

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not patched:
            return cls.__reduce_ex__(self, protocol)  # type: ignore[call-arg]
        return _blank, (cls, plan), self.__getstate__()

    # transformers finds a model's settings by these names.
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    patched = type(cls.__name__, (cls,), names | {"forward": forward, "__reduce_ex__": reduce, "_jg_base": cls})
    return patched


def _blank(cls: type, plan: Any) -> Any:
    return object.__new__(_subclass(cls, plan))


def obstacle(module: nn.Module) -> str | None:
    if "forward" in module.__dict__:
        return "another library has replaced its forward"
    return "it has parametrizations" if is_parametrized(module) else None


def mark(module: nn.Module, plan: Any) -> None:
    module.__dict__[PLAN] = plan


def swap(module: nn.Module, plan: Any) -> None:
    """`plan` is hashable, and `plan.forward(the original)` makes the new forward."""
    cls: Any = type(module)
    module.__class__ = _subclass(cls, plan)
    mark(module, plan)


def restore(module: nn.Module) -> None:
    module.__dict__.pop(PLAN, None)
    if base := type(module).__dict__.get("_jg_base"):  # unless FSDP has put a class of its own on top
        module.__class__ = base


def is_bare(module: nn.Module) -> bool:
    """Whether calling the module runs its class's forward and nothing else. Only then may a fused op stand for it."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _torch_module._global_forward_hooks
        or _torch_module._global_forward_pre_hooks
        or "forward" in module.__dict__
    )


def fusable(module: Any) -> Any:
    """A child's plan, or None if it has since been replaced, wrapped or hooked."""
    return module.__dict__.get(PLAN) if isinstance(module, nn.Module) and is_bare(module) else None
