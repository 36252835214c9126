"""Loads the pickles of patched models that version 0.1.0 wrote.

They hold what its probes found, as tuples of classes in the modules below, and configs that name our attention and
experts.
"""

import sys
from types import ModuleType
from typing import Any

from torch import nn

from .stored import FORMAT_1_PLAN, loading

_MODULES = (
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
_SWITCH = "_jg_attention"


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


def _load(base: type, found: _Found) -> Any:
    return loading(base, found.skipped() if isinstance(found, _Recipe) else ())


def restore_config(module: nn.Module) -> None:
    """Undoes the patch of version 0.1.0 where that is a name in a config."""
    vars(module).pop(FORMAT_1_PLAN, None)
    if isinstance(switched := vars(module).pop(_SWITCH, None), _Switched):
        if getattr(module.config, switched.setting) == "justgoal":
            setattr(module.config, switched.setting, switched[-1])


_classes = ModuleType(f"{__name__}.classes")
vars(_classes).update(dict.fromkeys(("Norm", "GatedNorm", "Activation", "Recurrence", "_find"), _Found))
vars(_classes).update(Recipe=_Recipe, Switched=_Switched, Experts=_SwitchedExperts, _blank=_load)
sys.modules.update({f"{__package__}.{name}": _classes for name in _MODULES})
