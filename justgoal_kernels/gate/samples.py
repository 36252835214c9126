"""Turns cases into the inputs of a spec, and computes what its outputs should be."""

import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.cases import Case, Draw
from ..runtime.definition import OPS, Op, Spec, Tensors
from ..runtime.dispatch import DISPATCHERS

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
        args = op.example(draw, **draw.params)
        results = op.forward.allocate(args._make(a.to("meta") if isinstance(a, Tensor) else a for a in args))
        grads = [
            draw.data(result.shape, result.dtype) if result is not None and index < self.case.graded else None
            for index, result in enumerate(results[: op.results])
        ]
        return args, grads

    def needs(self, args: Any) -> list[bool]:
        tensors = zip(OPS[self.op].forward.tensors, args, strict=False)
        return [t is not None and t.is_floating_point() and name not in self.case.frozen for name, t in tensors]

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
                    output.normal_() if value is None else output.copy_(value)
        return DISPATCHERS[self.op].wiring.inputs(args, outputs, grads, self.needs(args))


@functools.lru_cache(maxsize=8)
def _classes(op: Op, seed: int) -> list[str]:
    return [op.classify(Sample(op.name, "forward", case, seed).inputs("meta")) for case in op.cases]


def cases_of(op: Op, kind: str, classes: Collection[str], seed: int = 0) -> list[tuple[Case, str]]:
    """The op's cases of one kind that fall in these shape classes, each with its class."""
    pairs = zip(op.cases, _classes(op, seed), strict=True)
    return [(case, name) for case, name in pairs if case.kind == kind and name in classes]


def _slices(args: Any, pieces: int) -> Iterator[Any]:
    size = args[0].shape[0]
    step = -(-size // pieces)
    for start in range(0, size, step):
        yield args._make(a[start : start + step] if isinstance(a, Tensor) and len(a) == size else a for a in args)


@torch.no_grad()
def reference(spec: Spec, args: Any, pieces: int = 1, dtype: torch.dtype | None = None) -> Tensors:
    """The reference's outputs, from inputs widened to `dtype`.

    In pieces, outputs that share the first input's first axis are joined and the others are summed.
    """
    parts = []
    for piece in _slices(args, pieces) if pieces > 1 else [args]:
        wide = (a.to(dtype) if dtype and isinstance(a, Tensor) and a.is_floating_point() else a for a in piece)
        parts.append(spec.reference(piece._make(wide)))
    if pieces == 1:
        return parts[0]

    def join(each: Any) -> Tensor | None:
        if each[0] is None:
            return None
        if sum(map(len, each)) == len(args[0]):
            return torch.cat(each)
        return torch.stack(each).double().sum(0).to(each[0].dtype)

    return [join(each) for each in zip(*parts, strict=True)]
