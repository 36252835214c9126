"""Runs a trace on the CPU in Triton's interpreter (TRITON_INTERPRET=1), in float32 and float16."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..._compat import interpreter_builder
from ..compilers.triton_backend import TritonProgram
from ..specs.definition import Tensors
from .plan import Number, Product, Tiles, View, aligned, window
from .trace import Trace


def _range(*bounds: Any) -> Iterable[Any]:
    """In a compiled kernel a loop's variable is a tensor, but in the interpreter it would be a Python integer."""
    if (dtype := next((each.dtype for each in bounds if isinstance(each, tl.tensor)), None)) is None:
        return range(*bounds)
    return (tl.full((), index, dtype) for index in range(*bounds))


def _splat(block: Any, scalar: Any) -> Any:
    """The interpreter would spread a comparison of scalars in their own type, which Triton 3.9 refuses as a mask."""
    spread = type(interpreter_builder).create_splat(interpreter_builder, block, scalar)
    if scalar.data.dtype == bool:
        spread.data = spread.data.astype(bool)
    return spread


interpreter_builder.create_splat = _splat


def _viewed_as(buffer: Tensor, dtype: torch.dtype) -> Tensor:
    """A kernel may keep values of another type in a dense buffer."""
    if buffer.dtype == dtype:
        return buffer
    memory = buffer.as_strided((buffer.numel(),), (1,)).view(torch.uint8)
    return memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)


def interpret(
    trace: Trace, tensors: Tensors, numbers: Sequence[float] = (), addresses: object = None
) -> tuple[Tensor | None, ...]:
    plan = trace.outline()
    # The interpreter writes every argument back, which would count as a change to the caller's tensors.
    buffers: list[Any] = [None if tensor is None else aligned(tensor.data) for tensor in tensors]
    for index in plan["copies"]:
        buffers[index] = buffers[index].clone(memory_format=torch.contiguous_format)
    for view in plan["buffers"]:
        fresh = None if view is None else torch.empty_strided(view.shape, view.stride, dtype=getattr(torch, view.dtype))
        buffers.append(None if fresh is None else fresh.fill_(torch.nan if fresh.is_floating_point() else -1))

    def materialise(value: Any) -> Any:
        if isinstance(value, View):
            return window(_viewed_as(buffers[value.buffer], getattr(torch, value.dtype)), value)
        if isinstance(value, Tiles):
            return TensorDescriptor.from_tensor(materialise(value.view), list(value.block))
        if isinstance(value, tuple):
            return tuple(map(materialise, value))
        return numbers[value.index] if isinstance(value, Number) else value

    for step in trace.steps:
        if isinstance(step, Product):
            a, b, out, accumulate = materialise(step)
            product = out.new_empty(out.shape, dtype=torch.float32)
            torch.mm(a.float(), b.float(), out=product)  # with `out`, autocast leaves it alone
            out.copy_(out + product if accumulate else product)
        else:
            assert isinstance(step, TritonProgram)
            vars(sys.modules[step.function.fn.__module__])["range"] = _range
            step.function[step.grid](**{name: materialise(value) for name, value in step.args.items()})
    for index in plan["updates"]:
        if (tensor := tensors[index]) is not None:
            tensor.data.copy_(buffers[index])
    outputs = buffers[plan["inputs"] : plan["inputs"] + plan["outputs"]]
    return tuple(None if output is None else output.data for output in outputs)  # at version 0, as on a GPU
