"""The logits of a training step, which the fused loss does not need. They are a Tensor that is made when it is read."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _compat
from ...runtime.routing import UNWRAPPERS
from .lazy import LazyTensor

aten = torch.ops.aten


class Projection(NamedTuple):
    """A head's product, not yet made, and the cap after it. `dtype` is the product's, which autocast may choose."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    softcap: float | None = None

    def compute(self) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            logits = F.linear(*(each.to(self.dtype) for each in self[:3] if each is not None))
            return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


class _Values:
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


class LazyLogits(LazyTensor):
    """It has no memory until an op reads it. From then on it is an ordinary tensor, in place and through views too."""

    pending: _Values | None  # None once it has memory

    @staticmethod
    def __new__(cls, values: _Values, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "LazyLogits":
        logits = _compat.make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        logits.pending = values
        return logits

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

    def unread_copy(self, func: Any, options: dict[str, Any]) -> "LazyLogits | None":
        """DDP clones a model's outputs, and accelerate widens them."""
        if self.pending is None or self.pending.make is None:
            return None
        if func is aten.detach.default:
            return LazyLogits(self.pending, self.shape, self.dtype, self.device)
        same = {"device": self.device, "layout": torch.strided, "memory_format": torch.preserve_format}
        if func in (aten.clone.default, _compat.to_copy):
            if all(name == "dtype" or not value or same.get(name) == value for name, value in options.items()):
                dtype = options.get("dtype") or self.dtype
                values = _Values(functools.partial(_converted, self.pending.make, dtype))
                return LazyLogits(values, self.shape, dtype, self.device)
        return None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if len(args) == 1 and isinstance(args[0], cls) and (copy := args[0].unread_copy(func, kwargs)) is not None:
            return copy
        if not all(issubclass(each, cls) for each in types):
            return NotImplemented
        _compat.tree_map_only(cls, cls.give_memory, (args, kwargs))
        with _compat.no_dispatch():
            return func(*args, **kwargs)


class _Head(torch.autograd.Function):
    """The values come from copies, since nothing can tell when a weight is about to change: `.data` leaves no trace."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.settings = dtype, _ = settings
        copies: Any = [None if each is None else each.detach().to(dtype, copy=True) for each in (hidden, weight, bias)]
        values = _Values(Projection(*copies, *settings).compute)
        return LazyLogits(values, (*hidden.shape[:-1], weight.shape[0]), dtype, hidden.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * 5
        (hidden, weight, bias), (dtype, softcap) = ctx.saved_tensors, ctx.settings
        if softcap is not None:
            grad = grad * (1 - (Projection(hidden, weight, bias, dtype, softcap).compute() / softcap).square())
        rows, (for_hidden, for_weight, for_bias, *_) = grad.reshape(-1, weight.shape[0]), ctx.needs_input_grad
        return (
            grad @ weight.to(dtype) if for_hidden else None,
            rows.t() @ hidden.reshape(-1, weight.shape[1]).to(dtype) if for_weight else None,
            rows.sum(0) if for_bias else None,
            None,
            None,
        )


def lazy_logits(projection: Projection) -> Tensor:
    return _Head.apply(*projection)


def _on_values(dispatcher: Any, args: Any) -> Any:
    """Our own ops run their kernels on them."""
    tensors, scalars = dispatcher.op.forward.split(args)
    return dispatcher(tuple(each.plain() if isinstance(each, LazyTensor) else each for each in tensors), scalars)


UNWRAPPERS[LazyLogits.__name__] = _on_values
