"""A causal mask as a Tensor that is built only if some code other than our attention reads it."""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from ..._compat import make_wrapper_subclass, to_copy, tree_map_only, version_of
from ..patch.lazy import LazyTensor

_PARTS = ("documents", "unpadded", "confined", "needs_keys")


class CausalMask(LazyTensor):
    """[B, 1, S, S]. Its parts are None where there is nothing to say."""

    anchor: Tensor  # [B, S, 0] in the mask's dtype, bool or additive. A compiler knows a subclass by the tensors in it.
    window: int  # keys seen before the diagonal, or -1
    documents: Tensor | None  # [B, S] ids of packed documents or chunks
    unpadded: Tensor | None  # [B, S], false at the padding
    confined: Tensor | None  # the ids with -1 at the padding, if they give the same values as `unpadded` does
    needs_keys: Tensor | None  # on the CPU, in a trace, which cannot look at the padding: whether they do not
    built: Tensor | None

    @staticmethod
    def __new__(cls, anchor: Tensor, *parts: Any) -> "CausalMask":
        batch, length, _ = anchor.shape
        return make_wrapper_subclass(cls, (batch, 1, length, length), dtype=anchor.dtype, device=anchor.device)

    def __init__(
        self,
        anchor: Tensor,
        window: int,
        documents: Tensor | None = None,
        unpadded: Tensor | None = None,
        confined: Tensor | None = None,
        needs_keys: Tensor | None = None,
    ) -> None:
        self.anchor, self.window, self.built = anchor, window, None
        self.documents, self.unpadded, self.confined, self.needs_keys = documents, unpadded, confined, needs_keys

    def _build(self) -> Tensor:
        batch, length, _ = self.anchor.shape
        seen = self.anchor.new_ones(length, length, dtype=torch.bool).tril()
        seen = (seen if self.window < 0 else seen.triu(-self.window)).expand(batch, 1, -1, -1)
        if self.unpadded is not None:
            seen = seen & self.unpadded[:, None, None, :]
        if self.documents is not None:
            seen = seen & (self.documents[:, None, :, None] == self.documents[:, None, None, :])
        if self.dtype == torch.bool:
            return seen.contiguous()
        return torch.full_like(seen, torch.finfo(self.dtype).min, dtype=self.dtype).contiguous().masked_fill(seen, 0)

    def plain(self) -> Tensor:
        if torch.compiler.is_compiling() or type(self.anchor) is not Tensor:
            return self._build()
        if self.built is None:
            self.built = self._build()
        return self.built

    def destination(self, options: dict[str, Any]) -> torch.device | None:
        """That of a copy with these options, if nothing but its device differs."""
        same = {"dtype": self.dtype, "layout": torch.strided, "memory_format": torch.preserve_format}
        others = (name for name, value in options.items() if value and value != same.get(name))
        return options.get("device") if set(others) <= {"device"} else None

    def moved(self, device: torch.device) -> "CausalMask":
        parts = (self.documents, self.unpadded, self.confined)
        documents, unpadded, confined = (None if part is None else part.to(device) for part in parts)
        return CausalMask(self.anchor.to(device), self.window, documents, unpadded, confined, self.needs_keys)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default and args[0].built is None:  # as checkpointing does
            mask = args[0]
            return CausalMask(mask.anchor, mask.window, *(getattr(mask, name) for name in _PARTS))
        if func is to_copy and args[0].built is None and (device := args[0].destination(kwargs or {})) is not None:
            return args[0].moved(device)  # as accelerate's hooks do for each layer
        args, kwargs = tree_map_only(cls, cls.plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["anchor", *(name for name in _PARTS if getattr(self, name) is not None)], self.window

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], window: int, shape: Any, strides: Any) -> "CausalMask":
        return CausalMask(parts["anchor"], window, *(parts.get(name) for name in _PARTS))


def is_described(mask: Any) -> TypeGuard[CausalMask]:
    """Whether it is a `CausalMask` whose parts still hold: nobody can have written into it."""
    if not isinstance(mask, CausalMask):
        return False
    if torch.compiler.is_compiling() or mask.built is None:
        return True
    return not mask.is_inference() and version_of(mask) == 0
