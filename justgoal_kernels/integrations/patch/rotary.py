"""Recognises a model's `rotate(q, k, cos, sin)` by what it computes, and runs it, with the norms of q and k."""

import functools
import importlib
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.rotary.qk_norm import qk_norm_rope
from ...ops.rotary.rope import rope
from .norms import parameter, rms_plan
from .probe import agree, attempt, noise, probing
from .swap import PLAN, Function


class Rotation(NamedTuple):
    function: Function
    interleaved: bool
    channels: int  # that one value of cos turns
    promotes: bool  # a wider cos widens the results
    home: tuple[str, str]  # the function's module, and its name there

    # Where `kernels` is installed, transformers makes the function a module of a local class, which can neither be
    # pickled nor keep its identity in a copy.
    def __reduce__(self) -> Any:
        return _find, self.home

    def __deepcopy__(self, _: Any) -> "Rotation":
        return self


def _find(module: str, name: str) -> Rotation | None:
    with probing():
        return recognise(getattr(importlib.import_module(module), name), (module, name))


def _plan(owner: Any, function: Function, q: Any, k: Any, cos: Any) -> Rotation | None:
    plan = recipe.rotation if (recipe := owner.__dict__.get(PLAN)) is not None else None
    if plan is None or function is not plan.function or k is None or (q.ndim, k.ndim, cos.ndim) != (4, 4, 3):
        return None
    # Under autocast, attention would narrow the widened results again.
    return None if plan.promotes and q.dtype != cos.dtype and not torch._C._is_any_autocast_enabled() else plan


def rotate(owner: Any, function: Function, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    """`function(q, k, cos, sin)`."""
    if (plan := _plan(owner, function, q, k, cos)) is None:
        return function(q, k, cos, sin)
    return rope(q, k, cos, sin, rotary_dim=plan.channels * cos.shape[-1], interleaved=plan.interleaved)


def norm_rotate(
    owner: Any, function: Function, q: Tensor, k: Tensor, cos: Any, sin: Any, q_norm: Any, k_norm: Any, swapped: bool
) -> Any:
    """`function(q_norm(q), k_norm(k), cos, sin)`. If `swapped`, the model applies its norms to [B, S, H, D]."""
    plan, first, second = _plan(owner, function, q, k, cos), rms_plan(q_norm), rms_plan(k_norm)
    if plan is not None and first is not None and second is not None and first.offset == second.offset:
        q_weight, k_weight = parameter(q_norm, first.weight), parameter(k_norm, second.weight)
        eps = getattr(q_norm, first.eps)
        widened = first.promotes and q_weight.dtype != q.dtype and not torch._C._is_any_autocast_enabled()
        if eps == getattr(k_norm, second.eps) and not widened:
            return qk_norm_rope(
                q, k, q_weight, k_weight, cos, sin, eps,
                weight_offset=first.offset, rotary_dim=plan.channels * cos.shape[-1], interleaved=plan.interleaved,
            )  # fmt: skip
    if swapped:
        q, k = q_norm(q.transpose(1, 2)).transpose(1, 2), k_norm(k.transpose(1, 2)).transpose(1, 2)
    else:
        q, k = q_norm(q), k_norm(k)
    return rotate(owner, function, q, k, cos, sin)


@functools.cache
def recognise(function: Function, home: tuple[str, str]) -> Rotation | None:
    """The op must agree with the function at every width of cos that the function takes."""
    q, k = noise(2, 6, 5, 16), noise(2, 3, 5, 16)
    tables = [(noise(2, 5, width), noise(2, 5, width)) for width in (16, 8, 4)]
    ran = [(each, result) for each in tables if (result := attempt(function, q.clone(), k.clone(), *each)) is not None]

    def matches(interleaved: bool, channels: int) -> bool:
        for (cos, sin), expected in ran:
            found = rope(q, k, cos, sin, rotary_dim=channels * cos.shape[-1], interleaved=interleaved)
            if not isinstance(expected, tuple) or not all(agree(*pair) for pair in zip(found, expected, strict=True)):
                return False
        return bool(ran)

    for interleaved, channels in itertools.product((False, True), (1, 2)):
        if attempt(matches, interleaved, channels):
            half = attempt(function, q.bfloat16(), k.bfloat16(), *ran[0][0])
            return Rotation(function, interleaved, channels, half is None or half[0].dtype != torch.bfloat16, home)
    return None
