"""The memory that a step has to spare against an unpatched one. One forward at a time may claim it."""

import weakref
from typing import Any

import torch
from torch import Tensor


class _Claim:
    """Autograd frees it together with the other tensors that its forward saved."""


_claims: weakref.WeakSet[_Claim] = weakref.WeakSet()


class _Claiming(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        handle: Any = torch.empty(0, device="cpu")
        handle.claim = _Claim()
        _claims.add(handle.claim)
        ctx.save_for_backward(handle)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def claiming(x: Tensor) -> Tensor:
    """A view of a forward's result, which holds the claim until its backward, or until it is dropped."""
    return _Claiming.apply(x)


def is_claimed() -> bool:
    return bool(_claims)
