"""Ends the recomputation of a non-reentrant checkpoint ahead of a fused op's last GEMM.

torch stops a recomputation when the last tensor is saved. Its own ops save their operands first, so a GEMM that ends a
layer is not repeated. A fused op saves only after all its GEMMs. Where it is the last to save, its caller therefore
computes just what the op's backward reads, and saves that in the op's place.
"""

from typing import Any

import torch
from torch import Tensor

from ..._compat import bare_apply, current_checkpoint


def ends_after(count: int) -> bool:
    """Whether a forward is being recomputed, and will be stopped once this many more tensors are saved."""
    checkpoint = current_checkpoint()
    return checkpoint is not None and checkpoint.saves_left == count


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor | None) -> tuple[()]:
        ctx.save_for_backward(*tensors)
        return ()

    @staticmethod
    def backward(ctx: Any) -> None:
        raise AssertionError("a node with no results has no backward")


_save = bare_apply(_Save)


def finish(*tensors: Tensor | None) -> None:
    """Saves the tensors that `ends_after` counted, in the op's order. torch then leaves the forward by an exception."""
    _save(*tensors)
