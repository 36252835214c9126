"""What an op means: the one definition from which dispatch, the gate, tests, benchmarks and goals follow."""

import functools
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .cases import Case
from .errors import UsageError

Tensors = Sequence[Tensor | None]
Layout = Callable[[Tensor], Tensor | None]


def dense(tensor: Tensor) -> Tensor | None:
    return tensor if tensor.is_contiguous() else None


@dataclass(frozen=True, eq=False)
class Spec:
    """One direction of an op: what a kernel is given and what it must fill.

    The functions below take one argument, an instance of `inputs`.
    """

    name: str  # "forward" or "backward"
    inputs: Any  # a NamedTuple class, tensors first; its docstring goes into the brief
    outputs: tuple[str, ...]
    allocate: Callable[[Any], Tensors]  # empty outputs, None where not wanted; runs on real, fake and meta tensors
    reference: Callable[[Any], Tensors]  # differentiable torch code that rounds where torch's own kernel would
    work: Callable[[Any], tuple[int, int]]  # the fewest FLOPs and bytes

    @functools.cached_property
    def types(self) -> dict[str, Any]:
        return typing.get_type_hints(self.inputs)

    @functools.cached_property
    def tensors(self) -> tuple[str, ...]:
        return tuple(name for name, kind in self.types.items() if kind in (Tensor, Tensor | None))

    @functools.cached_property
    def scalars(self) -> tuple[str, ...]:
        return self.inputs._fields[len(self.tensors) :]

    def split(self, args: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return tuple(args[: len(self.tensors)]), tuple(args[len(self.tensors) :])


@dataclass(frozen=True, eq=False)
class Op:
    """An op, of which the first `results` forward outputs reach the user.

    The backward's inputs are found by name: `grad_<result>` is an incoming gradient, `need_<input>` says whether that
    gradient is wanted, and any other name is a saved input or output of the forward. Its outputs are `grad_<input>`.
    """

    name: str
    functions: Mapping[str, Callable[..., Any]]  # the public functions that run it, by name
    forward: Spec
    backward: Spec
    results: int
    check: Callable[[Any], None]  # raises on invalid input, naming the argument
    fallback: Callable[[Any], Sequence[Tensor]]  # torch's best way to the results, for any valid input
    classes: Mapping[str, str]  # shape classes, each with a description
    classify: Callable[[Any], str]  # a key of `classes`, or else the reason why the call is in none
    example: Callable[..., Any]  # (Draw, **Case.params) -> the forward's inputs
    cases: Sequence[Case]
    # How kernels see a tensor: a view of it, or None to have it copied first. The default is `dense`.
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    # Classes that stay with torch's fused kernel on a card where ours have not been timed.
    torch_first: frozenset[str] = frozenset()
    # The plain expression for torch.compile, where it can fuse one: a second baseline for timings.
    expression: Callable[[Any], Sequence[Tensor]] | None = None

    @property
    def specs(self) -> dict[str, Spec]:
        return {"forward": self.forward, "backward": self.backward}


OPS: dict[str, Op] = {}


def find_op(name: str) -> Op:
    known = {alias: op for op in OPS.values() for alias in op.functions}
    if name not in known:
        raise UsageError(f"unknown op {name!r}; the ops are {', '.join(known)}")
    return known[name]
