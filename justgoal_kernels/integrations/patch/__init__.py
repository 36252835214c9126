"""`patch` and `unpatch`."""

import warnings
from collections.abc import Collection

from torch import nn

from . import format1, options, skipping, subclass
from .fp8 import roles, settings
from .guards import PLAN
from .install import install, is_served_nearby
from .probe import forget_refusals, probing
from .report import Report
from .skipping import Filter

__all__ = ["Report", "patch", "register_attention", "unpatch"]


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def patch(
    model: nn.Module,
    *,
    skip: str | Filter | Collection[str | Filter] = (),
    precision: str | None = None,
    graphs: bool | None = None,
    fp8_min_size: int | None = None,
) -> Report:
    """Makes the model's norms, rotary embeddings, gated MLPs, attention and loss run on our ops, in place.

    Its parameters, its state_dict and other models stay as they are. `skip` names parts to leave alone, out of
    "norms", "rotary", "mlp", "linears", "recompute" (keep the inputs of linear layers), "experts", "attention",
    "recurrent" (linear attention), "padding" (run the layers on it), "decoding" (replay no step of `generate`),
    "head" (make the logits as before) and "loss" (which includes the head). It also takes the ops in the report, and
    modules: by name, or by a function `f(name, module)` that is true for them. The report says what was swapped, what
    was not and why, and what has been bypassed since.

    `precision="fp8"` multiplies in FP8 in linear layers and experts, where a kernel takes them, and on a CPU emulates
    that. Heads and routers stay wide, and so do weights of fewer than `fp8_min_size` elements, by default 2**20.
    Where a GPU has memory to spare, weights keep their quantised copies in training, unless `skip` has "fp8_copies".

    The layers of a transformers model are replayed from CUDA graphs where that is safe and the host would be the limit.
    `graphs=True` replays them wherever it is safe, and `graphs=False` never.
    """
    require_module(model)
    if graphs is not None and not isinstance(graphs, bool):
        raise TypeError(f"graphs must be None, True or False, not {graphs!r}")
    keywords = *settings.encoded(precision, fp8_min_size), *options.encoded(graphs=graphs)
    report = patch_with(model, (*skipping.resolved(model, skip), *keywords))
    if not report.swapped:
        warnings.warn(f"jg.patch found nothing to swap in {type(model).__name__}.\n{report}", stacklevel=2)
    return report


def patch_with(model: nn.Module, skip: skipping.Skip) -> Report:
    """`patch`, with `skip` as a plan keeps it."""
    unpatch(model)
    forget_refusals()
    modules, report = dict(model.named_modules()), Report()
    chosen = [name for name in modules if not skipping.leaves_out(skip, name)]
    wide = {} if settings.min_size(skip, "fp8_linear") is None else roles.kept_wide(model)
    own = {name: settings.without(skip) if modules[name] in wide else skip for name in chosen}
    with probing():
        children_first = sorted(chosen, key=lambda name: len(list(modules[name].modules())))
        left = {name: install(modules[name], skipping.for_module(own[name], name)) for name in children_first}
    for name in chosen:
        if PLAN in modules[name].__dict__:
            report.watch(name, modules[name])
        if role := wide.get(modules[name]):
            report.leave(settings.PART, name, modules[name], role)
        for part, reason in left[name]:
            if not is_served_nearby(modules[name], modules[name.rpartition(".")[0]], part, reason):
                report.leave(part, name, modules[name], reason)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. It does nothing to a model that was not patched."""
    require_module(model)
    for module in model.modules():
        subclass.restore(module)
        format1.restore_config(module)


def register_attention() -> str:
    """Registers our attention with transformers, and returns the name to pass as `attn_implementation`."""
    from ..transformers.attend import NAME

    return NAME
