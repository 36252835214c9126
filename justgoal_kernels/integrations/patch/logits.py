"""The logits of a training step, which the fused loss does not need. They are made only if somebody reads them."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only


class _Earlier(torch.autograd.Function):
    """A parameter's earlier value, whose gradient goes to the parameter."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, value: Tensor) -> Tensor:
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def _is_freed(weight: Tensor) -> bool:
    """By FSDP."""
    return not weight.untyped_storage().nbytes()


class LazyLogits:
    """Acts as the tensor `self.tensor()` in torch's functions, methods and operators.

    It is no subclass of Tensor, because DDP clones every tensor in a model's output.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        product: torch.dtype,
        dtype: torch.dtype,
        softcap: float | None,
    ) -> None:
        self.hidden, self.weight, self.bias, self.softcap = hidden, weight, bias, softcap
        self.product, self.dtype = product, dtype
        self.made: Tensor | None = None
        self.copies: list[Tensor | None] | None = None  # of the weight and the bias, as they were in the forward pass
        self.versions: list[int] = []
        if torch.compiler.is_compiling():  # which builds this object again unseen, so nothing can watch the head
            self.keep_head()
        else:
            self.versions, _unread()[id(self)] = self._versions(), self

    def altered(self, dtype: torch.dtype, softcap: float | None) -> "LazyLogits":
        other = LazyLogits(self.hidden, self.weight, self.bias, self.product, dtype, softcap)
        if not torch.compiler.is_compiling():
            other.copies, other.versions = self.copies, self.versions
        return other

    def _versions(self) -> list[int]:
        return [each._version for each in (self.weight, self.bias) if each is not None]

    def keep_head(self) -> None:
        self.copies = [None if each is None else each.detach().clone() for each in (self.weight, self.bias)]

    def _head(self) -> list[Any]:
        """The weight and the bias."""
        head = [self.weight, self.bias]
        if torch.compiler.is_compiling():
            return head
        if self.copies is not None:
            return [
                None if now is None else _Earlier.apply(now, old) for now, old in zip(head, self.copies, strict=True)
            ]
        if (freed := _is_freed(self.weight)) or self.versions != self._versions():
            raise RuntimeError(
                "a patched model makes its training logits when they are first read, but the head's weight has since "
                f'been {"resharded" if freed else "changed"}: read them sooner, or use jg.patch(model, skip=["head"])'
            )
        return head

    def tensor(self) -> Tensor:
        if self.made is None:
            # As in the forward pass, whatever the reader's modes are.
            with torch.inference_mode(False), torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
                logits = F.linear(*(t.to(self.product) for t in (self.hidden, *self._head()) if t is not None))
                logits = logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap
                self.made = logits.to(self.dtype)
        return self.made

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.weight.shape[0]))

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def float(self) -> Any:
        """Still lazy, because accelerate calls this on all outputs under mixed precision."""
        return self.altered(torch.float32, self.softcap) if self.made is None else self.made.float()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"logits have no attribute {name!r}")
        return getattr(self.tensor(), name)

    def __repr__(self) -> str:
        return f"LazyLogits(shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


@functools.cache
def _unread() -> "weakref.WeakValueDictionary[int, LazyLogits]":
    register_optimizer_step_pre_hook(_keep_weights)
    return weakref.WeakValueDictionary()


def _trains(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.is_leaf and parameter.grad is not None


def _keep_weights(*_: Any) -> None:
    """Logits that are still held when an optimizer steps get a copy of the head, which is far smaller than they are."""
    if torch.compiler.is_compiling():
        return
    for key, logits in list(_unread().items()):
        unread = logits.made is None and logits.copies is None and not _is_freed(logits.weight)
        if unread and any(map(_trains, (logits.weight, logits.bias))) and logits.versions == logits._versions():
            logits.keep_head()
            del _unread()[key]


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.tensor(), name)(*args)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "matmul")
_OTHERS = ("getitem", "setitem", "iter", "len", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")
for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHERS):
    setattr(LazyLogits, f"__{_name}__", _forwarded(f"__{_name}__"))
