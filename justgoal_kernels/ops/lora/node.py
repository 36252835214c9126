"""Adapted projections of one input, such as q, k and v, as one autograd node."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import any_autocast, bare_apply, jit_tracing
from ...runtime.dispatch.routing import transforming
from ...runtime.dispatch.storage import require_storage
from . import gemms
from .gemms import Down, Stack
from .operands import Projection, Quantised


def is_eager() -> bool:
    """Whether `project` may run: no compiler, tracer or torch.func is at work."""
    return not (torch.compiler.is_compiling() or transforming() or jit_tracing())


def _stacks(projections: Sequence[Projection], shape: Sequence[int]) -> list[Stack]:
    found: dict[Any, Any] = {}
    for owner, projection in enumerate(projections):
        for a, b, scale, keep in projection.adapters:
            if (key := (scale, a.dtype, b.dtype, id(keep))) not in found:
                found[key] = Stack([], [], [], scale, None if keep is None else keep.reshape(shape))
            stack = found[key]
            stack.owners.append(owner)
            stack.a.append(a)
            stack.b.append(b)
    return list(found.values())


class _Call(NamedTuple):
    projections: Sequence[Projection]
    stacks: Sequence[Stack]
    outputs: Sequence[Tensor]  # [tokens, N], not yet filled
    downs: Sequence[Down]
    heads: Sequence[int] | None


class _Projections(torch.autograd.Function):
    """Takes x, each weight, each bias, and each stack's factors. Its forward computes nothing: see `project`.

    The hidden values are results too, since a second derivative reaches x and A through them.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, *parameters: Any) -> Any:
        count, needs = len(call.projections), ctx.needs_input_grad
        reads_x, kept = any(needs[2 : 2 + count]), []
        for stack, down in zip(call.stacks, call.downs, strict=True):
            reads_x = reads_x or any([a.requires_grad for a in stack.a])
            kept += [stack.keep, down.hidden if any([b.requires_grad for b in stack.b]) else None, down.a, *down.b]
        ctx.save_for_backward(x if reads_x else None, *(parameters[:count] if needs[1] else [None] * count), *kept)
        ctx.shape, ctx.heads = x.shape, call.heads
        ctx.stacks = [stack[:-1] for stack in call.stacks]  # without the masks; the values come from the saved casts
        ctx.quantised = [each.weight if isinstance(each.weight, Quantised) else None for each in call.projections]
        ctx.set_materialize_grads(False)
        # Autograd would forbid the caller to change a view in place.
        outputs = [output.view(*x.shape[:-1], -1) for output in call.outputs]
        if call.heads is not None:
            outputs = [output.view(call.heads).transpose(1, 2) for output in outputs]
        return *[output.detach() for output in outputs], *[down.hidden for down in call.downs]

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        first = next((grad for grad in incoming if grad is not None), None)
        if first is None:
            return (None,) * len(ctx.needs_input_grad)
        if any_autocast() and torch.is_autocast_enabled(first.device.type):
            with torch.autocast(first.device.type, enabled=False):
                return _Projections.backward(ctx, *incoming)
        count, needs, shape = len(ctx.quantised), ctx.needs_input_grad, ctx.shape
        tensors = ctx.saved_tensors
        require_storage(itertools.repeat("a tensor that lora_linear saved"), tensors)
        saved, tokens = iter(tensors), shape[:-1].numel()
        x, *weights = itertools.islice(saved, 1 + count)
        x = None if x is None else x.reshape(tokens, -1)
        stacks, downs = [], []
        for owners, a, b, scale in ctx.stacks:
            keep, hidden, stacked, *casts = itertools.islice(saved, 3 + len(owners))
            stacks.append(Stack(owners, a, b, scale, keep))
            downs.append(Down(hidden, stacked, casts))
        grads: list[Any] = list(incoming[:count])
        for_bases: list[Tensor | None] = [None] * (2 * count)
        for index, grad in enumerate(grads):
            if grad is not None:
                grad = grads[index] = (grad if ctx.heads is None else grad.transpose(1, 2)).reshape(tokens, -1)
                for_bases[index] = grad.t().mm(x) if needs[2 + index] else None
                for_bases[count + index] = grad.sum(0) if needs[2 + count + index] else None
        grad_x = first.new_empty((tokens, shape[-1])) if needs[1] else None
        weights = [quantised or weight for quantised, weight in zip(ctx.quantised, weights, strict=True)]
        for_adapters = gemms.backward(grad_x, x, weights, stacks, downs, grads, incoming[count:])
        return None, None if grad_x is None else grad_x.view(shape), *for_bases, *for_adapters


_apply = bare_apply(_Projections)


def project(x: Tensor, projections: Sequence[Projection], heads: Sequence[int] | None = None) -> Sequence[Tensor]:
    """Each projection of x, or with a shape in `heads`, its `.view(heads).transpose(1, 2)`. No operand is empty.

    The node is made before its results are. Checkpointing stops a recomputation at the last tensor that is saved, so
    it never repeats the wide GEMMs that end its function. Autocast leaves these GEMMs alone, as they work in place.
    """
    weights, biases = [each.weight for each in projections], [each.bias for each in projections]
    with torch.no_grad():
        rows = x.reshape(-1, x.shape[-1])
        stacks = _stacks(projections, rows.shape)
        downs = [gemms.down(rows, stack) for stack in stacks]
    outputs = [rows.new_empty((rows.shape[0], weight.shape[0])) for weight in weights]
    results = _apply(
        _Call(projections, stacks, outputs, downs, heads),
        x,
        *[None if isinstance(weight, Quantised) else weight for weight in weights],
        *biases,
        *[factor for stack in stacks for factor in (*stack.a, *stack.b)],
    )
    with torch.no_grad():
        gemms.up(outputs, rows, weights, biases, stacks, downs)
    return results[: len(outputs)]
