"""Pickles and copies of patched modules. They hold the patch's options alone, and are patched again as they load."""

import functools
import sys
from types import ModuleType
from typing import Any

from torch import nn

from .guards import PLAN
from .install import install
from .probe import probing


def reduced(module: Any, base: type) -> Any:
    state = {name: value for name, value in module.__getstate__().items() if name != PLAN}
    return loading, (base, module.__dict__[PLAN].skip), state


@functools.cache
def _loading_class(base: Any, skip: tuple[str, ...]) -> type:
    def set_state(self: Any, state: dict[str, Any]) -> None:
        """Its children have loaded by now."""
        self.__class__ = base
        self.__setstate__({name: value for name, value in state.items() if name != _FORMAT_1_PLAN})
        with probing():
            install(self, skip)

    return type(base.__name__, (base,), {"__setstate__": set_state})


def loading(base: type, skip: tuple[str, ...]) -> Any:
    """Pickles name this function."""
    return object.__new__(_loading_class(base, skip))


# The pickles of version 0.1.0 hold what its probes found, as tuples of classes in the modules below, and configs that
# name our attention and experts.
_FORMAT_1_MODULES = (
    "swap",
    "fusion",
    "norms",
    "gated_norms",
    "activations",
    "rotary",
    "recurrent",
    "switch",
    "experts",
)
_FORMAT_1_PLAN, _FORMAT_1_SWITCH = "_jg_plan", "_jg_attention"


class _Found(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_Found":
        return super().__new__(cls, fields)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)


class _Recipe(_Found):
    def skipped(self) -> tuple[str, ...]:
        linears, activations, _, rotate, _, loss, head, masks, recompute, recurrence, _ = self
        used = {"linears": linears, "mlp": activations, "rotary": rotate, "loss": loss, "head": head}
        used |= {"recompute": recompute or not linears, "recurrent": recurrence or masks}
        return tuple(part for part, found in used.items() if not found)


class _Switched(_Found):
    """Its last field is the implementation that the config named before."""

    setting = "_attn_implementation_internal"

    def __new__(cls, *fields: Any) -> Any:
        from ..transformers import experts

        experts.register_name()
        return super().__new__(cls, *fields)


class _SwitchedExperts(_Switched):
    setting = "_experts_implementation_internal"


def _load_format_1(base: type, found: _Found) -> Any:
    return loading(base, found.skipped() if isinstance(found, _Recipe) else ())


def restore_config(module: nn.Module) -> None:
    """Undoes the patch of version 0.1.0 where that is a name in a config."""
    vars(module).pop(_FORMAT_1_PLAN, None)
    if isinstance(switched := vars(module).pop(_FORMAT_1_SWITCH, None), _Switched):
        if getattr(module.config, switched.setting) == "justgoal":
            setattr(module.config, switched.setting, switched[-1])


_format_1 = ModuleType(f"{__name__}.format_1")
vars(_format_1).update(dict.fromkeys(("Norm", "GatedNorm", "Activation", "Recurrence", "_find"), _Found))
vars(_format_1).update(Recipe=_Recipe, Switched=_Switched, Experts=_SwitchedExperts, _blank=_load_format_1)
sys.modules.update({f"{__package__}.{name}": _format_1 for name in _FORMAT_1_MODULES})
