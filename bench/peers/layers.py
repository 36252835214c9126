"""The peers of the norms, the rotary embedding and the gated activations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import justgoal_kernels as jg
from justgoal_kernels.ops.mlp.glu import SILU

from .contest import Contest, always, compiled, imported, liger


def _add_then_norm(a: Any) -> tuple[Tensor, Tensor]:
    total = a.input + a.residual
    return F.rms_norm(total, a.weight.shape, a.weight, a.eps).to(a.input.dtype), total


def _rotate(a: Any, *tensors: Tensor) -> list[Tensor]:
    """As transformers writes it."""
    cos, sin, half = a.cos.unsqueeze(1), a.sin.unsqueeze(1), a.rotary_dim // 2

    def turn(x: Tensor) -> Tensor:
        if x.shape[-1] > a.rotary_dim:
            return torch.cat([turn(x[..., : a.rotary_dim]), x[..., a.rotary_dim :]], -1)
        return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin

    return list(map(turn, tensors))


def _norm_then_rotate(a: Any) -> list[Tensor]:
    return _rotate(a, *(F.rms_norm(x, w.shape, w, a.eps) for x, w in ((a.q, a.q_weight), (a.k, a.k_weight))))


def _torch_glu(a: Any) -> Tensor:
    return (F.silu(a.gate) if a.activation == SILU else F.gelu(a.gate, approximate="tanh")) * a.up


_ROWS, _HEADS = {"rows": 64, "width": 1024}, {"batch": 1, "length": 16}
CONTESTS = {
    "rms_norm": Contest(
        {
            "jg": always(lambda a: jg.rms_norm(a.input, a.weight.shape, a.weight, a.eps)),
            "torch": always(lambda a: F.rms_norm(a.input, a.weight.shape, a.weight, a.eps)),
            "compile": compiled("rms_norm"),
            "liger": liger(lambda m, a: m.liger_rms_norm(a.input, a.weight, a.eps)),
            "quack": imported("quack.rmsnorm", lambda m, a: m.rmsnorm(a.input, a.weight, eps=a.eps)),
        },
        _ROWS,
        "rows",
    ),
    "add_rms_norm": Contest(
        {
            "jg": always(lambda a: jg.add_rms_norm(a.input, a.residual, a.weight, a.eps)),
            "torch": always(_add_then_norm),
            "compile": compiled("add_rms_norm"),
            "liger": liger(lambda m, a: m.liger_fused_add_rms_norm(a.input, a.residual, a.weight, a.eps)),
            "quack": imported(
                "quack.rmsnorm", lambda m, a: m.rmsnorm(a.input, a.weight, residual=a.residual, eps=a.eps, prenorm=True)
            ),
        },
        _ROWS,
        "rows",
    ),
    "layer_norm": Contest(
        {
            "jg": always(lambda a: jg.layer_norm(a.input, a.weight.shape, a.weight, a.bias, a.eps)),
            "torch": always(lambda a: F.layer_norm(a.input, a.weight.shape, a.weight, a.bias, a.eps)),
            "compile": compiled("layer_norm"),
            "liger": liger(lambda m, a: m.liger_layer_norm(a.input, a.weight, a.bias, a.eps)),
        },
        _ROWS,
        "rows",
    ),
    "rope": Contest(
        {
            "jg": always(lambda a: jg.rope(a.q, a.k, a.cos, a.sin)),
            "torch": always(lambda a: _rotate(a, a.q, a.k)),
            "compile": compiled("rope"),
            "liger": liger(lambda m, a: m.liger_rope(a.q, a.k, a.cos, a.sin)),
        },
        _HEADS,
        "batch",
    ),
    "qk_norm_rope": Contest(
        {
            "jg": always(lambda a: jg.qk_norm_rope(a.q, a.k, a.q_weight, a.k_weight, a.cos, a.sin, a.eps)),
            "torch": always(_norm_then_rotate),
            "compile": compiled("qk_norm_rope"),
        },
        _HEADS,
        "batch",
    ),
    "glu": Contest(
        {
            "jg": always(lambda a: (jg.swiglu if a.activation == SILU else jg.geglu)(a.gate, a.up)),
            "torch": always(_torch_glu),
            "compile": compiled("glu"),
            "liger": liger(lambda m, a: (m.liger_swiglu if a.activation == SILU else m.liger_geglu)(a.gate, a.up)),
        },
        _ROWS,
        "rows",
    ),
}
