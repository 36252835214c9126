"""Checks on the memory behind tensors, which a kernel cannot make since it is given bare addresses."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import has_storage
from ..plans.plan import picker, span
from .memo import PLAIN

MAX_ADDRESSES = 512  # sets of them, for one plan. A model's layers come back to the same ones in every step.

_data_ptr = Tensor.data_ptr


def _has_memory(tensor: Any) -> bool:
    return type(tensor) in PLAIN and has_storage(tensor) and not (tensor.is_nested or tensor.is_meta)


def _extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    return tensor.nbytes if tensor.is_contiguous() else span(tensor.shape, tensor.stride()) * tensor.itemsize


def require_storage(names: Iterable[str], tensors: Iterable[Any]) -> None:
    """Raises if a tensor reaches past the end of its storage, as a weight does that FSDP has freed."""
    for name, tensor in zip(names, tensors, strict=False):
        if _has_memory(tensor) and (extent := _extent(tensor)):
            size, needed = tensor.untyped_storage().nbytes(), tensor.storage_offset() * tensor.itemsize + extent
            if size < needed:
                state = "has been freed" if size == 0 else f"has only {size}"
                raise RuntimeError(
                    f"{name}, of shape {list(tensor.shape)}, needs {needed} bytes, but its storage {state}"
                )


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)


def with_storage_check(run: Callable[..., Any], names: Sequence[str], like: Sequence[Any]) -> Callable[..., Any]:
    """`run`, after `require_storage`, for tensors of the same signature as `like`.

    A parameter's storage is looked at in every call. Making the Python object of an activation's costs about a
    microsecond, so there addresses that have passed are trusted. Freed storage has no address, so it never passes.
    """
    present = [(index, t) for index, t in enumerate(like) if _has_memory(t) and t.numel()]
    every = [(index, t.itemsize, _extent(t)) for index, t in present]
    parameters = [each for each in every if _is_parameter(like[each[0]])]
    activations, passed = picker([index for index, t in present if not _is_parameter(t)]), set[tuple[int, ...]]()

    def checked(tensors: Sequence[Any], numbers: Sequence[float] = ()) -> Any:
        known = (addresses := tuple(map(_data_ptr, activations(tensors)))) in passed
        for index, itemsize, extent in parameters if known else every:
            tensor = tensors[index]
            if tensor.untyped_storage().nbytes() < tensor.storage_offset() * itemsize + extent:
                require_storage(names, tensors)
        if not known:
            if len(passed) == MAX_ADDRESSES:
                passed.clear()
            passed.add(addresses)
        return run(tensors, numbers)

    return checked


class ListCheck:
    """The checks for one signature of an op on long lists. They run again only when the memory has changed."""

    def __init__(self, names: Sequence[str], like: Sequence[Any]) -> None:
        self._names, self._present = names, picker([index for index, t in enumerate(like) if t is not None])
        self._passed: object = None
        self._passed_addresses: list[int] = []
        self._addresses: list[int] = []

    def require_storage(self, tensors: Sequence[Any]) -> None:
        present = self._present(tensors)
        if (addresses := list(map(_data_ptr, present))) == self._passed_addresses:
            return  # resizing a storage moves it
        sizes = list(map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, present)))
        if (found := (sizes, list(map(Tensor.storage_offset, present)))) != self._passed:
            require_storage(self._names, tensors)
            self._passed = found
        self._passed_addresses = addresses

    def overlap(self, tensors: Sequence[Tensor]) -> bool:
        if (addresses := list(map(Tensor.data_ptr, tensors))) != self._addresses:
            if len(disjoint_runs(tensors)) > 1:
                return True
            self._addresses = addresses
        return False


def disjoint_runs(tensors: Sequence[Tensor]) -> list[slice]:
    """Cuts a list into runs in which no two tensors overlap in memory, so that one launch can update a whole run."""
    if not all(map(_has_memory, tensors)):
        return [slice(0, len(tensors))]  # torch's ops update these one by one
    ranges = [(start := tensor.data_ptr(), start + _extent(tensor)) for tensor in tensors]
    if all(end <= start for (_, end), (start, _) in itertools.pairwise(sorted(ranges))):
        return [slice(0, len(tensors))]
    cuts = [0]
    for index, (start, end) in enumerate(ranges):
        if any(start < other_end and other_start < end for other_start, other_end in ranges[cuts[-1] : index]):
            cuts.append(index)
    return [slice(*bounds) for bounds in itertools.pairwise([*cuts, len(tensors)])]
