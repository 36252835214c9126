"""What an op means: the one definition from which dispatch, the gate, tests, benchmarks and goals follow."""

import functools
import itertools
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
from torch import Tensor

from ..errors import UsageError
from ..stored.records import Rule
from .cases import Case
from .offsets import Offsets

Tensors = Sequence[Tensor | None]
Layout = Callable[[Tensor], Tensor | None]
Varying = Annotated[float, "varying"]  # a number that may change with every call, so plans do not depend on it
VaryingInt = Annotated[int, "varying"]  # GPU functions get it in 64 bits


def dense(tensor: Tensor) -> Tensor | None:
    return tensor if tensor.is_contiguous() else None


def map_tensors(function: Callable[[Tensor], Any], args: Any) -> Any:
    """A spec's inputs with each tensor replaced, also those in lists."""

    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(function, value))
        return function(value) if isinstance(value, Tensor) else value

    return args._make(map(convert, args))


def first_tensor(args: Any) -> Any:
    first = next((value for value in args if value is not None), None)
    return first[0] if isinstance(first, list) else first


@dataclass(frozen=True, eq=False)
class Spec:
    """One direction of an op: what a kernel is given and what it must fill.

    The functions below take one argument, an instance of `inputs`.
    """

    name: str  # "forward" or "backward"
    # A NamedTuple class: lists of tensors, then tensors, scalars and `Varying` numbers. The brief shows its docstring.
    inputs: Any
    outputs: tuple[str, ...]
    allocate: Callable[[Any], Tensors]  # empty outputs, None where not wanted; runs on real, fake and meta tensors
    reference: Callable[[Any], Tensors]  # differentiable torch code that rounds where torch's own kernel would
    work: Callable[[Any], tuple[int, int]]  # the fewest FLOPs and bytes
    # Inputs that are changed in place. After the outputs, the reference returns each one's new values as one vector.
    updates: tuple[str, ...] = ()
    products: bool = False  # whether kernels may leave plain matrix products to cuBLAS
    # The narrowest dtype that its products multiply. The gate's peak rate and its bounds follow from it.
    operands: Callable[[Any], torch.dtype] = lambda args: torch.bfloat16
    # For a chain of FP8 products, in which one value that rounds the other way changes all that follows: the reference
    # without quantisation. It is then the truth, and kernels may be only a little further from it than the reference.
    unquantised: Callable[[Any], Tensors] | None = None
    # For an integer output, which ties make ambiguous: (inputs, output) -> what is compared in its place.
    tie_aware: Mapping[str, Callable[[Any, Tensor], Tensor]] = field(default_factory=dict)
    offsets: Callable[[Any], Sequence[Offsets]] = lambda args: ()  # those that the runtime checks before a kernel runs

    @functools.cached_property
    def types(self) -> dict[str, Any]:
        return typing.get_type_hints(self.inputs, include_extras=True)

    def _fields(self, *kinds: Any) -> tuple[str, ...]:
        return tuple(name for name, kind in self.types.items() if kind in kinds)

    @functools.cached_property
    def lists(self) -> tuple[str, ...]:
        return self._fields(list[Tensor])

    @functools.cached_property
    def tensors(self) -> tuple[str, ...]:
        return self._fields(list[Tensor], Tensor, Tensor | None)

    @functools.cached_property
    def scalars(self) -> tuple[str, ...]:
        return self._fields(int, float, bool)

    @functools.cached_property
    def varying(self) -> tuple[str, ...]:
        return self._fields(Varying, VaryingInt)

    def split(self, args: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The tensors, with the lists spread out, and the scalars."""
        lists, tensors = len(self.lists), len(self.tensors)
        return (*itertools.chain(*args[:lists]), *args[lists:tensors]), tuple(args[tensors:][: len(self.scalars)])

    def options(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The scalars, then the varying numbers."""
        return tuple(args[len(self.tensors) :])

    def numbers(self, args: Sequence[Any]) -> tuple[float, ...]:
        return tuple(args[len(args) - len(self.varying) :])

    def tensor_names(self, args: Any) -> list[str]:
        """The field of each tensor that `split` gives."""
        return [name for name in self.tensors for _ in (getattr(args, name) if name in self.lists else [name])]


@dataclass(frozen=True, eq=False)
class Op:
    """An op, of which the first `results` forward outputs reach the user.

    The backward's inputs are found by name: `grad_<result>` is an incoming gradient, `need_<input>` says whether that
    gradient is wanted, and any other name is a saved input or output of the forward. Its outputs are `grad_<input>`.
    A call that needs the gradient of any other input goes to torch.
    """

    name: str
    functions: Mapping[str, Callable[..., Any]]  # the public functions that run it, by name; none if it is internal
    forward: Spec
    backward: Spec | None  # None for a forward-only op, as one that updates inputs must be
    results: int
    check: Callable[
        [Any], None
    ]  # raises on invalid input, naming the argument; varying numbers are checked in each call
    fallback: Callable[[Any], Sequence[Tensor]]  # torch's best way to the results and updates, for any valid input
    classes: Mapping[str, str]  # shape classes, each with a description
    classify: Callable[[Any], str]  # a key of `classes`, or else the reason why the call is in none
    example: Callable[..., Any]  # (Draw, **Case.params) -> the forward's inputs
    load_cases: Callable[[], Sequence[Case]]
    # How kernels see a tensor: a view of it, or None to have it copied first. The default is `dense`.
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    # Classes that stay with torch's fused kernel on a card where ours have not been timed.
    torch_first: frozenset[str] = frozenset()
    # The plain expression for torch.compile, where it can fuse one: a second baseline for timings.
    expression: Callable[[Any], Sequence[Tensor]] | None = None
    # The values that the public functions can give a scalar. Calls that are read from a file are held to them.
    domains: Mapping[str, Rule] = field(default_factory=dict)
    # Whether kernels may round to float16 in a call that has no float16 tensor, since some values have a known range.
    float16_intermediates: bool = False
    # {a: b}: where the backward leaves grad_a out, a's gradient is grad_b.
    gradient_aliases: Mapping[str, str] = field(default_factory=dict)
    # The inputs of which the second of two results is the plain sum. As in torch, it may be changed in place
    # if the first result goes unused.
    summands: tuple[str, ...] = ()
    # For a cache that grows from call to call: the axis of each input that grows with it, and a call's length of it,
    # or None for a call that is not of this kind. One plan then serves a range of lengths.
    growing_axes: Mapping[str, int] = field(default_factory=dict)
    growing_length: Callable[[Any], int | None] = lambda args: None

    @functools.cached_property
    def cases(self) -> Sequence[Case]:
        return self.load_cases()

    @property
    def specs(self) -> dict[str, Spec]:
        return {spec.name: spec for spec in (self.forward, self.backward) if spec}

    @functools.cached_property
    def differentiable(self) -> frozenset[str]:
        """The inputs whose gradients kernels give."""
        return frozenset(name.removeprefix("grad_") for name in (self.backward.outputs if self.backward else ()))


OPS: dict[str, Op] = {}


def find_op(name: str) -> Op:
    """By its own name, or by that of a public function."""
    known = {alias: op for op in OPS.values() for alias in op.functions}
    if name not in known and name not in OPS:
        raise UsageError(f"unknown op {name!r}; the ops are {', '.join(known)}")
    return known.get(name) or OPS[name]
