"""Few queries against a cache, which is one key longer at every token.

Each new length is a new signature, and tracing one costs as much as a hundred calls. But over a range of lengths a
kernel's plans differ only in integers that are linear in the length. So one loaded plan serves the range, with those
integers written afresh for each call.
"""

import contextlib
from collections.abc import Callable
from typing import Any, Literal

import torch

from ..._compat import is_zero_tensor, without_modes
from ...runtime import memo, routing, selection
from ...runtime.autograd import Route
from ...runtime.definition import Op, Tensors
from ...runtime.dispatch import Dispatcher
from ...runtime.errors import KernelError
from ...runtime.plan import Plan
from ...runtime.selection import Runner
from ...runtime.target import Target, target_of
from ...runtime.trace import Trace, stand_ins
from .reference import Forward

FEW_QUERIES = "one query against more keys, or up to 16 against 1,024 or more"
FEWEST_LENGTHS = 16  # that share a plan
_LENGTH_AXES = {1: -2, 2: -2, 3: -1}  # of the key, the value and the mask
Runners = Callable[[int], Runner | None]  # by the cache's length; None stands for torch


def is_decoding(length: int, key_length: int) -> bool:
    return key_length > 1 if length == 1 else length <= 16 and key_length >= 1024


def family_of(tensors: Tensors, length: int) -> tuple[Any, ...]:
    """The tensors' layouts, with each size and stride as (constant, multiple of the cache's length)."""

    def layout(tensor: Any, axis: int | None) -> tuple[Any, ...]:
        sizes, strides = [(n, 0) for n in tensor.shape], [(n, 0) for n in tensor.stride()]
        if axis is not None and tensor.ndim and tensor.shape[axis] == length:
            whole, sizes[axis] = length * tensor.stride(axis), (0, 1)
            strides = [(0, n // length) if whole and n % whole == 0 else (n, 0) for n in tensor.stride()]
        return tuple(sizes), tuple(strides), tensor.dtype, tensor.requires_grad

    return tuple(None if t is None else layout(t, _LENGTH_AXES.get(index)) for index, t in enumerate(tensors))


def member(family: tuple[Any, ...], length: int) -> list[Any]:
    """Meta tensors for a cache of this length."""

    def tensor(sizes: Any, strides: Any, dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
        sizes, strides = ([constant + multiple * length for constant, multiple in each] for each in (sizes, strides))
        return torch.empty_strided(sizes, strides, dtype=dtype, device="meta", requires_grad=requires_grad)

    return [layout and tensor(*layout) for layout in family]


def linear_plan(plan_at: Callable[[int], Plan], first: int, last: int) -> Plan | None:
    """The plan for all lengths from `first` to `last`, if one predicts those for the first two and the last.

    An integer that grows becomes the parameter ("linear", its `struct` code, its value at length 0, its slope).
    """
    plan, second = plan_at(first), plan_at(first + 1)
    for step, other in zip(plan["steps"], second["steps"], strict=False):
        if isinstance(step, dict) and isinstance(other, dict):
            for index, (a, b) in enumerate(zip(step["params"], other["params"], strict=False)):
                if a != b and a[0] == b[0] and a[0] in ("i", "q"):
                    step["params"][index] = ("linear", a[0], a[1] - (b[1] - a[1]) * first, b[1] - a[1])
    return plan if plan_for(plan, first + 1) == second and plan_for(plan, last) == plan_at(last) else None


def plan_for(plan: Plan, length: int) -> Plan:
    """A linear plan at one length."""

    def fixed(step: Any) -> Any:
        return step | {"params": [(p[1], p[2] + p[3] * length) if p[0] == "linear" else p for p in step["params"]]}

    return Plan(**{**plan, "steps": [fixed(step) if isinstance(step, dict) else step for step in plan["steps"]]})


class DecodingDispatcher(Dispatcher):
    """Routes the first length of a cache as any other call, and later ones by the range that they lie in."""

    def __init__(self, op: Op) -> None:
        super().__init__(op)
        self._ranges = memo.table()

    def _route(self, tensors: Any, scalars: tuple[Any, ...], strict: bool) -> Route | Literal[False]:
        args = Forward(*tensors, *scalars)
        routing.validate(self.op, args)
        if (runners := self._runners(args, strict)) is None:
            return super()._route(tensors, scalars, strict)
        runner = runners(args.key.shape[2])
        return Route(runner, self.wiring, self.backward.loaded, scalars, strict) if runner else False

    def _runners(self, a: Forward, strict: bool) -> Runners | None:
        tensors, scalars = self.op.forward.split(a)
        target = target_of(a.query.device)
        if target is None or target.interpreted or a.query.ndim != 4 or a.key.ndim != 4:
            return None
        if not is_decoding(a.query.shape[2], length := a.key.shape[2]) or routing.is_empty(tensors):
            return None
        if any(t is not None and (t.is_neg() or is_zero_tensor(t)) for t in tensors):
            return None
        family = family_of(tensors, length)
        if (ranges := self._ranges.get(key := (family, scalars, strict, a.query.device))) is None:
            memo.put(self._ranges, key, {})  # a static cache never comes back with another length
            return None
        # From a power of two to the next, or else the half that holds the length, and so on.
        size = 1 << length.bit_length() - 1
        while size >= FEWEST_LENGTHS:
            lengths = range(length // size * size, (length // size + 1) * size)
            if lengths not in ranges:
                ranges[lengths] = None
                with contextlib.suppress(Exception), without_modes():  # the ordinary route reports it
                    ranges[lengths] = self._load(family, scalars, strict, a.query.device, target, lengths)
            if ranges[lengths]:
                return ranges[lengths]
            size //= 2
        return None

    def _load(
        self, family: Any, scalars: Any, strict: bool, device: torch.device, target: Target, lengths: range
    ) -> Runners | None:
        from .growing import GrowingExecutable  # loads the CUDA bindings

        def at(length: int) -> Forward:
            return Forward(*member(family, length), *scalars)

        kernel, other = (routing.choose(self.op, at(n), strict, device).kernel for n in (lengths[0], lengths[-1]))
        if kernel is not other or (strict if kernel is None else kernel.shape):
            return None
        if kernel is None:
            return lambda length: None
        if not selection.is_usable(self.op, kernel, self.op.classify(at(lengths[0])), device, target, strict):
            return None

        def plan_at(length: int) -> Plan:
            trace = Trace(self.op, self.op.forward, stand_ins(at(length)), target)
            if reason := trace.refusal(kernel.module):
                raise KernelError(reason)
            trace.record(kernel.module)
            return trace.compile()

        plan = linear_plan(plan_at, lengths[0], lengths[-1])
        return GrowingExecutable(plan, device.index).at if plan else None
