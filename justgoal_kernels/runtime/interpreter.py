"""Runs a trace on the CPU in Triton's interpreter (TRITON_INTERPRET=1), in float32 and float16."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .definition import Tensors
from .plan import Tiles, View, aligned
from .trace import Trace
from .triton_backend import TritonProgram


def _materialise(value: Any, buffers: Sequence[Any]) -> Any:
    if isinstance(value, View):
        buffer = buffers[value.buffer].detach()
        return buffer.as_strided(value.shape, value.stride, buffer.storage_offset() + value.offset)
    if isinstance(value, Tiles):
        return TensorDescriptor.from_tensor(_materialise(value.view, buffers), list(value.block))
    if isinstance(value, tuple):
        return tuple(_materialise(item, buffers) for item in value)
    return value


def interpret(trace: Trace, tensors: Tensors) -> tuple[Tensor | None, ...]:
    plan = trace.outline()
    # The interpreter writes every argument back, which would count as a change to the caller's tensors.
    buffers: list[Any] = [None if tensor is None else aligned(tensor.data) for tensor in tensors]
    for index in plan["copies"]:
        buffers[index] = buffers[index].clone(memory_format=torch.contiguous_format)
    for view in plan["buffers"]:
        fresh = None if view is None else torch.empty_strided(view.shape, view.stride, dtype=getattr(torch, view.dtype))
        buffers.append(None if fresh is None else fresh.fill_(torch.nan if fresh.is_floating_point() else -1))
    for program in trace.programs:
        assert isinstance(program, TritonProgram)
        program.function[program.grid](**{name: _materialise(value, buffers) for name, value in program.args.items()})
    return tuple(buffers[plan["inputs"] : plan["inputs"] + plan["outputs"]])
