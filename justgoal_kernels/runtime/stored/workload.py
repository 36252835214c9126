"""Workload files: `record` writes the calls that a program makes, and regeneration reads them."""

import contextlib
import dataclasses
import json
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
from typing_extensions import NotRequired, TypedDict

from ..dispatch import memo, routing
from ..dispatch.modes import observed, state
from ..errors import UsageError
from ..specs.definition import OPS, Op
from . import records
from .files import write_atomically
from .records import CLOSED, Count
from .shapes import Shape, inputs_of, shape_of, signature

FORMAT = 1


@dataclasses.dataclass
class Call:
    shape: Shape
    count: int = 0
    backward: int = 0  # how many of them need gradients


class _StoredShape(TypedDict):
    op: str
    inputs: dict[str, Any]
    gradients: NotRequired[list[str] | None]


class _StoredCall(_StoredShape):
    count: NotRequired[Count]
    backward: NotRequired[Count]


class _File(TypedDict):
    format: int
    calls: list[Any]  # checked one by one, so that an error has the call's number


def checked_shape(record: Any) -> Shape:
    """A valid call, in the form that `record` writes."""
    record = records.check(record, Annotated[_StoredShape, CLOSED])
    try:
        args, op = inputs_of(record), OPS[record["op"]]
        routing.validate(op, args)
    except (TypeError, ValueError, IndexError, RuntimeError, OverflowError) as error:
        raise UsageError(str(error).partition("\n")[0]) from None
    present = [name for name in op.forward.tensors if op.backward and getattr(args, name) is not None]
    known = [name for name in present if getattr(args, name).is_floating_point() or getattr(args, name).is_complex()]
    gradients = record.get("gradients") or []
    if unknown := [name for name in gradients if name not in known]:
        raise UsageError(f"gradients names {unknown[0]!r}, but this call can have {', '.join(known) or 'none'}")
    return shape_of(op, args, gradients)


def _call(record: Any) -> Call:
    record = records.check(record, Annotated[_StoredCall, CLOSED])
    shape = checked_shape({key: value for key, value in record.items() if key in Shape.__annotations__})
    count = record.get("count", 1)
    backward = record.get("backward", count if shape["gradients"] else 0)
    if backward > count or (backward and not shape["gradients"]):
        cause = f"count is only {count}" if backward > count else "gradients names no input"
        raise UsageError(f"backward is {backward}, but {cause}")
    return Call(shape if backward else Shape(op=shape["op"], inputs=shape["inputs"], gradients=[]), count, backward)


def _merged(calls: Iterable[Call]) -> list[Call]:
    """Calls that look alike to a kernel are one. So is a forward that also runs without gradients."""
    found: dict[tuple[str, Any], list[Call]] = {}
    for call in sorted(calls, key=lambda call: not call.backward):
        op, args = OPS[call.shape["op"]], inputs_of(call.shape)
        seen = signature(op, op.forward, args) if op.classify(args) in op.classes else repr(call.shape)
        alike = found.setdefault((op.name, seen), [])
        same = next((each for each in alike if call.shape["gradients"] in ([], each.shape["gradients"])), None)
        if same is None:
            alike.append(same := Call(call.shape))
        same.count += call.count
        same.backward += call.backward
    return [call for alike in found.values() for call in alike if call.count]


def read(path: Path) -> list[Call]:
    kind: Any = Annotated[_File, CLOSED]
    calls = []
    for number, each in enumerate(records.read(path, kind, FORMAT)["calls"], 1):
        try:
            calls.append(_call(each))
        except UsageError as error:
            raise UsageError(f"{path}, call {number}: {error}") from None
    if not (calls := _merged(calls)):
        raise UsageError(f"{path} holds no calls")
    return calls


def write(path: Path, calls: Iterable[Call]) -> None:
    """One call a line, so that a line can be deleted or copied."""
    records = ({"op": c.shape["op"], "count": c.count, "backward": c.backward, **c.shape} for c in calls)
    lines = ",\n".join(f"    {json.dumps(record)}" for record in records)
    write_atomically(path, f'{{\n  "format": {FORMAT},\n  "calls": [\n{lines}\n  ]\n}}\n'.encode())


def _observed_shape(op: Op, args: Any) -> Shape | None:
    """None for a call that no kernel could ever see, or that is invalid: the op itself will say why."""
    if memo.signature(op.forward.split(args)[0]) is None or routing.transforming():
        return None
    training = op.backward is not None and torch.is_grad_enabled()
    needs = [name for name in op.forward.tensors if training and getattr(getattr(args, name), "requires_grad", False)]
    try:
        return shape_of(op, args, needs)
    except (TypeError, ValueError):
        return None


def _readable(calls: Iterable[Call]) -> Iterator[Call]:
    """Leaves out invalid calls, and those with empty or overlapping tensors."""
    for call in calls:
        with contextlib.suppress(UsageError):
            yield dataclasses.replace(call, shape=checked_shape(call.shape))


def _require_writable(path: Path) -> None:
    if path.is_dir():
        raise UsageError(f"cannot record to {path}, which is a folder")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(f"cannot record to {path}: {error.strerror}") from None


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes the shapes of this thread's calls to `path`, for `jg-agent regenerate --workload`. No values are read.

    Compiled functions run eagerly inside the block. If it raises or makes no call, the file is left as it was.
    """
    file, outer = Path(path).expanduser().absolute(), state.observer
    _require_writable(file)
    calls: dict[str, Call] = {}

    def observe(op: Op, args: Any) -> None:
        if outer:
            outer(op, args)
        if shape := _observed_shape(op, args):
            call = calls.setdefault(repr(shape), Call(shape))
            call.count += 1
            call.backward += bool(shape["gradients"])

    with torch.compiler.set_stance("force_eager"), observed(observe):
        yield
    if found := _merged(_readable(calls.values())):
        write(file, found)
    else:
        warnings.warn(f"{file} was not written, since this thread called no op of justgoal_kernels", stacklevel=3)
