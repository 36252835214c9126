"""Remembers what was decided for a call, so that the next one like it costs about a microsecond."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._compat import modes_active, tensor_guard
from ..plans.plan import picker

MAX_KEYS = 512  # each new sequence length is one, and its plan takes about 20 KB
MAX_RECENT = 8

PLAIN = (torch.Tensor, torch.nn.Parameter)
_tables: list[OrderedDict[Any, Any]] = []


def table() -> OrderedDict[Any, Any]:
    """A table that `forget` empties."""
    _tables.append(OrderedDict())
    return _tables[-1]


def forget() -> None:
    for each in _tables:
        each.clear()


def put(table: OrderedDict[Any, Any], key: Any, value: Any) -> Any:
    """The oldest entry makes room."""
    table[key] = value
    if len(table) > MAX_KEYS:
        table.popitem(last=False)
    return value


def signature(tensors: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that a route depends on in these tensors, or None unless each is plain, strided and has storage."""
    if not all(t is None or type(t) in PLAIN for t in tensors):
        return None
    try:
        return tuple(
            None
            if t is None
            else (t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg(), t.data_ptr() == 0)
            for t in tensors
        )
    except RuntimeError:
        return None


def guard(tensors: Sequence[Any]) -> tuple[Any, Any]:
    """`check(*present(others))` holds for plain tensors of the same signature, with None in the same places.

    These are torch.compile's tensor guards: one C call, where reading a signature from Python costs as much as a
    kernel launch. They cover the thread's dispatch state too, so a guard from plain eager mode fails under
    torch.func or a tracer. On autograd's threads they miss dispatch modes, so ask `modes_active` first.
    """
    places = [index for index, tensor in enumerate(tensors) if tensor is not None]
    firsts = sorted({id(tensors[index]): index for index in reversed(places)}.values())
    present = picker(firsts)
    check = tensor_guard(present(tensors))
    if len(firsts) == len(places):
        return check, present
    # One guard refuses to see a tensor twice, so the repeats get another.
    check_rest, rest = guard([None if index in firsts else tensor for index, tensor in enumerate(tensors)])
    return lambda *others: check(*present(others)) and check_rest(*rest(others)), tuple


class Memo:
    """Values by options and signature. The latest are also found through guards, which is faster."""

    def __init__(self) -> None:
        self.values, self._recent = table(), table()

    def recent(self, options: Any, tensors: Sequence[Any]) -> Any:
        if modes_active():
            return None
        try:
            entries = self._recent[(options, getattr(tensors[0], "shape", None), *map(type, tensors))]
        except (KeyError, TypeError, RuntimeError):  # the last two: not a plain tensor
            return None
        for check, present, value in entries:
            if check(*present(tensors)):
                return value
        return None

    def get(self, options: Any, tensors: Sequence[Any], make: Callable[[], Any]) -> Any:
        """The value, made first if need be. None for tensors that have no signature."""
        if (layouts := signature(tensors)) is None:
            return None
        if (value := self.values.get((options, layouts))) is None:
            value = put(self.values, (options, layouts), make())
        key = (options, getattr(tensors[0], "shape", None), *map(type, tensors))
        put(self._recent, key, [(*guard(tensors), value), *self._recent.get(key, [])][:MAX_RECENT])
        return value
