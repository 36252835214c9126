"""One call of a model's attention function: on our op where that computes the same, or else on the function."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat import forward_hooks
from ...ops.attention.api import attention
from ...ops.common import HALF, with_autocast
from ...runtime.dispatch.modes import state
from ..patch.dropout import obstacle as dropout_obstacle
from ..patch.fastpath import note
from ..patch.probe import Refused
from . import versions
from .causal_mask import CausalMask, is_described
from .decode_step import Cached, StepMask
from .documents import DOCUMENTS
from .gaps import gapped_attention
from .implementations import NAME, sdpa_obstacle
from .masks import describe

_KNOWN_OPTIONS = versions.ATTENTION_OPTIONS | versions.PASSED_ALONG | {DOCUMENTS}


class Meaning(NamedTuple):
    """What an attention function does with its options."""

    causal_by_default: bool = False  # with no mask
    softcap: bool = True
    sinks: bool = True
    weights: bool = False  # its second result is not None
    ignored: str | None = None  # an option beyond the known ones that it does not read


def ignored_option(function: Any) -> str | None:
    return None if versions.reads_option(function, versions.SELECTED_KEYS) else versions.SELECTED_KEYS


_SDPA = Meaning(causal_by_default=True, sinks=False, ignored=ignored_option(versions.SDPA))  # but it drops a softcap
_FLEX = Meaning(weights=True)
_BY_NAME = Meaning(causal_by_default=True)


def _with_gaps(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Tensor:
    return gapped_attention(*tensors, *scalars)[0]


def is_causal(meaning: Meaning, module: Any, query: Tensor, mask: Any, options: dict[str, Any]) -> bool:
    """With no mask, one query sees every key."""
    if mask is not None or not meaning.causal_by_default or query.shape[2] == 1:
        return False
    return bool(getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"])


def _describes(mask: Any, query: Tensor, key: Tensor) -> bool:
    if not is_described(mask):
        return False
    return (mask.shape[0], mask.shape[2], mask.shape[3]) == (query.shape[0], query.shape[2], key.shape[2])


def plain_mask(mask: Any) -> Any:
    return mask.plain() if isinstance(mask, CausalMask) else mask


def run_attention(
    meaning: Meaning, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> Tensor:
    """Takes [B, H, S, D] and returns [B, S, H, D]."""
    scale, softcap, sinks = options.get("scaling"), options.get("softcap"), options.get("s_aux")
    causal, dropout = is_causal(meaning, module, q, mask, options), options.get("dropout") or 0.0
    extras: dict[str, Any] = {"scale": scale, "enable_gqa": True, "softcap": softcap, "sinks": sinks}
    if not _describes(mask, q, k):
        output = attention(q, k, v, plain_mask(mask), dropout, causal, **extras)
    elif mask.needs_keys is not None and mask.documents is None and not dropout:
        tensors = (q, k, v, sinks, mask.confined, mask.unpadded[:, None, None], mask.needs_keys)
        scalars = (q.shape[-1] ** -0.5 if scale is None else scale, mask.window, softcap or 0.0, state.strict)
        output = with_autocast(_with_gaps, tensors, scalars, 3)
    else:
        confines = mask.confined is not None and mask.needs_keys is None
        keys = None if confines or mask.unpadded is None else mask.unpadded[:, None, None]
        ids = mask.confined if confines else mask.documents
        output = attention(q, k, v, keys, dropout, True, window_size=(mask.window, -1), document_ids=ids, **extras)
    return output.transpose(1, 2).contiguous()


def _unknown_option(options: dict[str, Any], ignored: str | None = None) -> str | None:
    for name, value in options.items():
        if value is not None and name not in _KNOWN_OPTIONS and name != ignored:
            return f"it was given {name}, which our attention does not know"
    return None


def refusal(meaning: Meaning, module: Any, q: Any, k: Any, mask: Any, options: dict[str, Any]) -> str | None:
    """Why our op would not compute what the function does."""
    if reason := _unknown_option(options, meaning.ignored):
        return reason
    if options.get("softcap") is not None and not meaning.softcap:
        return "it was given a softcap that its attention does not apply"
    sinks = options.get("s_aux")
    if sinks is not (getattr(module, "sinks", sinks) if meaning.sinks else None):
        return "it was given sinks other than those that its attention uses"
    if q.ndim != 4 or k.ndim != 4:
        return "its queries and keys are not [B, H, S, D]"
    if mask is not None:
        if not (isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[3] == k.shape[2]):
            return "its mask is no tensor of four axes over its keys"
        if not (mask.dtype in (q.dtype, torch.float32) or (mask.dtype == torch.bool and meaning.causal_by_default)):
            return f"its mask is {mask.dtype}"
    if meaning.weights and not all(map(versions.is_output_collector, forward_hooks(module))):
        return "a hook may read its attention weights"
    return None


def _costs_less(q: Tensor, k: Tensor, mask: Any, options: dict[str, Any]) -> bool:
    """Whether transformers' own function does. That one also draws the dropout that no kernel takes."""
    if state.strict:
        return False
    if dropout_obstacle(q, options.get("dropout")):
        return True
    served = (q.is_cuda and q.dtype in HALF) or torch.compiler.is_compiling()
    return not served and (q.shape[2] != k.shape[2] or not (mask is None or isinstance(mask, CausalMask)))


def _eager_function(module: Any) -> Any:
    return inspect.unwrap(type(module).forward).__globals__.get(versions.EAGER)


def meaning_of(function: Any, module: Any, eager: Meaning | None) -> Meaning | None:
    """None for a function that no probe has seen."""
    if function is versions.SDPA:
        return _SDPA
    if function is versions.FLEX:
        return _FLEX
    return _BY_NAME if function is by_name else eager if function is _eager_function(module) else None


def _with_weights(meaning: Meaning, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any) -> Any:
    """The model's eager attention, in the place of one that has no weights to return."""
    if is_causal(meaning, module, q, mask, options):
        mask = torch.ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    mask, eager = plain_mask(mask), _eager_function(module)
    if mask is None or mask.dtype != torch.bool:
        return eager(module, q, k, v, mask, **options)
    additive = q.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(q.dtype).min)
    output, weights = eager(module, q, k, v, additive, **options)
    # sdpa gives zeros to padding that sees no key, where eager attention averages all values.
    return output * mask.any(-1, keepdim=True).transpose(1, 2), weights


def _wants_weights(options: dict[str, Any]) -> bool:
    return bool(options.get("output_attentions")) or versions.collects_attention_weights()


def _step(meaning: Meaning, module: Any, q: Tensor, k: Cached, v: Any, mask: Any, options: dict[str, Any]) -> Any:
    """In a step that is to be replayed, over whole buffers. Only our op can serve it, so it raises `Refused`."""
    if not (isinstance(v, Cached) and isinstance(mask, StepMask) and q.shape[-2] == 1):
        raise Refused("its attention does not take its cache and its mask as they are")
    if options.get("dropout") or _wants_weights(options):
        raise Refused("its attention has dropout, or returns its weights")
    if reason := refusal(meaning, module, q, k.buffer, None, options):
        raise Refused(reason)
    return run_attention(meaning, module, q, k.buffer, v.buffer, k.visible(mask), options), None


def by_name(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """What `attn_implementation="justgoal"` runs: transformers' sdpa, with softcaps and sinks."""
    if isinstance(key, Cached):
        return _step(_BY_NAME, module, query, key, value, attention_mask, options)
    tensors = query, key, value
    if _wants_weights(options):
        if _eager_function(module) is None:
            raise ValueError('output_attentions needs model.set_attn_implementation("eager") for this model')
        return _with_weights(_BY_NAME, module, *tensors, attention_mask, options)
    suits_sdpa = options.get("softcap") is None and options.get("s_aux") is None
    others = {name: each for name, each in options.items() if name != "position_bias" or not suits_sdpa}
    if reason := _unknown_option({name: each for name, each in others.items() if isinstance(each, Tensor)}):
        raise ValueError(f'attn_implementation="{NAME}" cannot serve {type(module).__name__}: {reason}; use jg.patch')
    biased = options.get("position_bias") is not None
    if suits_sdpa and (biased or sdpa_obstacle() or _costs_less(query, key, attention_mask, options)):
        return versions.ALL_ATTENTION_FUNCTIONS["sdpa"](module, *tensors, plain_mask(attention_mask), **options)
    return run_attention(_BY_NAME, module, *tensors, attention_mask, options), None


versions.register_attention(NAME, by_name, describe)


def attend(eager: Meaning | None, weights_read: Any, function: Any, *args: Any, **options: Any) -> Any:
    """`function(module, q, k, v, mask, **options)`. `eager` is the meaning of the model's own eager function."""
    if not (args and isinstance(module := args[0], nn.Module)) or function is by_name:
        return function(*args, **options)
    meaning = _SDPA if function is versions.SDPA else meaning_of(function, module, eager)
    if len(args) == 4 and "attention_mask" in options:
        args = (*args, options.pop("attention_mask"))
    if len(args) != 5 or meaning is None:
        note(module, "attention", "it calls a function that no probe has seen")
        return function(*map(plain_mask, args), **options)
    _, q, k, v, mask = args
    if isinstance(k, Cached) and not (meaning.weights and weights_read):
        return _step(meaning, module, q, k, v, mask, options)
    reason = refusal(meaning, module, q, k, mask, options)
    note(module, "attention", reason or dropout_obstacle(q, options.get("dropout")))
    weights = _wants_weights(options) or (meaning.weights and bool(weights_read))
    if weights and meaning is not eager and not reason and _eager_function(module):
        return _with_weights(meaning, module, q, k, v, mask, options)
    drops_softcap = meaning is _SDPA and options.get("softcap") is not None
    if reason or weights or (_costs_less(q, k, mask, options) and not drops_softcap and meaning is not _FLEX):
        return function(module, q, k, v, plain_mask(mask), **options)
    return run_attention(meaning, module, q, k, v, mask, options), None
