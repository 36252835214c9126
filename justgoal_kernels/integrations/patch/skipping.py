"""What `skip` may name, and what each module's plan then keeps of it: parts, ops, and modules below that one."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

Filter = Callable[[str, nn.Module], bool]  # of a module's name and the module
Skip = tuple[str, ...]

# Each part, with the ops that the report lists for it.
PARTS = {
    "norms": ("rms_norm", "layer_norm", "add_rms_norm", "gated_rms_norm"),
    "rotary": ("rope", "qk_norm_rope"),
    "mlp": ("glu", "gelu"),
    "linears": ("lora_linear",),
    "recompute": (),
    "experts": ("moe", "lora_moe"),
    "attention": ("masks",),
    "recurrent": ("causal_conv1d", "gated_delta_rule", "documents", "delta_gates", "delta_step"),
    "padding": (),
    "kept_layers": (),
    "graphs": (),
    "decoding": (),
    "head": ("linear_cross_entropy", "token_logprobs"),
    "loss": ("cross_entropy",),
    "fp8": ("fp8_linear", "fp8_moe"),
    "fp8_copies": (),
}
PART_OF = {op: part for part, ops in PARTS.items() for op in ops}
# These have no fast path of their own, or are right only together.
_WITH_THEIR_PARTS = ("lora_linear", "lora_moe", "causal_conv1d", "gated_delta_rule", "documents", *PARTS["head"])
_MODULE = "self."  # before a module's name, which is then its spelling in a forward
_WHOLE = "self"


def resolved(model: nn.Module, skip: str | Filter | Iterable[str | Filter]) -> Skip:
    """For the model itself. Raises for a name that is no part, op or module."""
    if not (isinstance(skip, (str, Iterable)) or callable(skip)):
        raise TypeError(f"skip must be a name, a function or a collection of these, not {type(skip).__name__}")
    given: list[Any] = [skip] if isinstance(skip, str) or callable(skip) else list(skip)
    modules, found = dict(model.named_modules(remove_duplicate=False)), []
    chosen: list[nn.Module] = []
    for each in given:
        if isinstance(each, (type, nn.Module)) or not (isinstance(each, str) or callable(each)):
            kind = "a class" if isinstance(each, type) else type(each).__name__
            raise TypeError(f"skip takes names, and functions of a module's name and the module, not {kind}")
        if callable(each):
            chosen += [module for name, module in modules.items() if each(name, module)]
        elif each in PARTS or each in PART_OF:
            found.append(PART_OF[each] if each in _WITH_THEIR_PARTS else each)
        elif each in modules:
            chosen.append(modules[each])
        else:
            raise ValueError(f"skip takes {', '.join(PARTS)}, an op in the report or a module's name, not {each!r}")
    inside = {id(each) for module in chosen for each in module.modules()}
    names = [_MODULE + name if name else _WHOLE for name, module in modules.items() if id(module) in inside]
    return tuple(dict.fromkeys([*found, *names]))


def leaves_out(skip: Skip, name: str) -> bool:
    return (_MODULE + name if name else _WHOLE) in skip


def for_module(skip: Skip, name: str) -> Skip:
    """The model's `skip`, for one of its modules."""
    prefix = f"{_MODULE}{name}." if name else _MODULE
    below = (_MODULE + each.removeprefix(prefix) for each in skip if each.startswith(prefix))
    return (*(each for each in skip if not each.startswith(_MODULE)), *below)


def reaches(skip: Skip, spelling: str) -> bool:
    """Whether the child with this spelling, or a module inside it, is left out."""
    return any(each == spelling or each.startswith(f"{spelling}.") for each in skip if each.startswith(_MODULE))


def parts_in(skip: Skip) -> set[str]:
    """Those that are skipped, wholly or in one of their ops."""
    return {PART_OF.get(each, each) for each in skip}
