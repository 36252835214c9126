"""Keeps NaN and infinity inside their document, where torch computes all the documents of a row in one product.

A hidden key has a weight of zero, but zero times NaN is NaN. So the products see zeros in place of such values, and the
results of each document and head that held one are made NaN afterwards. Padding holds nothing that counts.
"""

from typing import Any

import torch
from torch import Tensor


def finite(tensor: Tensor) -> Tensor:
    return tensor.where(tensor.isfinite(), 0.0)


class _FiniteGradient(torch.autograd.Function):
    """The identity, with zeros for what is not finite in its gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return finite(grad)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent


class Documents:
    """The runs of [B, S] ids, for tensors that broadcast to [B, H, S, D]."""

    def __init__(self, ids: Tensor) -> None:
        self.numbers = (ids != ids.roll(1, -1)).cumsum(-1)[:, None, :, None]
        self.real = (ids != -1)[:, None, :, None]
        # Made from data, since Inductor replaces a product with a constant zero by zero, even that of NaN.
        self._zero = self.numbers < 0

    def taint(self, *tensors: Tensor) -> Tensor:
        """[B, H, S, 1]: NaN on the rows of a document in which any of these is not finite, and else zero."""
        by_row = sum((tensor * self._zero).sum(-1, keepdim=True) for tensor in tensors)
        by_row = torch.where(self.real, by_row, 0.0)
        numbers = self.numbers.expand(by_row.shape)
        none = by_row.new_zeros(*by_row.shape[:-2], by_row.shape[-2] + 1, 1)
        by_document = none.scatter_add(-2, numbers, by_row)
        return by_document.gather(-2, numbers).square()  # the square makes its gradient NaN too

    def tainted(self, result: Tensor, taint: Tensor) -> Tensor:
        """Adds the taint. A gradient that is not finite goes back through that alone, so to its own document."""
        zeros_or_nan = torch.where(self.real, taint, 0.0).expand(result.shape) * self._zero
        return _FiniteGradient.apply(result) + zeros_or_nan.to(result.dtype)
