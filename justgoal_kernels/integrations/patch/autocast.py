"""Casts the operands of a fused node as autocast would, each weight once in a step.

No copy serves a later forward, since a change through `.data` leaves no trace. A copy lives as long as the graph that
saved it, or until its checkpoint has been recomputed.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import Checkpoint, any_autocast, current_checkpoint, saved_tensors_hooks, version_of
from ...ops.common import KERNEL_DTYPES

_Key = tuple[int, int | None, torch.dtype]  # a copy's graph holds its weight, whose id therefore stays its own

_live: weakref.WeakValueDictionary[_Key, Tensor] = weakref.WeakValueDictionary()
_for_recomputation: weakref.WeakKeyDictionary[Any, dict[_Key, Tensor]] = weakref.WeakKeyDictionary()


def _is_cast(tensor: Tensor | None, dtype: torch.dtype) -> bool:
    return tensor is not None and tensor.dtype != dtype and tensor.dtype in KERNEL_DTYPES


def _key(weight: Any, dtype: torch.dtype) -> _Key | None:
    """Only for trained weights, whose copies autocast's cache would hold all at once too."""
    cached = _is_cast(weight, dtype) and weight.requires_grad and weight.is_leaf and torch.is_autocast_cache_enabled()
    return (id(weight), version_of(weight), dtype) if cached else None


def _cast(weight: Any, dtype: torch.dtype, key: _Key | None, checkpoint: Checkpoint | None) -> Any:
    if key is None:
        return weight.to(dtype) if _is_cast(weight, dtype) else weight
    if checkpoint is not None and checkpoint.recomputing:
        kept = _for_recomputation.get(checkpoint.frame, {}).pop(key, None)
        return weight.to(dtype) if kept is None else kept
    copy = weight.to(dtype)
    if _live.setdefault(key, copy) is copy and checkpoint is not None:
        _for_recomputation.setdefault(checkpoint.frame, {})[key] = copy
    return copy


def operands(x: Tensor, parameters: Sequence[Any]) -> list[Any] | None:
    """x and the parameters, in the dtypes in which they would be multiplied.

    None for a weight that is used again before its backward, as in a recurrent cell. Autocast's own cache then serves
    all further uses with one copy. Under saved-tensor hooks the graph holds no copies, and a recomputation must take
    the path of its forward.
    """
    if not any_autocast() or x.is_meta or not torch.is_autocast_enabled(device := x.device.type):
        return [x, *parameters]
    dtype = torch.get_autocast_dtype(device)
    if x.dtype is dtype and all([each is None or each.dtype is dtype for each in parameters]):
        return [x, *parameters]
    keys, checkpoint = [_key(each, dtype) for each in parameters], None
    if any(keys):
        if not saved_tensors_hooks(True) and any([key in _live for key in keys]):
            return None
        checkpoint = current_checkpoint()
    casts = [_cast(each, dtype, key, checkpoint) for each, key in zip(parameters, keys, strict=True)]
    return [x.to(dtype) if _is_cast(x, dtype) else x, *casts]
