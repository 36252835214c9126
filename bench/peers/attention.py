"""The peers of attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import justgoal_kernels as jg
from justgoal_kernels.ops.attention.fallback import is_plain

from .contest import Contest, Function, always


def _jg_attention(a: Any) -> Tensor:
    if a.cu_seq_q is not None:
        return jg.varlen_attention(
            a.query, a.key, a.value, a.cu_seq_q, a.cu_seq_k, a.max_q, a.max_k, is_causal=True, enable_gqa=True
        )
    return jg.attention(a.query, a.key, a.value, enable_gqa=True, window_size=(a.left, a.right), sinks=a.sinks)


def _sdpa(a: Any) -> Tensor:
    return F.scaled_dot_product_attention(a.query, a.key, a.value, is_causal=a.right == 0, enable_gqa=True)


def _backend(backend: SDPBackend) -> Function:
    def run(a: Any) -> Tensor:
        with sdpa_kernel(backend):
            return _sdpa(a)

    return run


def _flash(case: Any) -> Function | None:
    if case.sinks is not None or case.query.shape[-1] != case.value.shape[-1]:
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

    if case.left < 0:
        return None
    length, left = case.query.shape[2], case.left
    mask = create_block_mask(lambda b, h, i, j: (j <= i) & (j >= i - left), None, None, length, length, "cuda")

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Any:
        if sinks is None:
            return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
        out, aux = flex_attention(q, k, v, block_mask=mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        assert aux.lse is not None
        return (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(out.dtype)

    compiled = torch.compile(attend, dynamic=False)
    return lambda a: compiled(a.query, a.key, a.value, a.sinks)


def _flash4(case: Any) -> Function:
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
            "cudnn": lambda case: _backend(SDPBackend.CUDNN_ATTENTION) if is_plain(case) else None,
            "fa2": _flash,
            "flex": _flex,
            "fa4": _flash4,
        },
        tiny={"batch": 1, "length": 128},
        tokens="batch",
        eager=always(_sdpa),
    )
}
