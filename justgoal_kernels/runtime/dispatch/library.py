"""The `torch.library` ops, which torch.compile, export and dispatch modes see.

`justgoal::<op>` is a composite that picks between torch and `justgoal::<op>_forward`, whose autograd formula calls
`justgoal::<op>_backward`. Each ends in a `strict` flag, which is how `strict()` reaches a compiled graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..specs.definition import Op, Spec, Varying, VaryingInt
from .autograd import IndexMap, Run

_library = torch.library.Library("justgoal", "FRAGMENT")
_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt", float: "float", bool: "bool"}
_SCHEMA_TYPES |= {Varying: "float", VaryingInt: "SymInt"}


def _define(name: str, spec: Spec, returns: str) -> Any:
    types = {field: _SCHEMA_TYPES[kind] for field, kind in spec.types.items()}
    types |= {field: f"Tensor(a{index}!)" for index, field in enumerate(spec.updates)}
    arguments = ", ".join(f"{kind} {field}" for field, kind in types.items())
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    _library.define(f"{name}({arguments}, bool strict) -> {returns}", tags=tags)
    return getattr(torch.ops.justgoal, name).default


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    """A library op with one output returns it bare, and one with none returns None."""
    if outputs is None:
        return ()
    return tuple(outputs) if isinstance(outputs, (tuple, list)) else (outputs,)


def _as_returned(outputs: Sequence[Any]) -> Any:
    return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)


def define_spec(op: Op, spec: Spec, run: Run) -> Any:
    name = f"{op.name}_{spec.name}"
    overload = _define(name, spec, "(" + ", ".join(f"Tensor {output}" for output in spec.outputs) + ")")
    count = len(spec.tensors)
    _library.impl(
        name, lambda *args: _as_returned(run(args[:count], args[count:-1], args[-1])), "CompositeExplicitAutograd"
    )
    torch.library.register_fake(
        overload, lambda *args: _as_returned(spec.allocate(spec.inputs(*args[:-1]))), lib=_library
    )
    return overload


def define_autograd(op: Op, forward: Any, index_map: IndexMap) -> None:
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        output = as_tuple(output)
        tensors, ctx.scalars = op.forward.split(inputs[:-1])[0], op.forward.options(inputs[:-1])
        ctx.strict = inputs[-1]
        ctx.needs = [tensor is not None and tensor.requires_grad for tensor in tensors]
        ctx.save_for_backward(*index_map.saved((*tensors, *output)))
        ctx.mark_non_differentiable(*(each for each in output[op.results :] if each is not None))
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, *grads: Any) -> Any:
        if not (gradients := index_map.of_sum_alone(grads := grads[: op.results])):
            gradients = index_map.gradients(grads, ctx.saved_tensors, ctx.scalars, ctx.needs, ctx.strict)
        return *gradients, *[None] * (len(ctx.scalars) + 1)

    torch.library.register_autograd(forward, backward, setup_context=setup_context, lib=_library)


def define_composite(op: Op, decide: Callable[[Any, bool], Sequence[Tensor]]) -> Any:
    overload = _define(op.name, op.forward, "Tensor[]")
    _library.impl(
        op.name, lambda *args: list(decide(op.forward.inputs(*args[:-1]), args[-1])), "CompositeImplicitAutograd"
    )
    return overload
