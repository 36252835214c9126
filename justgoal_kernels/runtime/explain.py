"""`explain`: what a call would run, without running it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import selection
from .definition import find_op
from .dispatch import Dispatcher, Explaining
from .modes import state
from .trace import stand_ins


@dataclass(frozen=True)
class Explanation:
    op: str
    forward: str | None  # the kernel's path in its tree; None means torch
    backward: str | None
    reason: str | None  # why a direction goes to torch

    def __str__(self) -> str:
        if self.forward is None:
            return f"{self.op}: torch, because {self.reason}"
        return f"{self.op}: forward {self.forward}, backward {self.backward or f'torch, because {self.reason}'}"


def explain_inputs(dispatcher: Dispatcher, args: Any, device: torch.device | None = None) -> Explanation:
    """`device` stands for that of meta tensors."""
    op, device = dispatcher.op, device or args[0].device
    dispatcher.validate(args)
    forward = dispatcher.choose(args, state.strict, device)
    if forward.kernel is None:
        return Explanation(op.name, None, None, forward.reason)
    meta = stand_ins(args)
    outputs = op.forward.allocate(meta)
    needs = [t is not None and t.requires_grad for t in op.forward.split(args)[0]]
    later = dispatcher.wiring.inputs(meta, outputs, outputs[: op.results], needs if any(needs) else None)
    backward = selection.choose(op, op.backward, later, device, state.strict)
    label = backward.kernel.label if backward.kernel else None
    return Explanation(op.name, forward.kernel.label, label, backward.reason or None)


def explain(op: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which kernels `op(*args, **kwargs)` would run, forward and backward, or why it would fall back to torch."""
    function = find_op(op).functions[op] if isinstance(op, str) else op
    before, state.explaining = state.explaining, True
    try:
        function(*args, **kwargs)
    except Explaining as call:
        dispatcher, inputs = call.args
    else:
        raise TypeError(f"op must be one of this library's ops, such as jg.rms_norm, not {op!r}")
    finally:
        state.explaining = before
    return explain_inputs(dispatcher, inputs)
