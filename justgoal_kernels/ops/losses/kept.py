"""The exponentials that `linear_cross_entropy` keeps for its backward, where few tokens train the head.

An early gradient of the weight is written in float32, read again, and rounded, however few the tokens. From kept
exponentials the backward makes it in its own dtype, with one GEMM. `a` holds the forward's inputs.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common import compute_dtype
from .head import over_tokens
from .softmax import capped, counted, logit_gradients, token_statistics

DTYPE = torch.bfloat16  # float16 lacks the range
HEADROOM = 40.0  # the most by which a logit may exceed its token's reference
LEAST_GAIN = 2.0**-24  # stands for a gain that z_loss has cancelled, since the label's entry is divided by it
MOST_TOKENS = 16384  # tensor cores truncate as they add, so a GEMM that sums over more would drift
SPARE_BYTES = 2**29  # that the exponentials may take beyond the float32 gradient that they replace


def _is_certain(condition: Any) -> bool:
    """A compiled graph gets no guard on its sizes for this, so it must hold for all that the graph takes."""
    if not (torch.compiler.is_compiling() or isinstance(condition, torch.SymBool)):
        return condition is True  # under torch.jit.trace it is a tensor
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which is slow to import

    return statically_known_true(condition)


def pays(a: Any) -> bool:
    """`a` need not be valid, but its linear_weight is a tensor."""
    if getattr(a.input, "dtype", None) != DTYPE or not isinstance(a.target, Tensor) or a.linear_weight.ndim != 2:
        return False
    tokens, classes = a.target.numel(), a.linear_weight.size(0)
    fits = 2 * tokens * classes <= 4 * a.linear_weight.numel() + SPARE_BYTES
    return _is_certain(fits) and _is_certain(tokens <= MOST_TOKENS)


def _width(a: Any) -> int:
    classes: int = a.linear_weight.shape[0]
    return (classes + 63) // 64 * 64


def allocate(a: Any) -> tuple[Tensor, Tensor]:
    tokens = a.target.numel()
    return a.input.new_empty((tokens, _width(a))), a.input.new_empty((tokens, 2), dtype=compute_dtype(a.input))


def reference(a: Any) -> list[Tensor]:
    """The exponentials and the factors."""

    def block(logits: Tensor, target: Tensor) -> Sequence[Tensor]:
        mask, index = counted(target, a.ignore_index)
        peak, log_sum, gain = token_statistics(logits, target, a).split(1, -1)
        drop = (capped(logits, a.softcap).gather(-1, index) - peak).clamp(-HEADROOM, 0)
        factor = torch.where(gain == 0, LEAST_GAIN, gain) * (drop - log_sum).exp()
        gradients = logit_gradients(logits, target, factor.new_ones(()), a)
        exponentials = F.pad((gradients / factor).to(a.input.dtype), (0, _width(a) - logits.shape[-1]))
        return exponentials, torch.cat([factor * mask.unsqueeze(-1), gradients.gather(-1, index)], -1)

    return over_tokens(block, a)
