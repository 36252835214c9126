"""One call of an op as plain data: sizes, strides, dtypes and options, but no values."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from .definition import OPS, Op, Spec
from .errors import UsageError
from .fingerprint import digest
from .plan import dtype_name
from .target import TARGETS
from .trace import Trace

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


class Shape(TypedDict):
    op: str
    inputs: dict[str, Any]  # the forward's, but for absent tensors and varying numbers
    gradients: list[str]  # the inputs that need one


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


def fields(where: str, record: Any, required: Sequence[str], optional: Sequence[str] = ()) -> Mapping[str, Any]:
    """The record, if it is an object with these keys and no others."""
    if not isinstance(record, dict):
        raise UsageError(f"{where} should be an object, not {_shown(record)}")
    if unknown := [key for key in record if key not in (*required, *optional)]:
        raise UsageError(f"{where} has the unknown key {unknown[0]!r}; it takes {', '.join([*required, *optional])}")
    if missing := [key for key in required if record.get(key) is None]:
        raise UsageError(f"{where} lacks {', '.join(missing)}")
    return record


def _shown(value: Any) -> str:
    return json.dumps(value)[:60]


def whole(where: str, value: Any, least: int = -(2**63)) -> int:
    if type(value) not in (int, float) or not abs(value) <= 2**63 or value != int(value):
        raise UsageError(f"{where} should be a whole number, not {_shown(value)}")
    if value < least:
        raise UsageError(f"{where} should be at least {least}, not {value}")
    return int(value)


def listed(where: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise UsageError(f"{where} should be a list, not {_shown(value)}")
    return value


def _overlaps(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 0
    for step, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and 0 < step <= reach:
            return True
        reach += (size - 1) * step
    return False


def _tensor(where: str, record: Any) -> Tensor:
    record = fields(where, record, ("dtype", "shape"), ("strides",))
    if (dtype := _DTYPES.get(str(record["dtype"]).strip().lower().removeprefix("torch."))) is None:
        raise UsageError(f"{where} has the dtype {_shown(record['dtype'])}; name one of torch's, such as bfloat16")
    sizes = [whole(f"each size of {where}", size, 1) for size in listed(f"the shape of {where}", record["shape"])]
    if record.get("strides") is None:
        return torch.empty(sizes, dtype=dtype, device="meta")
    steps = [whole(f"each stride of {where}", n, 0) for n in listed(f"the strides of {where}", record["strides"])]
    if len(steps) != len(sizes) or _overlaps(sizes, steps):
        raise UsageError(f"{where} has strides {steps}, which do not fit its shape {sizes}; mend or remove them")
    return torch.empty_strided(sizes, steps, dtype=dtype, device="meta")


def _value(spec: Spec, name: str, value: Any) -> Any:
    kind = spec.types[name]
    if name in spec.varying:
        return 0.0
    if name in spec.lists:
        if not listed(name, value):
            raise UsageError(f"{name} holds no tensor")
        return [_tensor(f"{name}[{index}]", each) for index, each in enumerate(value)]
    if name in spec.tensors:
        return None if value is None else _tensor(name, value)
    if kind is int:
        return whole(name, value)
    if type(value) not in ((bool,) if kind is bool else (int, float)) or math.isnan(value):
        raise UsageError(f"{name} should be {'true or false' if kind is bool else 'a number'}, not {_shown(value)}")
    return kind(value)


def inputs_of(shape: Mapping[str, Any]) -> Any:
    """The forward's inputs, with meta tensors."""
    if not isinstance(shape["op"], str) or shape["op"] not in OPS:
        raise UsageError(f"unknown op {_shown(shape['op'])}; the ops are {', '.join(OPS)}")
    spec = OPS[shape["op"]].forward
    optional = [name for name in spec.tensors if spec.types[name] == Tensor | None]
    required = [name for name in (*spec.tensors, *spec.scalars) if name not in optional]
    values = fields("inputs", shape["inputs"], required, optional)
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
