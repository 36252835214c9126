"""Tensors whose values are made when they are first read."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._compat import no_torch_function


class LazyTensor(Tensor):
    """A subclass makes its values in `__torch_dispatch__`. This serves the methods that read memory without an op."""

    __torch_function__ = no_torch_function

    def plain(self) -> Tensor:
        """An ordinary tensor on the values' memory, whose gradient goes to this one."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def _on_plain(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.plain(), name)(*args, **kwargs)


for _name in ("data_ptr", "untyped_storage", "numpy", "tolist", "__dlpack__", "__deepcopy__", "__repr__"):
    setattr(LazyTensor, _name, _on_plain(_name))
