"""One call of an op as plain data: sizes, strides, dtypes and options, but no values."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor
from typing_extensions import NotRequired, TypedDict

from ..errors import UsageError
from ..plans.plan import dtype_name
from ..plans.target import TARGETS
from ..plans.trace import Trace
from ..specs.definition import OPS, Op, Spec, VaryingInt
from .fingerprint import digest
from .records import CLOSED, NOT_EMPTY, Count, at_least, check

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


class Shape(TypedDict):
    op: str
    inputs: dict[str, Any]  # the forward's, but for absent tensors and varying numbers
    gradients: list[str]  # the inputs that need one


class _Layout(TypedDict):
    dtype: str
    shape: list[Annotated[int, at_least(1)]]
    strides: NotRequired[list[Count] | None]


def _layout(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_layout, value))
    layout = {"dtype": dtype_name(value.dtype), "shape": list(value.shape)}
    dense = value.stride() == torch.empty(value.shape, device="meta").stride()
    return layout if dense else layout | {"strides": list(value.stride())}


def shape_of(op: Op, args: Any, gradients: Collection[str]) -> Shape:
    spec, values = op.forward, args._asdict()
    inputs = {name: _layout(values[name]) for name in spec.tensors if values[name] is not None}
    inputs |= {name: spec.types[name](values[name]) for name in spec.scalars}
    return Shape(op=op.name, inputs=inputs, gradients=[name for name in spec.tensors if name in gradients])


def _overlaps(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 0
    for step, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and 0 < step <= reach:
            return True
        reach += (size - 1) * step
    return False


def _tensor(place: str, layout: _Layout) -> Tensor:
    if (dtype := _DTYPES.get(layout["dtype"].strip().lower().removeprefix("torch."))) is None:
        raise UsageError(f"{place} has the dtype {layout['dtype']!r:.60}; name one of torch's, such as bfloat16")
    sizes, steps = layout["shape"], layout.get("strides")
    if steps is not None and (len(steps) != len(sizes) or _overlaps(sizes, steps)):
        raise UsageError(f"{place} has strides {steps}, which do not fit its shape {sizes}; mend or remove them")
    try:
        if steps is None:
            return torch.empty(sizes, dtype=dtype, device="meta")
        return torch.empty_strided(sizes, steps, dtype=dtype, device="meta")
    except (RuntimeError, TypeError):
        raise UsageError(f"{place} is too large for a tensor") from None


@functools.cache
def _stored_inputs(op: Op) -> Any:
    """The type of a shape's `inputs`. A scalar with a default may be missing, as in a file that is older than it."""
    layout: Any = Annotated[_Layout, CLOSED]
    tensors: dict[Any, Any] = {Tensor: layout, Tensor | None: NotRequired[layout | None]}
    tensors[list[Tensor]] = Annotated[list[layout], NOT_EMPTY]
    spec = op.forward
    fields = {name: tensors.get(spec.types[name], spec.types[name]) for name in (*spec.tensors, *spec.scalars)}
    fields |= {name: Annotated[fields[name], rule] for name, rule in op.domains.items()}
    fields |= {name: NotRequired[fields[name]] for name in spec.scalars if name in spec.inputs._field_defaults}
    return Annotated[TypedDict("Inputs", fields), CLOSED]  # type: ignore[operator]


def _value(spec: Spec, name: str, value: Any) -> Any:
    if name in spec.varying:
        return 0 if spec.types[name] == VaryingInt else 0.0
    if name in spec.lists:
        return [_tensor(f"{name}[{index}]", each) for index, each in enumerate(value)]
    if name in spec.tensors:
        return None if value is None else _tensor(name, value)
    return spec.types[name](value)


def inputs_of(shape: Mapping[str, Any]) -> Any:
    """The forward's inputs, with meta tensors."""
    if (op := OPS.get(shape["op"])) is None or not op.functions:
        public = ", ".join(name for name, each in OPS.items() if each.functions)
        raise UsageError(f"unknown op {shape['op']!r:.60}; the ops are {public}")
    spec = op.forward
    values = spec.inputs._field_defaults | check(shape["inputs"], _stored_inputs(op), "inputs")
    return spec.inputs._make(_value(spec, name, values.get(name)) for name in spec.types)


def signature(op: Op, spec: Spec, args: Any) -> str:
    """A hash of all that a kernel's `launch` is given. Calls that share it get the same plan from any kernel."""

    def seen(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [seen(name, each) for each in value]
        if isinstance(value, Tensor):
            return dtype_name(value.dtype), tuple(value.shape), value.stride()
        return spec.types[name](value) if name in spec.scalars else value

    values = Trace(op, spec, args, TARGETS["sm90"]).values
    return digest(f"{name}={seen(name, value)}" for name, value in values.items() if name not in spec.varying)
