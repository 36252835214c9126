"""Runs a kernel's `launch` on meta tensors and records what it asks for.

A kernel's Python therefore never sees data and runs once per call signature. The same trace serves execution,
compiling with no GPU, the interpreter and the gate.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import cache
from .definition import Op, Spec, dense
from .errors import KernelError
from .plan import Plan, Program, View, dtype_name
from .target import Target

_current: ContextVar["Trace"] = ContextVar("trace")


def current() -> "Trace":
    if (trace := _current.get(None)) is None:
        raise KernelError("the launch helpers work only inside a kernel's supports() or launch()")
    return trace


def _example_size(size: Any) -> int:
    """A symbolic size's value in the call that is being compiled, read without adding a guard."""
    if isinstance(size, int):
        return size
    return 1024 if size.node.hint is None else int(size.node.hint)


def stand_in(tensor: Tensor) -> Tensor:
    """A meta tensor of the same layout. If the memory does not hold the values, an offset of 1 asks for a copy."""
    usable = not (tensor.is_neg() or tensor._is_zerotensor())
    shape, stride = [_example_size(n) for n in tensor.shape], [_example_size(n) for n in tensor.stride()]
    meta = torch.empty_strided(shape, stride, dtype=tensor.dtype, device="meta")
    return meta if usable else meta.as_strided(shape, stride, 1)


def stand_ins(args: Any) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, Tensor):
            return stand_in(value)
        return _example_size(value) if isinstance(value, torch.SymInt) else value

    return args._make(map(convert, args))


class Trace:
    """One kernel's view of one call. `args` holds stand-ins."""

    def __init__(self, op: Op, spec: Spec, args: Any, target: Target) -> None:
        self.target = target
        self.programs: list[Program] = []
        self.copies: list[int] = []
        self._op, self._spec = op, spec
        self._buffers: list[Tensor | None] = []
        self._values = args._asdict()
        for name in spec.tensors:
            self._bind(name, self._values[name])
        for name, output in zip(spec.outputs, spec.allocate(args), strict=True):
            self._bind(name, output)

    def _bind(self, name: str, tensor: Tensor | None) -> None:
        view = None
        if tensor is not None:
            layout = self._op.layouts.get(name, dense)
            if tensor.storage_offset() or (view := layout(tensor)) is None:
                self.copies.append(len(self._buffers))
                tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                view = layout(tensor)
        self._buffers.append(tensor)
        self._values[name] = view

    def _call(self, function: Callable[..., Any]) -> Any:
        names = inspect.signature(function).parameters
        if unknown := [name for name in names if name not in self._values]:
            raise KernelError(f"{function.__name__}() takes {unknown[0]!r}, which is none of {', '.join(self._values)}")
        token = _current.set(self)
        try:
            return function(**{name: self._values[name] for name in names})
        finally:
            _current.reset(token)

    def refusal(self, kernel: ModuleType) -> str | None:
        reason = self._call(kernel.supports)
        return None if reason is None else str(reason)

    def record(self, kernel: ModuleType) -> None:
        self._call(kernel.launch)

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._buffers.append(tensor)
        return tensor

    def view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()._cdata
        for index, buffer in enumerate(self._buffers):
            if buffer is not None and buffer.untyped_storage()._cdata == storage:
                offset = int(tensor.storage_offset())
                return View(index, offset, tuple(tensor.shape), tensor.stride(), dtype_name(tensor.dtype))
        raise KernelError("a kernel argument was made by torch; pass inputs, outputs, scratch() or views of them")

    def outline(self) -> Plan:
        """The plan without its steps, which need the compiler."""
        inputs = len(self._spec.tensors)
        buffers = [None if tensor is None else self.view(tensor) for tensor in self._buffers[inputs:]]
        return Plan(inputs=inputs, outputs=len(self._spec.outputs), copies=self.copies, buffers=buffers, steps=[])

    def compile(self) -> Plan:
        plan = self.outline()
        for program in self.programs:
            step = program.step(cache.fetch(program.key, program.build))
            if step["shared"] > self.target.shared_memory:
                raise KernelError(
                    f"{step['name']} needs {step['shared']} bytes of shared memory, "
                    f"and {self.target.arch} has {self.target.shared_memory}"
                )
            plan["steps"].append(step)
        return plan
