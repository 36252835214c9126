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
        self.version = None
        if not torch.compiler.is_compiling():
            self.version, _unread()[id(self)] = weight._version, self

    def altered(self, dtype: torch.dtype, softcap: float | None) -> "LazyLogits":
        other = LazyLogits(self.hidden, self.weight, self.bias, self.product, dtype, softcap)
        other.version = self.version
        return other

    def _check_weight(self) -> None:
        freed = not self.weight.untyped_storage().nbytes()  # by FSDP
        if freed or self.version not in (None, self.weight._version):
            raise RuntimeError(
                "a patched model makes its training logits when they are first read, but the head's weight has since "
                f'been {"resharded" if freed else "changed"}: read them sooner, or use jg.patch(model, skip=["head"])'
            )

    def tensor(self) -> Tensor:
        if self.made is None:
            if not torch.compiler.is_compiling():
                self._check_weight()
            # As in the forward pass, whatever the reader's modes are.
            with torch.inference_mode(False), torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
                bias = None if self.bias is None else self.bias.to(self.product)
                logits = F.linear(self.hidden.to(self.product), self.weight.to(self.product), bias)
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


def _trains(weight: Tensor) -> bool:
    return weight.is_leaf and weight.grad is not None


def _keep_weights(*_: Any) -> None:
    """Logits that are still held when an optimizer steps get a copy of the head, which is far smaller than they are."""
    if torch.compiler.is_compiling():
        return
    for key, logits in list(_unread().items()):
        if logits.made is None and _trains(logits.weight) and logits.version == logits.weight._version:
            with torch.enable_grad():
                logits.weight = logits.weight.clone()
                logits.bias = None if logits.bias is None else logits.bias.clone()
            logits.version = None
            del _unread()[key]


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.tensor(), name)(*args)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "matmul")
_OTHERS = ("getitem", "setitem", "iter", "len", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")
for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHERS):
    setattr(LazyLogits, f"__{_name}__", _forwarded(f"__{_name}__"))
