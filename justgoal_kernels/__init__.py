"""Generated GPU kernels for LLM training in PyTorch, admitted by a gate of parity tests."""

from . import nn, optim
from .gate.spot_check import spot_check as _spot_check
from .integrations import dtensor as _dtensor  # noqa: F401  registers the DTensor rules
from .integrations.compare import compare
from .integrations.override import override
from .integrations.patch import patch, register_attention, unpatch
from .ops.attention.api import attention, varlen_attention
from .ops.gated_mlp import gated_mlp
from .ops.glu import geglu, swiglu
from .ops.grouped_mm import grouped_mm
from .ops.losses.cross_entropy import cross_entropy
from .ops.losses.linear import linear_cross_entropy
from .ops.losses.logprobs import token_logprobs
from .ops.moe import moe
from .ops.norms.add_rms import add_rms_norm
from .ops.norms.gated import gated_rms_norm
from .ops.norms.layer import layer_norm
from .ops.norms.rms import rms_norm
from .ops.recurrent.conv import causal_conv1d
from .ops.recurrent.delta import gated_delta_rule
from .ops.rotary.qk_norm import qk_norm_rope
from .ops.rotary.rope import rope
from .runtime import self_check as _self_check
from .runtime.errors import FallbackError
from .runtime.explain import explain
from .runtime.files import PACKAGE as _PACKAGE
from .runtime.files import ROOT as _ROOT
from .runtime.modes import strict
from .runtime.workload import record

__version__ = "0.1.0"
__all__ = [
    "FallbackError",
    "add_rms_norm",
    "attention",
    "causal_conv1d",
    "compare",
    "cross_entropy",
    "explain",
    "gated_delta_rule",
    "gated_mlp",
    "gated_rms_norm",
    "geglu",
    "grouped_mm",
    "layer_norm",
    "linear_cross_entropy",
    "moe",
    "nn",
    "optim",
    "override",
    "patch",
    "qk_norm_rope",
    "record",
    "register_attention",
    "rms_norm",
    "rope",
    "strict",
    "swiglu",
    "token_logprobs",
    "unpatch",
    "varlen_attention",
]

_self_check.use(_spot_check)

if _ROOT != _PACKAGE:  # a checkout, where agent/ lies beside the package
    __path__.append(str(_ROOT))
