"""Sends each call of an op to a kernel or to torch, and remembers the answer for its signature."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from . import library, selection
from .autograd import Route, Wiring, apply_direct
from .definition import OPS, Op, Spec, Tensors
from .errors import FallbackError
from .memo import PLAIN, Memo, put, signature
from .modes import disabled_ops, state
from .selection import Choice, Runner
from .target import target_of
from .trace import stand_ins

_TRACEABLE = (*PLAIN, FakeTensor, FunctionalTensor)
_modes_active = torch._C._len_torch_dispatch_stack
_functorch_active = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing
_graph_task_id = torch._C._current_graph_task_id
_grad_enabled = torch.is_grad_enabled


class Explaining(BaseException):
    """Carries a call's dispatcher and arguments out of its public function, to `explain`."""


def transforming() -> bool:
    """Whether torch.func or forward-mode AD is at work. Those need plain torch ops."""
    return _functorch_active() or forward_ad._current_level >= 0


def _unusual(tensors: Tensors) -> str | None:
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _TRACEABLE:
            return f"kernels do not take a {type(tensor).__name__}"
        if tensor.is_nested or tensor.layout != torch.strided or not torch._C._has_storage(tensor):
            return "kernels do not take nested, sparse or batched tensors"
    return None


class SpecRunner:
    """Runs one spec: with a kernel if there is one, or else with the reference."""

    def __init__(self, op: Op, spec: Spec) -> None:
        self._op, self._spec = op, spec
        self.runners = Memo()
        self.overload = library.define_spec(op, spec, self._run_plain)

    def __call__(self, tensors: Tensors, scalars: tuple[Any, ...], strict: bool) -> Tensors:
        if is_dynamo_compiling():
            return self.overload(*tensors, *scalars, strict)
        if runner := self.loaded(tensors, scalars, strict):
            return runner(tensors)
        if reason := "torch.func is at work" if _functorch_active() else _unusual(tensors):
            self._refuse(reason, strict)
            return self._spec.reference(self._spec.inputs(*tensors, *scalars))
        if _modes_active() or signature(tensors) is None:
            return self.overload(*tensors, *scalars, strict)
        return self._run_plain(tensors, scalars, strict)

    def loaded(self, tensors: Tensors, scalars: tuple[Any, ...], strict: bool) -> Any:
        return self.runners.recent((strict, scalars), tensors)

    def _run_plain(self, tensors: Tensors, scalars: tuple[Any, ...], strict: bool) -> Tensors:
        load, options = functools.partial(self._load, tensors, scalars, strict), (strict, scalars)
        return (self.runners.recent(options, tensors) or self.runners.get(options, tensors, load) or load())(tensors)

    def _refuse(self, reason: str, strict: bool) -> None:
        if strict:
            raise FallbackError(f"the {self._spec.name} of {self._op.name} would fall back to torch: {reason}")

    def _load(self, tensors: Tensors, scalars: tuple[Any, ...], strict: bool) -> Runner:
        args = self._spec.inputs(*tensors, *scalars)
        runner: Runner | str = functools.partial(self._run_reference, scalars)
        if not _is_empty(tensors):
            with _disable_current_modes():
                runner = selection.load(self._op, self._spec, stand_ins(args), args[0].device, strict)
        if isinstance(runner, str):
            self._refuse(runner, strict)
            runner = functools.partial(self._run_reference, scalars)
        return runner

    def _run_reference(self, scalars: tuple[Any, ...], tensors: Tensors) -> tuple[Tensor | None, ...]:
        args = self._spec.inputs(*tensors, *scalars)
        pairs = zip(self._spec.allocate(args), self._spec.reference(args), strict=True)
        return tuple(None if output is None or value is None else output.copy_(value) for output, value in pairs)


def _is_empty(tensors: Tensors) -> bool:
    return any(tensor is not None and tensor.numel() == 0 for tensor in tensors)


class Dispatcher:
    """One op's entry point, for eager calls and compilers alike."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.forward, self.backward = SpecRunner(op, op.forward), SpecRunner(op, op.backward)
        self.wiring = Wiring(op, self.backward.__call__)
        library.define_autograd(op, self.forward.overload, self.wiring)
        self._composite = library.define_composite(op, self._decide)
        self._routes = Memo()
        self._ran_strictly: dict[Any, bool] = {}

    def __call__(self, tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Sequence[Any]:
        strict = state.strict
        if is_dynamo_compiling():
            if transforming():
                return self._fall_back(self.op.forward.inputs(*tensors, *scalars), "torch.func is at work", strict)
            return self._composite(*tensors, *scalars, strict)
        if strict or self._ran_strictly:
            strict = self._strictness(tensors[0], scalars, strict)
        route = (
            None
            if state.explaining or forward_ad._current_level >= 0
            else self._routes.recent((strict, scalars), tensors)
        )
        if route is None and not (state.explaining or _modes_active() or transforming() or _jit_tracing()):
            route = self._routes.get(
                (strict, scalars), tensors, functools.partial(self._route, tensors, scalars, strict)
            )
        if route is None:
            return self._call_indirectly(self.op.forward.inputs(*tensors, *scalars), strict)
        if not route:
            return self.op.fallback(self.op.forward.inputs(*tensors, *scalars))
        if _grad_enabled():
            return apply_direct(route, *tensors)
        return route.forward(tensors)

    def _strictness(self, first: Any, scalars: tuple[Any, ...], strict: bool) -> bool:
        """Checkpointing repeats a forward during the backward pass, where it must take the route it took before."""
        if type(first) not in PLAIN or first.is_nested:
            return strict
        key = (first.shape, scalars)
        if _graph_task_id() >= 0:
            return strict or key in self._ran_strictly
        if not strict:
            self._ran_strictly.pop(key, None)
        elif key not in self._ran_strictly:
            put(self._ran_strictly, key, True)
        return strict

    def validate(self, args: Any) -> None:
        spec = self.op.forward
        for name, tensor in zip(spec.tensors, args, strict=False):
            if tensor is None and spec.types[name] is not Tensor:
                continue
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
            if tensor.device != args[0].device:
                raise ValueError(f"{name} is on {tensor.device}, but {spec.tensors[0]} is on {args[0].device}")
        if not args[0].is_nested:
            self.op.check(args)

    def choose(self, args: Any, strict: bool, device: torch.device | None = None) -> Choice:
        """The forward kernel for valid arguments, or why the call goes to torch."""
        op, tensors = self.op, self.op.forward.split(args)[0]
        if op.name in disabled_ops():
            return Choice(None, "JG_DISABLE is set")
        if reason := "torch.func or forward-mode AD is at work" if transforming() else _unusual(tensors):
            return Choice(None, reason)
        if _is_empty(tensors):
            return Choice(None, EMPTY)
        device = device or args[0].device
        with _disable_current_modes():
            meta = stand_ins(args)
            choice = selection.choose(op, op.forward, meta, device, strict)
            if choice.kernel and not strict and (target := target_of(device)):
                if reason := selection.torch_is_better(op, choice.kernel, op.classify(meta), target):
                    return Choice(None, reason)
        return choice

    def _route(self, tensors: Tensors, scalars: tuple[Any, ...], strict: bool) -> Route | Literal[False]:
        """False stands for torch."""
        args = self.op.forward.inputs(*tensors, *scalars)
        self.validate(args)
        kernel, reason = self.choose(args, strict)
        runner = selection.load(self.op, self.op.forward, stand_ins(args), args[0].device, strict) if kernel else reason
        if isinstance(runner, str):
            self._refuse(runner, strict)
            return False
        return Route(runner, self.wiring, self.backward.loaded, scalars, strict)

    def _refuse(self, reason: str, strict: bool) -> None:
        if strict and reason != EMPTY:
            raise FallbackError(f"{self.op.name} would fall back to torch: {reason}")

    def _fall_back(self, args: Any, reason: str, strict: bool) -> Sequence[Tensor]:
        self._refuse(reason, strict)
        return self.op.fallback(args)

    def _call_indirectly(self, args: Any, strict: bool) -> Sequence[Tensor]:
        if state.explaining:
            raise Explaining(self, args)
        if _jit_tracing():
            return self._fall_back(args, "torch.jit is tracing", strict)
        return self._decide(args, strict)

    def _decide(self, args: Any, strict: bool) -> Sequence[Tensor]:
        self.validate(args)
        kernel, reason = self.choose(args, strict)
        if kernel is None:
            return self._fall_back(args, reason, strict)
        return self.forward.overload(*args, strict)[: self.op.results]

    def forget(self) -> None:
        for table in (self._routes, self._ran_strictly, self.forward.runners, self.backward.runners):
            table.clear()


EMPTY = "an input is empty, so there is no kernel to run"
DISPATCHERS: dict[str, Dispatcher] = {}


def reload() -> None:
    """Reads JG_DISABLE, JG_KERNEL_PATH and the kernels on disk again."""
    selection.forget()
    for dispatcher in DISPATCHERS.values():
        dispatcher.forget()


def register(op: Op) -> Callable[[tuple[Any, ...], tuple[Any, ...]], Sequence[Any]]:
    """Returns what the op's public function calls with the forward's tensors and scalars."""
    OPS[op.name], DISPATCHERS[op.name] = op, Dispatcher(op)
    return DISPATCHERS[op.name].__call__
