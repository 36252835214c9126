"""`patch` and `unpatch`."""

import warnings
from collections.abc import Collection

from torch import nn

from . import format1, subclass
from .guards import PLAN
from .install import install
from .probe import probing
from .report import Report

__all__ = ["Report", "patch", "register_attention", "unpatch"]

PARTS = (
    *("norms", "rotary", "mlp", "linears", "recompute", "experts"),
    *("attention", "recurrent", "padding", "head", "loss"),
)


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def patch(model: nn.Module, *, skip: Collection[str] = ()) -> Report:
    """Makes the model's norms, rotary embeddings, gated MLPs, attention and loss run on our ops, in place.

    Its parameters, its state_dict and other models stay as they are. `skip` names parts to leave alone, out of
    "norms", "rotary", "mlp", "linears", "recompute" (keep the inputs of linear layers), "experts", "attention",
    "recurrent" (linear attention), "padding" (run the layers on it), "head" (make the logits as before) and "loss"
    (which includes the head). The report says what was swapped, what was not and why, and what has been bypassed since.
    """
    _require_module(model)
    skip = (skip,) if isinstance(skip, str) else tuple(skip)
    if unknown := [part for part in skip if part not in PARTS]:
        raise ValueError(f"skip takes {', '.join(PARTS)}, not {unknown[0]!r}")
    unpatch(model)
    modules, report = dict(model.named_modules()), Report()
    with probing():
        children_first = sorted(modules, key=lambda name: len(list(modules[name].modules())))
        left = {name: install(modules[name], skip) for name in children_first}
    for name, module in modules.items():
        if PLAN in module.__dict__:
            report.watch(name, module)
        for part, reason in left[name]:
            report.leave(part, name, module, reason)
    if not report.swapped:
        warnings.warn(f"jg.patch found nothing to swap in {type(model).__name__}.\n{report}", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. It does nothing to a model that was not patched."""
    _require_module(model)
    for module in model.modules():
        subclass.restore(module)
        format1.restore_config(module)


def register_attention() -> str:
    """Registers our attention with transformers, and returns the name to pass as `attn_implementation`."""
    from ..transformers.attend import NAME

    return NAME
