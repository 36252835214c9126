"""The peers of linear attention, and of the convolution and the norm around it."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F

import justgoal_kernels as jg
from justgoal_kernels.runtime.specs.definition import OPS

from .contest import Contest, Function, always, compiled, imported


def allow_fla_backward() -> None:
    """Before Triton 3.7.1, flash-linear-attention refuses this backward on Hopper, since it may be miscompiled.

    It can still be timed.
    """
    vars(importlib.import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True


def keep_rule_uncompiled() -> None:
    """Has a compiled Qwen3.5 layer call the delta rule that an eager one calls.

    While torch 2.11 compiles, it claims to be exporting. transformers then passes over flash-linear-attention, and its
    own loop is unrolled, which takes minutes and more memory than an H100 has.
    """
    names = vars(importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5"))
    names["torch_chunk_gated_delta_rule"] = torch.compiler.disable(names["torch_chunk_gated_delta_rule"])


def _fla_rule(inputs: Any) -> Function:
    allow_fla_backward()
    library = importlib.import_module("fla.ops")
    rule = library.chunk_kda if inputs.g.ndim == 4 else library.chunk_gated_delta_rule
    return lambda a: rule(*a[:5], use_qk_l2norm_in_kernel=a.qk_l2norm)[0]


CONTESTS = {
    "gated_rms_norm": Contest(
        {
            "jg": always(lambda a: jg.gated_rms_norm(a.input, a.gate, a.weight, a.eps)),
            "torch": always(lambda a: F.rms_norm(a.input, a.weight.shape, a.weight, a.eps) * F.silu(a.gate)),
            "compile": compiled("gated_rms_norm"),
            "fla": imported(
                "fla.modules.norm.fused_norm_gate",
                lambda m, a: m.rms_norm_gated(a.input, a.gate, a.weight, None, eps=a.eps),
            ),
        },
        {"rows": 64, "width": 128},
        "rows",
    ),
    "causal_conv1d": Contest(
        {
            "jg": always(lambda a: jg.causal_conv1d(a.input, a.weight, activation="silu")),
            "torch": always(OPS["causal_conv1d"].fallback),
            "compile": compiled("causal_conv1d"),
            "fla": imported(
                "fla.modules.causal_conv1d.ops", lambda m, a: m.causal_conv1d(a.input, a.weight, activation="silu")[0]
            ),
        },
        {"length": 16, "channels": 512},
        "batch",
    ),
    "gated_delta_rule": Contest(
        {
            "jg": always(lambda a: jg.gated_delta_rule(*a[:5], qk_l2norm=a.qk_l2norm)[0]),
            "torch": always(OPS["gated_delta_rule"].fallback),
            "fla": _fla_rule,
        },
        {"length": 16, "heads": 2, "key_heads": 2},
        "length",
    ),
}
