"""Sends each call of an op to a kernel or to torch, and remembers the answer for its signature."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from . import library, selection
from .autograd import Wiring, apply_direct
from .definition import OPS, Op, Spec, Tensors
from .errors import FallbackError
from .modes import disabled_ops, state
from .selection import Choice, Runner
from .target import target_of
from .trace import stand_ins

MAX_SIGNATURES = 4096  # remembered per op and direction; each new sequence length is one

_PLAIN: dict[type, int] = {Tensor: 0, torch.nn.Parameter: 0}
_TRACEABLE = (*_PLAIN, FakeTensor, FunctionalTensor)
_modes_active = torch._C._len_torch_dispatch_stack
_functorch_active = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing
_grad_enabled = torch.is_grad_enabled


class Explaining(BaseException):
    """Carries a call's dispatcher and arguments out of its public function, to `explain`."""


def transforming() -> bool:
    """Whether torch.func or forward-mode AD is at work. Those need plain torch ops."""
    return _functorch_active() or forward_ad._current_level >= 0


def _signature(tensors: Sequence[Any], scalars: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """All that a plan depends on, or None unless every tensor is plain, strided and has storage."""
    try:
        return scalars, *[
            None
            if t is None
            else (_PLAIN[type(t)], t.shape, t.stride(), t.dtype, t.device, (t.data_ptr() or 1) & 15, t.is_neg())
            for t in tensors
        ]
    except (KeyError, RuntimeError):
        return None


def _remember(table: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(table) >= MAX_SIGNATURES:
        table.clear()
    table[key] = value
    return value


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
        self.runners: dict[Any, Runner] = {}
        self.overload = library.define_spec(op, spec, self._run_plain)

    def __call__(self, tensors: Tensors, scalars: tuple[Any, ...], strict: bool) -> Tensors:
        if is_dynamo_compiling():
            return self.overload(*tensors, *scalars, strict)
        if not (_modes_active() or _functorch_active()) and (signature := _signature(tensors, scalars)):
            runner = self.runners.get((strict, signature)) or self._load(tensors, scalars, strict, signature)
            return runner(tensors)
        if reason := "torch.func is at work" if _functorch_active() else _unusual(tensors):
            self._refuse(reason, strict)
            return self._spec.reference(self._spec.inputs(*tensors, *scalars))
        return self.overload(*tensors, *scalars, strict)

    def _run_plain(self, tensors: Tensors, scalars: tuple[Any, ...], strict: bool) -> Tensors:
        signature = _signature(tensors, scalars)
        return (self.runners.get((strict, signature)) or self._load(tensors, scalars, strict, signature))(tensors)

    def _refuse(self, reason: str, strict: bool) -> None:
        if strict:
            raise FallbackError(f"the {self._spec.name} of {self._op.name} would fall back to torch: {reason}")

    def _load(self, tensors: Tensors, scalars: tuple[Any, ...], strict: bool, signature: Any) -> Runner:
        args = self._spec.inputs(*tensors, *scalars)
        runner: Runner | str = functools.partial(self._run_reference, scalars)
        if not _is_empty(tensors):
            with _disable_current_modes():
                runner = selection.load(self._op, self._spec, stand_ins(args), args[0].device, strict)
        if isinstance(runner, str):
            self._refuse(runner, strict)
            runner = functools.partial(self._run_reference, scalars)
        return _remember(self.runners, (strict, signature), runner) if signature else runner

    def _run_reference(self, scalars: tuple[Any, ...], tensors: Tensors) -> list[Tensor | None]:
        args = self._spec.inputs(*tensors, *scalars)
        pairs = zip(self._spec.allocate(args), self._spec.reference(args), strict=True)
        return [None if output is None or value is None else output.copy_(value) for output, value in pairs]


def _is_empty(tensors: Tensors) -> bool:
    return any(tensor is not None and tensor.numel() == 0 for tensor in tensors)


class Dispatcher:
    """Registers an op. Its public function calls this with the forward's tensors and scalars."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.forward, self.backward = SpecRunner(op, op.forward), SpecRunner(op, op.backward)
        self.wiring = Wiring(op, self.backward)
        library.define_autograd(op, self.forward.overload, self.wiring)
        self._composite = library.define_composite(op, self._decide)
        self._routes: dict[Any, Any] = {}
        self._ran_strictly: dict[Any, bool] = {}
        OPS[op.name] = op
        DISPATCHERS[op.name] = self

    def __call__(self, tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Sequence[Any]:
        strict = state.strict
        if is_dynamo_compiling():
            if transforming():
                return self._fall_back(self.op.forward.inputs(*tensors, *scalars), "torch.func is at work", strict)
            return self._composite(*tensors, *scalars, strict)
        signature = None if _jit_tracing() or state.explaining else _signature(tensors, scalars)
        if signature and (strict or self._ran_strictly):
            strict = self._strictness(signature, strict)
        if not signature or _modes_active() or transforming():
            return self._call_indirectly(self.op.forward.inputs(*tensors, *scalars), strict)
        route = self._routes.get((strict, signature))
        if route is None:
            route = _remember(self._routes, (strict, signature), self._route(tensors, scalars, strict))
        if not route:
            return self.op.fallback(self.op.forward.inputs(*tensors, *scalars))
        if _grad_enabled():
            return apply_direct(route, *tensors)
        return route[0](tensors)

    def _strictness(self, signature: Any, strict: bool) -> bool:
        """Checkpointing repeats a forward during the backward pass, where it must take the route it took before."""
        if torch._C._current_graph_task_id() >= 0:
            return strict or signature in self._ran_strictly
        if strict:
            _remember(self._ran_strictly, signature, True)
        else:
            self._ran_strictly.pop(signature, None)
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

    def _route(self, tensors: Tensors, scalars: tuple[Any, ...], strict: bool) -> tuple[Any, ...]:
        """What `Direct` needs to run the call, or () for torch."""
        args = self.op.forward.inputs(*tensors, *scalars)
        self.validate(args)
        kernel, reason = self.choose(args, strict)
        runner = selection.load(self.op, self.op.forward, stand_ins(args), args[0].device, strict) if kernel else reason
        if isinstance(runner, str):
            self._refuse(runner, strict)
            return ()
        return runner, self.wiring, scalars, strict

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
