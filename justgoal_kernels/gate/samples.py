"""Turns cases into the inputs of a spec, and computes what its outputs should be."""

import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.dispatch.dispatcher import DISPATCHERS
from ..runtime.specs.cases import UNDERFLOW_SCALE, Case, Draw
from ..runtime.specs.definition import OPS, Op, Spec, Tensors, first_tensor, map_tensors
from ..runtime.stored.shapes import Shape
from . import recorded

# (scale, offset) of the data: plain; large; small and negated; far from zero mean.
DISTRIBUTIONS = ((1.0, 0.0), (4.0, 0.0), (0.01, -0.01), (1.0, -2.0))


class Sample(NamedTuple):
    """One draw of a case, for one direction of an op."""

    op: str
    spec: str
    case: Case
    seed: int
    distribution: tuple[float, float] = DISTRIBUTIONS[0]

    @property
    def definition(self) -> tuple[Op, Spec]:
        return OPS[self.op], OPS[self.op].specs[self.spec]

    def draw(self, device: str) -> tuple[Any, list[Tensor | None]]:
        """The forward's inputs, and the gradients of its results."""
        op, draw = OPS[self.op], Draw(self.case, device, self.seed, *self.distribution)
        args = recorded.example(draw, self.case.shape) if self.case.shape else op.example(draw, **draw.params)
        results = op.forward.allocate(map_tensors(lambda tensor: tensor.to("meta"), args))
        grads = [
            draw.data(result.shape, result.dtype) if result is not None and index in self.case.graded else None
            for index, result in enumerate(results[: op.results] if op.backward else ())
        ]
        if self.case.shape:  # not recorded, but in a model a gradient comes back in the layout of its result
            grads = [g if g is None else recorded.laid_out(g, like) for g, like in zip(grads, results, strict=False)]
        if self.case.underflowing:
            for tensor in (*(getattr(args, name) for name in self.case.underflowing), *grads):
                if tensor is not None:
                    tensor.mul_(UNDERFLOW_SCALE)
        return args, grads

    def needs(self, args: Any) -> list[bool]:
        op = OPS[self.op]
        wanted = op.differentiable - set(self.case.frozen)
        return [name in wanted and getattr(args, name) is not None for name in op.forward.tensors]

    def trainable(self, args: Any) -> tuple[Any, list[Tensor]]:
        """The forward's inputs with leaves in place of those that need gradients, and the leaves."""
        named = zip(args._fields, args, self.needs(args), strict=False)
        leaves = {name: tensor.detach().requires_grad_() for name, tensor, need in named if need}
        return args._replace(**leaves), list(leaves.values())

    def inputs(self, device: str, exact: bool = True) -> Any:
        """The spec's inputs. A backward gets the reference's forward outputs, or noise if not `exact`."""
        args, grads = self.draw(device)
        if self.spec == "forward":
            return args
        forward = OPS[self.op].forward
        outputs = forward.allocate(args)
        if device != "meta":
            values = reference(forward, args, self.case.pieces) if exact else [None] * len(outputs)
            for output, value in zip(outputs, values, strict=True):
                if output is not None:
                    output.copy_(torch.randn(output.shape, device=device) if value is None else value)
        return DISPATCHERS[self.op].index_map.inputs(args, outputs, grads, self.needs(args))


@functools.lru_cache(maxsize=8)
def _classes(op: Op, seed: int) -> list[str]:
    return [op.classify(Sample(op.name, "forward", case, seed).inputs("meta")) for case in op.cases]


def cases_of(
    op: Op, kind: str, classes: Collection[str], seed: int = 0, shape: Shape | None = None
) -> list[tuple[Case, str]]:
    """The op's cases of one kind that fall in these shape classes, each with its class. A `shape` has its own."""
    if shape:
        return [(case, name) for name in classes for case in recorded.cases_for(shape, name) if case.kind == kind]
    pairs = zip(op.cases, _classes(op, seed), strict=True)
    return [(case, name) for case, name in pairs if case.kind == kind and name in classes]


def main_tensor(args: Any) -> Tensor:
    """The input that gives a call its size and its precision."""
    return args.input if "input" in args._fields else first_tensor(args)


def _slices(args: Any, pieces: int) -> Iterator[Any]:
    size = len(main_tensor(args))
    step = -(-size // pieces)
    for start in range(0, size, step):
        yield args._make(
            a[start : start + step] if isinstance(a, Tensor) and a.shape[:1] == (size,) else a for a in args
        )


def widened(args: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, args)


@torch.no_grad()
def reference(spec: Spec, args: Any, pieces: int = 1, dtype: torch.dtype | None = None) -> Tensors:
    """The reference's outputs, from inputs widened to `dtype`.

    In pieces, outputs that share the main input's first axis are joined and the others are summed.
    """
    parts = []
    for piece in _slices(args, pieces) if pieces > 1 else [args]:
        parts.append(spec.reference(widened(piece, dtype) if dtype else piece))
    if pieces == 1:
        return parts[0]

    def join(each: Any) -> Tensor | None:
        if each[0] is None:
            return None
        if each[0].ndim and sum(map(len, each)) == len(main_tensor(args)):
            return torch.cat(each)
        return torch.stack(each).double().sum(0).to(each[0].dtype)

    return [join(each) for each in zip(*parts, strict=True)]
