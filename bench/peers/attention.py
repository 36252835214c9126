"""The peers of attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import justgoal_kernels as jg
from justgoal_kernels.ops.attention.dropout_reference import without_seeds
from justgoal_kernels.ops.attention.fallback import is_plain

from .contest import Contest, Function, always


def _jg_attention(a: Any) -> Tensor:
    if a.cu_seq_q is not None:
        return jg.varlen_attention(
            a.query, a.key, a.value, a.cu_seq_q, a.cu_seq_k, a.max_q, a.max_k, is_causal=True, enable_gqa=True
        )
    align = "bottom_right" if a.bottom_right else "top_left"
    return jg.attention(
        *a[:4], enable_gqa=True, window_size=(a.left, a.right), align=align, softcap=a.softcap or None, sinks=a.sinks
    )


def _jg_dropout(a: Any) -> Tensor:
    return jg.attention(a.query, a.key, a.value, a.attn_mask, a.dropout_p, a.right == 0, enable_gqa=True)


def _sdpa(a: Any) -> Tensor:
    return F.scaled_dot_product_attention(
        a.query, a.key, a.value, a.attn_mask, a.dropout_p, a.right == 0, enable_gqa=True
    )


def _backend(backend: SDPBackend) -> Function:
    def run(a: Any) -> Tensor:
        with sdpa_kernel(backend):
            return _sdpa(a)

    return run


def _efficient(case: Any) -> Function | None:
    """What torch has for a mask or a head dimension above 256. It takes no groups, so the keys are repeated."""
    if not is_plain(case) or (case.attn_mask is None and case.query.shape[-1] <= 256):
        return None

    def run(a: Any) -> Tensor:
        group = a.query.shape[1] // a.key.shape[1]
        key, value = (t.repeat_interleave(group, 1) if group > 1 else t for t in (a.key, a.value))
        return _backend(SDPBackend.EFFICIENT_ATTENTION)(a._replace(key=key, value=value))

    return run


def _suits_flash(case: Any) -> bool:
    return case.attn_mask is None and case.query.shape[-1] <= 256


def _cudnn(case: Any) -> Function | None:
    return _backend(SDPBackend.CUDNN_ATTENTION) if is_plain(case) and case.query.shape[-1] <= 256 else None


def cudnn_on_documents(case: Any) -> Function | None:
    """torch has this form of cuDNN's attention, but its `varlen_attn` never chooses it."""
    if case.cu_seq_q is None:
        return None
    cudnn = torch.ops.aten._cudnn_attention_forward
    return lambda a: cudnn(*a[:3], None, a.cu_seq_q, a.cu_seq_k, a.max_q, a.max_k, True, is_causal=True)[0]


def _flash(case: Any) -> Function | None:
    if not _suits_flash(case) or case.sinks is not None or case.query.shape[-1] != case.value.shape[-1]:
        return None
    if is_plain(case):
        return _backend(SDPBackend.FLASH_ATTENTION)
    flash = torch.ops.aten._flash_attention_forward
    if case.cu_seq_q is not None:
        return lambda a: flash(*a[:3], a.cu_seq_q, a.cu_seq_k, a.max_q, a.max_k, 0.0, True, False)[0]
    length, window = case.query.shape[2], {"window_size_left": case.left, "window_size_right": 0}
    rest = (None, None, length, length, 0.0, True, False)
    return lambda a: flash(*(t.transpose(1, 2) for t in a[:3]), *rest, **window)[0].transpose(1, 2)


def _flex(case: Any) -> Function | None:
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    if case.cu_seq_q is not None or case.query.shape[-1] > 256 or (is_plain(case) and case.attn_mask is None):
        return None
    (batch, heads, length, _), key_length = case.query.shape, case.key.shape[2]
    given = None if case.attn_mask is None else case.attn_mask.expand(batch, heads, length, key_length)
    allowed, bias = (given, None) if given is None or given.dtype == torch.bool else (None, given)
    left, shift, softcap = case.left, key_length - length if case.bottom_right else 0, case.softcap

    def seen(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        rule = j <= i + shift if case.right == 0 else j >= 0
        rule = rule if left < 0 else rule & (j >= i + shift - left)
        return rule if allowed is None else rule & allowed[b, 0, i, j]

    def changed(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        score = softcap * torch.tanh(score / softcap) if softcap else score
        return score if bias is None else score + bias[b, h, i, j]

    # Built once and not timed, where ours reads the mask in every call.
    mask = create_block_mask(seen, None if allowed is None else batch, None, length, key_length, "cuda")

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Any:
        if sinks is None:
            return flex_attention(q, k, v, changed, mask, enable_gqa=True)
        out, aux = flex_attention(q, k, v, changed, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        assert aux.lse is not None
        return (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(out.dtype)

    compiled = torch.compile(attend, dynamic=False)
    return lambda a: compiled(a.query, a.key, a.value, a.sinks)


def _flash4(case: Any) -> Function | None:
    if not _suits_flash(case):
        return None
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    def run(a: Any) -> Tensor:
        if a.cu_seq_q is not None:
            offsets = {"cu_seqlens_q": a.cu_seq_q, "cu_seqlens_k": a.cu_seq_k}
            return flash_attn_varlen_func(*a[:3], **offsets, max_seqlen_q=a.max_q, max_seqlen_k=a.max_k, causal=True)[0]
        window = (None, None) if a.left < 0 else (a.left, 0)
        tensors = (t.transpose(1, 2) for t in a[:3])
        out = flash_attn_func(*tensors, causal=a.right == 0, window_size=window, learnable_sink=a.sinks)[0]
        return out.transpose(1, 2)

    return run


CONTESTS = {
    "attention": Contest(
        {
            "jg": always(_jg_attention),
            "cudnn": _cudnn,
            "efficient": _efficient,
            "fa2": _flash,
            "flex": _flex,
            "fa4": _flash4,
        },
        tiny={"batch": 1, "length": 128},
        tokens="batch",
        eager=always(_sdpa),
    ),
    "dropout_attention": Contest(
        {
            "jg": always(_jg_dropout),
            "cudnn": always(_backend(SDPBackend.CUDNN_ATTENTION)),
            "efficient": lambda case: _efficient(without_seeds(case)),
            "fa2": lambda case: _flash(without_seeds(case)),
        },
        tiny={"batch": 1, "length": 128},
        tokens=None,
        eager=always(_sdpa),
    ),
}
