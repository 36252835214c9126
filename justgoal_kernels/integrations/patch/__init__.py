"""`patch` and `unpatch`. Nothing here imports transformers unless the caller has."""

import re
import sys
import warnings
from collections.abc import Callable, Collection

from torch import nn

from . import activations, fusion, gated_norms, norms, swap
from .probe import probing
from .report import Report
from .source import Unreadable

__all__ = ["Report", "patch", "register_attention", "unpatch"]

PARTS = ("norms", "rotary", "mlp", "linears", "recompute", "experts", "attention", "recurrent", "head", "loss")
# Modules that a user would expect to be swapped, by the end of their class's name.
_EXPECTED = {
    "norms": (r"Norm\w*", "a probe found no RMS norm or layer norm over the last axis"),
    "mlp": ("MLP|FeedForward", "no product with a SiLU or a GELU was found outside a loop"),
    "experts": ("Experts", "it does not use transformers' experts interface"),
    "attention": ("Attention", "it does not use transformers' attention interface"),
    "recurrent": ("DeltaNet", "a probe found no causal convolution and gated delta rule"),
    "loss": ("ForCausalLM|LMHeadModel", "its loss is not transformers' causal language-model loss"),
}


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _patch_leaf(name: str, module: nn.Module, skip: Collection[str], report: Report) -> None:
    if "norms" not in skip and (norm := norms.recognise(module) or gated_norms.recognise(module)):
        if not (reason := swap.obstacle(module)):
            swap.swap(module, norm)
        report.add(norm.op, name, module, reason)
    elif "mlp" not in skip and not swap.obstacle(module) and (activation := activations.recognise(module)):
        forward = fusion.own_forward(module)
        if activation.kind == "tanh" and forward and "tanh" in forward.__code__.co_names:
            swap.swap(module, activation)
            report.add("gelu", name, module)
        else:
            swap.mark(module, activation)


def _patch_forward(name: str, module: nn.Module, skip: Collection[str], report: Report) -> None:
    if (forward := fusion.own_forward(module)) is None or swap.PLAN in vars(module):
        return
    try:
        recipe = fusion.recipe(module, forward, skip)
        ops = fusion.rewrite(swap.original_forward(type(module)), recipe)[1] if any(recipe) else ()
    except Unreadable as error:
        return report.add("fusion", name, module, str(error))
    reason = swap.obstacle(module)
    if ops and not reason:
        swap.swap(module, recipe)
    for op in ops:
        report.add(op, name, module, reason)
    if "rotary" not in skip and fusion.rotary_functions(forward) and not {"rope", "qk_norm_rope"} & set(ops):
        report.add("rotary", name, module, "a probe found no rotation of the form f(q, k, cos, sin)")
    if "head" not in skip and "cross_entropy" in ops:
        report.add("head", name, module, "it is not a plain nn.Linear whose logits go straight to the loss")


def _note_the_rest(model: nn.Module, skip: Collection[str], report: Report) -> None:
    ops = {
        "norms": ("rms_norm", "layer_norm", "gated_rms_norm"),
        "recurrent": ("gated_delta_rule",),
        "mlp": ("glu",),
        "experts": ("moe", "glu"),
        "loss": ("cross_entropy", "linear_cross_entropy"),
    }
    noted = {(entry.name, entry.what) for entry in report.entries}
    for name, module in model.named_modules():
        for part, (pattern, reason) in _EXPECTED.items():
            known = any((name, what) in noted for what in (part, "fusion", *ops.get(part, ())))
            # Some models call the block around their experts an MLP.
            known |= part == "mlp" and any(type(each).__name__.endswith("Experts") for each in module.children())
            if part not in skip and not known and re.search(f"(?<!^PeftModel)({pattern})$", type(module).__name__):
                report.add(part, name, module, reason)


def _switches(model: nn.Module, skip: Collection[str], report: Report) -> list[Callable[[nn.Module, Report], None]]:
    """The parts that go through one of transformers' interfaces."""
    parts = [part for part in ("attention", "experts") if part not in skip]
    if not parts or "transformers.modeling_utils" not in sys.modules:
        return []
    try:
        from .experts import switch_experts
        from .switch import switch
    except ImportError as error:
        report.add(parts[0], "", model, f"it needs transformers 5.17 ({error})")
        return []
    return [switch if part == "attention" else switch_experts for part in parts]


def patch(model: nn.Module, *, skip: Collection[str] = ()) -> Report:
    """Makes the model's norms, rotary embeddings, gated MLPs, attention and loss run on our ops, in place.

    Its parameters, its state_dict and other models stay as they are. `skip` names parts to leave alone, out of
    "norms", "rotary", "mlp", "linears", "recompute" (keep the inputs of linear layers), "experts", "attention",
    "recurrent" (linear attention), "head" (make the logits as before) and "loss" (which includes the head). The report
    says what was swapped, and what was not and why.
    """
    _require_module(model)
    skip = [skip] if isinstance(skip, str) else list(skip)
    if unknown := [part for part in skip if part not in PARTS]:
        raise ValueError(f"skip takes {', '.join(PARTS)}, not {unknown[0]!r}")
    unpatch(model)
    report = Report()
    switches = _switches(model, skip, report)
    with probing():
        for switch in switches:
            switch(model, report)
        for step in (_patch_leaf, _patch_forward):
            for name, module in model.named_modules():
                step(name, module, skip, report)
    _note_the_rest(model, skip, report)
    if not report.swapped:
        warnings.warn(f"jg.patch found nothing to swap in {type(model).__name__}.\n{report}", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. It does nothing to a model that was not patched."""
    _require_module(model)
    for module in model.modules():
        swap.restore(module)
        if switched := vars(module).pop(swap.SWITCHED, None):
            switched.undo(module)


def register_attention() -> str:
    """Registers our attention with transformers, and returns the name to pass as `attn_implementation`."""
    from .attention import NAME

    return NAME
