"""Gated DeltaNet layers: recognises their convolution and their delta rule, runs them, and keeps documents apart.

transformers gives these layers no positions, so their parent hands them down among the keyword arguments.
"""

import functools
import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.recurrent.conv import causal_conv1d
from ...ops.recurrent.delta import gated_delta_rule
from .probe import agree, attempt, noise
from .swap import PLAN, Function

_DOCUMENTS = "_jg_documents"
_RULE_OPTIONS = {"g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens"}


class Recurrence(NamedTuple):
    """The global functions of a layer's forward that the probes confirmed."""

    convolutions: tuple[str, ...]
    rules: tuple[str, ...]


def _recurrence(module: Any) -> Recurrence | None:
    return getattr(module.__dict__.get(PLAN), "recurrence", None)


def documents(layer: Any, position_ids: Any, **arguments: Any) -> dict[str, Any]:
    """Keyword arguments for the layer: ids that change wherever a position does not follow the one before it.

    As for attention, only a call with no padding and no cache may be packed. Any other gets no argument.
    """
    plain = all(arguments.get(name) is None for name in ("attention_mask", "cache", "cache_params"))
    if not (plain and _recurrence(layer)):
        return {}
    if not (isinstance(position_ids, Tensor) and position_ids.ndim == 2):
        return {_DOCUMENTS: None}
    return {_DOCUMENTS: position_ids - torch.arange(position_ids.shape[1], device=position_ids.device)}


def _packing(module: Any, offsets: Any, options: dict[str, Any]) -> tuple[bool, Tensor | None]:
    """Whether our op may take the call, and the ids if no offsets mark the documents. It takes those out of options."""
    plain, ids = _DOCUMENTS in options, options.pop(_DOCUMENTS, None)
    return _recurrence(module) is not None and (plain or offsets is None), ids if offsets is None else None


def _filters(*args: Any) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """x [B, C, S], the weight and the bias, from those three or from (nn.Conv1d, x, cache, layer index).

    With a cache, the second form has bookkeeping to do.
    """
    if len(args) == 4 and isinstance(conv := args[0], nn.Conv1d) and conv.dilation == (1,) and args[2] is None:
        return args[1], conv.weight.squeeze(1), conv.bias
    return args if len(args) == 3 and isinstance(args[0], Tensor) else None


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    return causal_conv1d(x.mT, weight, bias, **options).mT


def convolve(module: Any, function: Function, *args: Any, **options: Any) -> Any:
    offsets, activation = options.get("cu_seq_lens_q"), options.get("activation")
    (usable, ids), filters = _packing(module, offsets, options), _filters(*args)
    if not (usable and filters and activation in (None, "silu", "swish") and "dilation" not in options):
        return function(*args, **options)
    ids = None if ids is None else ids.expand(filters[0].shape[0], -1)
    return _convolve(*filters, activation=activation, cu_seqlens=offsets, document_ids=ids)


def _apply_rule(*args: Any, **options: Any) -> Any:
    return gated_delta_rule(*args, qk_l2norm=options.pop("use_qk_l2norm_in_kernel", False), **options)


def delta_rule(module: Any, function: Function, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """A decay of zero at a document's first token forgets all before it."""
    usable, ids = _packing(module, options.get("cu_seqlens"), options)
    if not (usable and "scale" not in options and q.shape[1]):
        if q.shape[2] != v.shape[2]:  # the forward itself no longer does this
            q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
        return function(q, k, v, **options)
    known = {name: value for name, value in options.items() if name in _RULE_OPTIONS}
    if ids is not None:
        starts, g = F.pad(ids[:, 1:] != ids[:, :-1], (1, 0)), known["g"]
        known["g"] = g.masked_fill(starts.view(*starts.shape, *[1] * (g.ndim - 2)), -torch.inf)
    return _apply_rule(q, k, v, **known)


def split(module: Any, function: Function, x: Tensor, places: Any, dim: int = 0) -> Any:
    """`torch.tensor_split`. A part that is the whole is not sliced, since the backward of a slice is a copy."""
    if isinstance(places, list) and len(places) == 1 and places[0] == x.shape[dim]:
        return x, x.narrow(dim, 0, 0)
    return function(x, places, dim)


def join(module: Any, function: Function, parts: Any, *args: Any, **options: Any) -> Any:
    """`torch.cat`, with no copy of a lone part."""
    return parts[0] if len(parts) == 1 and "out" not in options else function(parts, *args, **options)


def _is_convolution(function: Function) -> bool:
    conv, x = nn.Conv1d(6, 6, 4, groups=6, padding=3, dtype=torch.float64), noise(2, 6, 9)
    filters: Any = _filters(conv, x, None, 0)
    return any(
        all(
            agree(attempt(function, *args, activation=name), _convolve(*filters, activation=name))
            for name in (None, "silu")
        )
        for args in (filters, (conv, x, None, 0))
    )


def _is_rule(function: Function) -> bool:
    q, k, v = noise(2, 5, 2, 8), noise(2, 5, 2, 8) / 3, noise(2, 5, 2, 6)
    given = {"g": -noise(2, 5, 2).abs(), "beta": noise(2, 5, 2).sigmoid(), "initial_state": noise(2, 2, 8, 6)}
    for more in ({}, {"use_qk_l2norm_in_kernel": True}):
        found, expected = (f(q, k, v, output_final_state=True, **given, **more) for f in (function, _apply_rule))
        if not all(agree(*pair, 1e-4) for pair in zip(found, expected, strict=True)):
            return False
    return True


@functools.lru_cache(maxsize=64)
def _passes(probe: Any, function: Function) -> bool:
    return bool(attempt(probe, inspect.unwrap(function)))


def recognise(forward: Any) -> Recurrence | None:
    """The functions are probed without their decorators, which may send them to a package that needs a GPU."""

    def confirmed(word: str, probe: Any) -> tuple[str, ...]:
        functions = {name: forward.__globals__.get(name) for name in forward.__code__.co_names if word in name}
        return tuple(name for name, each in functions.items() if callable(each) and _passes(probe, each))

    if forward is None or not forward.__code__.co_flags & inspect.CO_VARKEYWORDS:
        return None
    # With only one of the two, documents would be kept apart only in part.
    rules = confirmed("delta_rule", _is_rule)
    convolutions = rules and confirmed("conv1d", _is_convolution)
    return Recurrence(convolutions, rules) if convolutions else None
