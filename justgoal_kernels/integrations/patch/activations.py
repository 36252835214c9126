"""Recognises SiLU and GELU by what they compute, and runs them with the product that follows."""

import functools
import re
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.glu import GELU, GELU_TANH, SILU
from ...runtime.dispatch import DISPATCHERS
from .probe import agree, attempt, twin
from .swap import PLAN, Function, fusable

_FUNCTIONS: dict[str, Function] = {
    "silu": F.silu,
    "tanh": functools.partial(F.gelu, approximate="tanh"),
    "none": F.gelu,
}


class Activation(NamedTuple):
    kind: str  # "silu", or GELU's `approximate`

    def forward(self, original: Function) -> Function:
        """For a GELU that is spelt out in eight small ops, as GPT-2's is."""

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (plan := self.__dict__.get(PLAN)) is None or len(args) != 1 or kwargs:
                return original(self, *args, **kwargs)
            return F.gelu(args[0], approximate=plan.kind)

        return forward


_SILU, _GELU = Activation("silu"), Activation("none")
_OPTIONS = {"silu": (SILU,), "tanh": (GELU_TANH,), "none": (GELU,)}
_glu = DISPATCHERS["glu"].__call__


def glu_options(activation: Any) -> tuple[int] | None:
    """The scalars of the op that may stand for this activation."""
    plan = _SILU if activation is F.silu else _GELU if activation is F.gelu else fusable(activation)
    return _OPTIONS[plan.kind] if isinstance(plan, Activation) else None


def gated(activation: Any, gate: Any, up: Any) -> Any:
    """`activation(gate) * up`."""
    options = glu_options(activation)
    if options and isinstance(up, Tensor) and gate.dtype == up.dtype and gate.shape == up.shape:
        return _glu((gate, up), options)[0]
    return activation(gate) * up


def recognise(module: nn.Module) -> Activation | None:
    if module._modules or module._parameters or module._buffers:
        return None
    if not re.search("silu|swish|gelu|act", type(module).__name__, re.IGNORECASE):
        return None
    # Far enough to meet a clamp. Each value shares a row with a one, which is then the scale of its error.
    values = torch.logspace(-2, 4, 50, dtype=torch.float64)
    x = torch.stack([torch.cat([values, -values]), torch.ones(100, dtype=torch.float64)], -1)
    given = x.clone()
    results = [attempt(twin(module, training), given) for training in (False, True)]
    for kind, function in _FUNCTIONS.items():
        if torch.equal(given, x) and all(agree(result, function(x), 1e-6) for result in results):
            return Activation(kind)
    return None
