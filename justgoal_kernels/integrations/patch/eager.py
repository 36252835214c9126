"""Whether a patched forward may build autograd nodes of its own."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.routing import transforming


def is_plain_training(x: Any) -> bool:
    """Whether x is a dense tensor on its way to a gradient, with no compiler, tracer or torch.func at work."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or not (x.requires_grad and torch.is_grad_enabled()):
        return False
    return x.layout is torch.strided and not (x.is_nested or transforming() or torch._C._is_tracing())
