"""Generated GPU kernels for LLM training in PyTorch, admitted by a gate of parity tests."""

from .ops.attention.api import attention, varlen_attention
from .ops.norms import rms_norm
from .runtime.errors import FallbackError
from .runtime.explain import explain
from .runtime.files import PACKAGE as _PACKAGE
from .runtime.files import ROOT as _ROOT
from .runtime.modes import strict

__version__ = "0.1.0"
__all__ = ["FallbackError", "attention", "explain", "rms_norm", "strict", "varlen_attention"]

if _ROOT != _PACKAGE:  # a checkout, where agent/ lies beside the package
    __path__.append(str(_ROOT))
