"""The arithmetic of adapted projections of one input, on matrices. Kernels could stand for these three functions.

No pass over a wide tensor is elementwise, but for dropout's. Scales are the GEMMs' alpha. The low-rank GEMM writes a
result, and the base GEMM accumulates onto it. A base GEMM in FP8 comes first instead: see fp8.py.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.branches import Branch, side_by_side
from .. import gemm
from ..fp8.weights import Weight
from .operands import Quantised, dense


class Stack(NamedTuple):
    """Adapters with one scale and one dropout mask. Their A matrices are concatenated, so that x is read once."""

    owners: list[int]  # the projection of each
    ranks: list[int]
    a: list[Tensor]
    b: list[Tensor]
    scale: float
    keep: Tensor | None

    def split(self, tensor: Tensor, axis: int) -> Sequence[Tensor]:
        """Each adapter's part of an axis of ranks."""
        return [tensor] if len(self.ranks) == 1 else tensor.split_with_sizes(self.ranks, axis)

    def kept(self, x: Tensor) -> Tensor:
        """`x * keep`, in a GPU kernel with wide loads, which a product of two dtypes does not get."""
        return x if self.keep is None else torch.ops.aten.native_dropout_backward.default(x, self.keep, 1.0)

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Sequence[Tensor]]:
        """The concatenated A, and each B. Outside autograd, two launches cast them all.

        `_foreach_copy_` would take three times as long, since it gives each of these small tensors a single block.
        """
        if self.a[0].dtype == dtype or torch.is_grad_enabled():
            stacked = self.a[0] if len(self.a) == 1 else torch.cat(self.a)
            return stacked.to(dtype), [b.to(dtype) for b in self.b]
        whole = torch.cat([factor.reshape(-1) for factor in (*self.a, *self.b)]).to(dtype)
        shapes = [(sum(self.ranks), self.a[0].shape[1]), *[b.shape for b in self.b]]
        parts = whole.split_with_sizes([height * width for height, width in shapes])
        stacked, *casts = [part.view(*shape) for part, shape in zip(parts, shapes, strict=True)]
        return stacked, casts


class Down(NamedTuple):
    """What a stack's forward leaves for its backward, in the input's dtype."""

    hidden: Any  # [tokens, ranks], scaled; None in a backward that trains no B
    a: Tensor  # concatenated
    b: Sequence[Tensor]


class _Sum:
    """A sum of GEMMs, in a tensor that the first of them overwrites unless it has been `started`."""

    def __init__(self, tensor: Tensor, started: bool) -> None:
        self.tensor, self.started = tensor, started

    def add(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> None:
        if self.started:
            gemm.addmm_(self.tensor, left, right)
        elif bias is None:
            gemm.addmm_(self.tensor, left, right, beta=0)
        else:
            gemm.addmm(bias, left, right, out=self.tensor)
        self.started = True

    def add_masked(self, left: Tensor, right: Tensor, keep: Tensor) -> None:
        if self.started:
            self.tensor.addcmul_(gemm.mm(left, right), keep)
        else:
            self.add(left, right)
            self.tensor.mul_(keep)


def down(x: Tensor, stack: Stack) -> Down:
    a, b = stack.factors(x.dtype)
    hidden = x.new_empty(x.shape[0], a.shape[0])
    return Down(gemm.addmm_(hidden, stack.kept(x), a.t(), beta=0, alpha=stack.scale), a, b)


def up(
    outputs: Sequence[Tensor],
    x: Tensor,
    weights: Sequence[Tensor | Quantised | Weight],
    biases: Sequence[Tensor | None],
    stacks: Sequence[Stack],
    downs: Sequence[Down],
) -> None:
    """Fills the outputs. That of a weight in FP8 has its product and its bias already."""
    terms: list[list[tuple[Tensor, Tensor]]] = [[] for _ in outputs]
    for stack, (hidden, _, factors) in zip(stacks, downs, strict=True):
        for owner, part, b in zip(stack.owners, stack.split(hidden, 1), factors, strict=True):
            terms[owner].append((part, b))

    def fill(index: int) -> None:
        weight, bias = weights[index], biases[index]
        total = _Sum(outputs[index], type(weight) is Weight)
        for part, b in terms[index]:
            total.add(part, b.t(), bias)
        if not isinstance(weight, Weight):
            total.add(x, dense(weight).t(), bias)

    if Quantised in map(type, weights):  # only one is dequantised at a time
        for index in range(len(outputs)):
            fill(index)
    else:
        side_by_side(fill, range(len(outputs)))


def _factor_gradient(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`left.T @ right`. cuBLAS can write its float32 accumulator out as it is."""
    if dtype == torch.float32 and left.itemsize == 2 and left.is_cuda and not torch.is_grad_enabled():
        return gemm.mm_float32(left.t(), right)
    return gemm.mm(left.t(), right).to(dtype)


def _differentiable(stack: Stack, saved: Down) -> Down:
    """The forward's factors, with the derivatives of the parameters that they were cast from."""
    a, b = stack.factors(saved.a.dtype)
    a, *b = [old.detach() + (new - new.detach()) for old, new in zip((saved.a, *saved.b), (a, *b), strict=True)]
    return Down(saved.hidden, a, b)


def _adapter_gradients(
    stack: Stack,
    x: Any,
    saved: Down,
    grads: Sequence[Any],
    grad_hidden: Tensor | None,
    for_x: _Sum | None,
    branch: Branch,
) -> list[Tensor | None]:
    """Of each A and then each B. `grads` has one for each adapter, and None where its projection went unused."""
    given, count = [grad for grad in (*grads, grad_hidden) if grad is not None], len(grads)
    found: list[Tensor | None] = [None] * (2 * count)
    hidden, stacked, factors = _differentiable(stack, saved) if torch.is_grad_enabled() else saved
    if given and hidden is not None:
        for index, (grad, part, b) in enumerate(zip(grads, stack.split(hidden, 1), stack.b, strict=True)):
            if grad is not None and b.requires_grad:
                found[count + index] = branch.run(_factor_gradient, grad, part, b.dtype)
    trains_a = x is not None and any([a.requires_grad for a in stack.a])
    if not given or (for_x is None and not trains_a):
        return found
    allocate = stacked.new_zeros if any([grad is None for grad in grads]) else stacked.new_empty
    for_hidden, start = allocate(given[0].shape[0], stacked.shape[0]), 0
    for grad, b, rank in zip(grads, factors, stack.ranks, strict=True):
        if grad is not None:
            part = for_hidden if count == 1 else for_hidden.narrow(1, start, rank)
            gemm.addmm_(part, grad, b, beta=0, alpha=stack.scale)
        start += rank
    if grad_hidden is not None:
        for_hidden = for_hidden + stack.scale * grad_hidden
    if trains_a:
        parts = stack.split(branch.run(_factor_gradient, for_hidden, stack.kept(x), stack.a[0].dtype), 0)
        found[:count] = [None if g is None and grad_hidden is None else p for g, p in zip(grads, parts, strict=True)]
    if for_x is not None and stack.keep is None:
        for_x.add(for_hidden, stacked)
    elif for_x is not None and stack.keep is not None:
        for_x.add_masked(for_hidden, stacked, stack.keep)
    return found


def backward(
    grad_x: Tensor | None,
    started: bool,
    x: Tensor | None,
    weights: Sequence[Any],
    stacks: Sequence[Stack],
    downs: Sequence[Down],
    grads: Sequence[Tensor | None],
    grad_hiddens: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Fills `grad_x`, and returns the adapters' gradients, stack by stack. It is itself differentiable.

    If `started`, `grad_x` has the part of the weights in FP8. Only a second derivative gives gradients to the hidden
    values.
    """
    for_x, found = None if grad_x is None else _Sum(grad_x, started), []
    with Branch() as branch:  # for the adapters' gradients, which nothing here waits for
        for stack, saved, grad_hidden in zip(stacks, downs, grad_hiddens, strict=True):
            own = [grads[owner] for owner in stack.owners]
            found += _adapter_gradients(stack, x, saved, own, grad_hidden, for_x, branch)
        for grad, weight in zip(grads, weights, strict=True):
            if for_x is not None and grad is not None and type(weight) is not Weight:
                for_x.add(grad, dense(weight))
    return found
