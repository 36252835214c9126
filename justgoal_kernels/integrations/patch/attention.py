"""Our attention in transformers' `AttentionInterface`. Importing this module registers it."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import output_capturing

from ...ops.attention.api import attention
from ...ops.common import HALF, with_autocast
from ...runtime.modes import state
from .gaps import gapped_attention
from .masks import CausalMask, describe

NAME = "justgoal"  # transformers gives special treatment to names that hold "flash" or "sdpa"


def _wants_weights(options: dict[str, Any]) -> bool:
    if options.get("output_attentions") or torch.compiler.is_compiling():
        return bool(options.get("output_attentions"))
    return "attentions" in (output_capturing._active_collector.get() or ())  # GPT-2 does not pass the argument on


def _eager_function(module: Any) -> Any:
    return inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")


def _eager(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, **options: Any) -> Any:
    """The model's own attention, which has the weights to return."""
    if (eager := _eager_function(module)) is None:
        raise ValueError('output_attentions needs model.set_attn_implementation("eager") for this model')
    if isinstance(mask, CausalMask):
        mask = mask.dense(q.shape[2], q.device)
    elif causal:
        mask = torch.ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(q.dtype).min)
    return eager(module, q, k, v, mask, **options)


def _with_gaps(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Tensor:
    return gapped_attention(*tensors, *scalars)[0]


def forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [B, H, S, D] and returns [B, S, H, D]. With no mask, one query sees every key, as in transformers' sdpa."""
    mask, length, ids, window = attention_mask, query.shape[2], None, -1
    causal = mask is None and length > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    softcap, sinks, biased = options.get("softcap"), options.get("s_aux"), options.get("position_bias") is not None
    suits_sdpa = softcap is None and sinks is None
    # Where no kernel runs, caches and dense masks go to transformers' own functions, which cost the host less.
    served = state.strict or (query.is_cuda and query.dtype in HALF)
    decoding = length != key.shape[2] and not (served or torch.compiler.is_compiling())
    if _wants_weights(options) or (decoding and length == 1 and not suits_sdpa and _eager_function(module)):
        return _eager(module, query, key, value, mask, causal, dropout=dropout, scaling=scaling, **options)
    if isinstance(mask, CausalMask):
        if mask.gaps is not None and not (biased or dropout):
            scale = query.shape[-1] ** -0.5 if scaling is None else scaling
            tensors = (query, key, value, sinks, mask.document_ids, mask.keys, mask.gaps)
            output = with_autocast(_with_gaps, tensors, (scale, mask.window, softcap or 0.0, state.strict), 3)
            return output.transpose(1, 2).contiguous(), None
        ids, window, causal = mask.document_ids, mask.window, True
        mask = mask.dense(length, query.device) if biased else mask.keys
    if biased or (suits_sdpa and (decoding or (mask is not None and ids is None and not served))):
        return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, is_causal, **options)
    output = attention(
        query, key, value, mask, dropout, causal,
        scale=scaling, enable_gqa=True, window_size=(window, -1), document_ids=ids, softcap=softcap, sinks=sinks,
    )  # fmt: skip
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, forward)
AttentionMaskInterface.register(NAME, describe)  # without it, transformers would drop the padding
