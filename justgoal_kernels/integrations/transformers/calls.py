"""The call of a causal backbone, as the paths around its forward see it: padding, graphs and decoding."""

import inspect
from typing import Any

import torch
from torch import nn

from ..patch.assumptions import global_names
from ..patch.fastpath import Known
from ..patch.probe import Refused
from . import versions


def parameters(known: Known) -> list[str] | None:
    """Those after `self`, or None if it is not the forward of a causal backbone."""
    _, *names = inspect.signature(known.forward).parameters
    makers = set(versions.CAUSAL_MASK_MAKERS) & global_names(known.forward).keys()
    return names if makers and {"attention_mask", "position_ids"} <= set(names) else None


def arguments(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """By name. None for a call that has too many, or gives one twice."""
    given = dict(zip(names, args, strict=False)) | kwargs
    return given if len(given) == len(args) + len(kwargs) else None


def layers_of(backbone: Any) -> nn.ModuleList:
    lists = [each for each in backbone._modules.values() if type(each) is nn.ModuleList and len(each)]
    if not lists:
        raise Refused("it has no list of layers")
    return max(lists, key=len)


def require_our_masks(known: Known) -> None:
    if not known.of("mask maker"):
        raise Refused("its attention does not take our masks")


def setting(backbone: Any, given: dict[str, Any], name: str) -> Any:
    return getattr(backbone.config, name, None) if given.get(name) is None else given[name]


def require_plain_arguments(backbone: Any, given: dict[str, Any]) -> None:
    """Raises `Refused` for any that may have the batch's shape, or asks for a result that has."""
    for name, value in given.items():
        if value is not None and name not in versions.UNPADDED_ARGUMENTS:
            raise Refused(f"it was given {name}")
    if setting(backbone, given, "output_attentions") or versions.collects_outputs():
        raise Refused("attention weights are asked for, or its caller collects its layers' outputs")
    checkpointed = getattr(backbone, "gradient_checkpointing", False) and backbone.training and torch.is_grad_enabled()
    if setting(backbone, given, "use_cache") and not checkpointed:
        raise Refused("it fills a cache; pass use_cache=False")
