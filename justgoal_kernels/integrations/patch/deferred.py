"""A tensor of known shape whose values come from a function, which runs only if an op reads them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ...runtime.dispatch.routing import UNWRAPPERS
from .lazy import LazyTensor

aten = torch.ops.aten


class Values:
    """Made at most once, for a tensor and its aliases."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.make: Callable[[], Tensor] | None = make
        self._made: Any = None

    def get(self) -> Tensor:
        if self.make is not None:
            self._made, self.make = self.make(), None
        return self._made


def _converted(make: Callable[[], Tensor], dtype: torch.dtype) -> Tensor:
    return make().to(dtype)


class Deferred(LazyTensor):
    """It has no memory until an op reads it. From then on it is an ordinary tensor, in place and through views too."""

    pending: Values | None  # None once it has memory

    def __init_subclass__(cls) -> None:
        UNWRAPPERS[cls.__name__] = _on_values

    @staticmethod
    def __new__(cls, values: Values, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        tensor = _compat.make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.pending = values
        return tensor

    @property
    def is_made(self) -> bool:
        return self.pending is None or self.pending.make is None

    def give_memory(self) -> None:
        if self.pending is not None:
            with torch.no_grad():
                values = self.pending.get()
            with _compat.no_dispatch(), _compat.below_version_counters():
                aten.set_.source_Storage_storage_offset(self, values.untyped_storage(), 0, self.shape, self.stride())
            self.pending = None

    def plain(self) -> Tensor:
        return aten.alias(self)

    def unread_copy(self, func: Any, options: dict[str, Any]) -> "Deferred | None":
        """DDP clones a model's outputs, and accelerate widens them."""
        if self.pending is None or self.pending.make is None:
            return None
        if func is aten.detach.default:
            return Deferred(self.pending, self.shape, self.dtype, self.device)
        same = {"device": self.device, "layout": torch.strided, "memory_format": torch.preserve_format}
        if func in (aten.clone.default, _compat.to_copy):
            if all(name == "dtype" or not value or same.get(name) == value for name, value in options.items()):
                dtype = options.get("dtype") or self.dtype
                values = Values(functools.partial(_converted, self.pending.make, dtype))
                return Deferred(values, self.shape, dtype, self.device)
        return None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if len(args) == 1 and isinstance(args[0], Deferred) and (copy := args[0].unread_copy(func, kwargs)) is not None:
            return copy
        if not all(issubclass(each, Deferred) for each in types):
            return NotImplemented
        _compat.tree_map_only(Deferred, Deferred.give_memory, (args, kwargs))
        with _compat.no_dispatch():
            return func(*args, **kwargs)


# Dynamo breaks its graph at their ops, and would then compile the code above. They stay opaque to it, or a compiled
# function that only passes them on would make their values.
_compat.hide_from_dynamo(Deferred.__torch_dispatch__.__code__)


def _on_values(dispatcher: Any, args: Any) -> Any:
    """Our own ops run their kernels on them."""
    tensors, scalars = dispatcher.op.forward.split(args)
    return dispatcher(tuple(each.plain() if isinstance(each, LazyTensor) else each for each in tensors), scalars)


UNWRAPPERS[Deferred.__name__] = _on_values
