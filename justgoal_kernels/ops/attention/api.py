"""Attention over padded batches and packed sequences. Both public functions run one op, but for dropout."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...runtime.dispatch.dispatcher import register
from ...runtime.specs.definition import Op, Spec
from ..cases import cases_in
from ..common import cap, integer, number, require_constants, require_tensor, window, with_autocast
from . import dropout, operands, reference
from .decoding import CACHE_AXES, cache_length
from .example import example
from .fallback import declared_offsets, fallback
from .operands import CLASSES, GRADIENTS, OUTPUTS, work
from .reference import Backward, Forward


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    align: str = "top_left",
    document_ids: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`F.scaled_dot_product_attention` on [B, H, S, D], with the extras that language models use.

    `window_size=(left, right)` counts the keys beside the diagonal, with -1 for no limit. `align` ("top_left" or
    "bottom_right") places that diagonal, and the causal one. `document_ids` [B, S] keeps attention inside each run of
    equal ids, with -1 for padding. `softcap` bounds the scores by a tanh. `sinks` is one extra logit per query head.
    With `return_lse` the result is `(output, lse)`; lse is float32 [B, H, S], includes the sink, and is differentiable.
    Dropout follows torch's generator, but its kernels drop other weights than torch's would.
    """
    if align not in ("top_left", "bottom_right"):
        raise ValueError(f'align must be "top_left" or "bottom_right", not {align!r}')
    require_constants(dropout_p=dropout_p, scale=scale, softcap=softcap)
    _check_heads(query, key, value, enable_gqa, -3)
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":  # importing it would load Dynamo
        attn_mask, is_causal, align = None, True, _alignment_of(attn_mask, query, key, is_causal, align)
    options = _options(query, is_causal, scale, window_size, align == "bottom_right", softcap)
    tensors = (query, key, value, attn_mask, sinks, document_ids, None, None)
    return _call(tensors, (0, 0, *options, number("dropout_p", dropout_p), bool(return_lse)))


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` on packed [T, H, D] tensors, aligned bottom-right within each sequence. lse is [H, T].

    `cu_seq_q` and `cu_seq_k` hold the N + 1 offsets of the sequences, and `max_q` and `max_k` bound their lengths.
    Rows past the last offset get zeros, and zero gradients.
    """
    if cu_seq_q is None or cu_seq_k is None:
        raise TypeError("cu_seq_q and cu_seq_k must be tensors, not None")
    require_constants(scale=scale, softcap=softcap)
    _check_heads(query, key, value, enable_gqa, -2)
    options = _options(query, is_causal, scale, window_size, True, softcap)
    tensors = (query, key, value, None, sinks, None, cu_seq_q, cu_seq_k)
    return _call(tensors, (integer("max_q", max_q), integer("max_k", max_k), *options, 0.0, bool(return_lse)))


def _alignment_of(bias: Any, query: Tensor, key: Tensor, is_causal: bool, align: str) -> str:
    """Of torch's `causal_upper_left` or `causal_lower_right`. They are tensors, but their memory holds no mask."""
    if is_causal or align != "top_left":
        raise ValueError("attn_mask is a CausalBias, which goes with neither is_causal nor align")
    if (lengths := (bias.seq_len_q, bias.seq_len_kv)) != (query.size(-2), key.size(-2)):
        raise ValueError(f"attn_mask is for the lengths {lengths}, not {(query.size(-2), key.size(-2))}")
    return "bottom_right" if bias.variant.name == "LOWER_RIGHT" else "top_left"


def _check_heads(query: Any, key: Any, value: Any, enable_gqa: bool, axis: int) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_tensor(name, tensor)
        if tensor.ndim < 2:
            raise ValueError(f"{name} must have at least two axes, but its shape is {list(tensor.shape)}")
        if not enable_gqa and tensor.ndim > 2 and query.ndim > 2:
            if tensor.size(axis) != query.size(axis) and tensor.size(axis) != 1 and query.size(axis) != 1:
                raise ValueError(
                    f"query has {query.size(axis)} heads and {name} has {tensor.size(axis)}; pass enable_gqa=True"
                )


def _options(
    query: Tensor, is_causal: bool, scale: float | None, window_size: Any, bottom_right: bool, softcap: float | None
) -> tuple[float, int, int, bool, float]:
    left, right = window(window_size)
    limit = cap(softcap)
    scale = 1 / math.sqrt(query.size(-1) or 1) if scale is None else number("scale", scale)
    return scale, left, 0 if is_causal else right, bottom_right, limit


def _call(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Any:
    dropout_p, return_lse = scalars[-2:]
    results = with_autocast(run if dropout_p else _run, tensors, scalars, 4)
    return (results[0], results[1]) if return_lse else results[0]


def run(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Sequence[Any]:
    """Runs the inputs of `attention` on the op that suits them."""
    if not dropout.suits(a := Forward(*tensors, *scalars)):
        return _run(tensors, scalars)
    return _run_dropout(*dropout.inputs(a, dropout.draw_seeds(a)))


_OP = Op(
    name="attention",
    functions={"attention": attention, "varlen_attention": varlen_attention},
    forward=Spec(
        "forward", Forward, OUTPUTS, operands.allocate_forward, reference.forward, work, offsets=declared_offsets
    ),
    backward=Spec("backward", Backward, GRADIENTS, operands.allocate_backward, reference.backward, work),
    results=2,
    check=operands.check,
    domains=operands.DOMAINS,
    fallback=fallback,
    classes=CLASSES,
    classify=operands.classify,
    example=example,
    load_cases=cases_in("attention"),
    layouts=operands.LAYOUTS,
    torch_first=frozenset(name for name in CLASSES if not name.endswith("-extras")),
    growing_axes=CACHE_AXES,
    growing_length=cache_length,
)
_run = register(_OP)
_run_dropout = register(dropout.op_for(attention))
