"""Generated GPU kernels for LLM training in PyTorch, admitted by a gate of parity tests."""

from . import nn, optim
from .gate.spot_check import spot_check as _spot_check
from .integrations import dtensor as _dtensor  # noqa: F401  registers the DTensor rules
from .integrations.compare import compare
from .integrations.override import override
from .integrations.patch import patch, register_attention, unpatch
from .migration.pickles import register_old_modules as _register_old_modules
from .ops.attention.api import attention, varlen_attention
from .ops.fp8 import refresh as _refresh  # noqa: F401  registers an internal op
from .ops.fp8.grouped import grouped_mm
from .ops.fp8.linear import linear
from .ops.fp8.mlp import gated_mlp
from .ops.fp8.moe import moe
from .ops.fp8.quantize import quantize_fp8
from .ops.fp8.weights import Fp8Weight
from .ops.lora.linear import lora_linear
from .ops.losses.cross_entropy import cross_entropy
from .ops.losses.jsd import linear_jsd
from .ops.losses.linear import linear_cross_entropy
from .ops.losses.logprobs import token_logprobs
from .ops.mlp.glu import geglu, swiglu
from .ops.norms.add_rms import add_rms_norm
from .ops.norms.gated import gated_rms_norm
from .ops.norms.layer import layer_norm
from .ops.norms.rms import rms_norm
from .ops.offsets import assertion as _assertion  # noqa: F401  registers an internal op
from .ops.paged.gqa import paged_attention
from .ops.paged.mla import mla_attention
from .ops.paged.sparse import sparse_mla_attention
from .ops.recurrent.conv import causal_conv1d
from .ops.recurrent.delta import gated_delta_rule
from .ops.rotary.qk_norm import qk_norm_rope
from .ops.rotary.rope import rope
from .runtime.dispatch import self_check as _self_check
from .runtime.dispatch.explain import explain
from .runtime.dispatch.modes import strict
from .runtime.errors import FallbackError
from .runtime.stored.files import PACKAGE as _PACKAGE
from .runtime.stored.files import ROOT as _ROOT
from .runtime.stored.workload import record

__version__ = "0.2.0"
__all__ = [
    "FallbackError",
    "Fp8Weight",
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
    "linear",
    "linear_cross_entropy",
    "linear_jsd",
    "lora_linear",
    "mla_attention",
    "moe",
    "nn",
    "optim",
    "override",
    "paged_attention",
    "patch",
    "qk_norm_rope",
    "quantize_fp8",
    "record",
    "register_attention",
    "rms_norm",
    "rope",
    "sparse_mla_attention",
    "strict",
    "swiglu",
    "token_logprobs",
    "unpatch",
    "varlen_attention",
]

_self_check.use(_spot_check)
_register_old_modules(globals())

if _ROOT != _PACKAGE:  # a checkout, where agent/ lies beside the package
    __path__.append(str(_ROOT))
