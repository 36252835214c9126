"""Checks on the memory behind tensors, which a kernel cannot make since it is given bare addresses."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .memo import PLAIN
from .plan import span


def _has_memory(tensor: Any) -> bool:
    return type(tensor) in PLAIN and torch._C._has_storage(tensor) and not (tensor.is_nested or tensor.is_meta)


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


def storage_check(names: Sequence[str], like: Sequence[Any]) -> Callable[[Sequence[Any]], None]:
    """`require_storage` at a third of the cost, for tensors of the same signature as these."""
    needs = [(index, t.itemsize, _extent(t)) for index, t in enumerate(like) if _has_memory(t) and t.numel()]

    def check(tensors: Sequence[Any]) -> None:
        for index, itemsize, extent in needs:
            tensor = tensors[index]
            if tensor.untyped_storage().nbytes() < tensor.storage_offset() * itemsize + extent:
                require_storage(names, tensors)

    return check


def with_storage_check(run: Callable[..., Any], names: Sequence[str], like: Sequence[Any]) -> Callable[..., Any]:
    check = storage_check(names, like)

    def checked(tensors: Sequence[Any]) -> Any:
        check(tensors)
        return run(tensors)

    return checked


def disjoint_runs(tensors: Sequence[Tensor]) -> list[slice]:
    """Cuts a list into runs in which no two tensors overlap in memory, so that one launch can update a whole run."""
    if not _has_memory(tensors[0]) or not all(type(tensor) in PLAIN for tensor in tensors):
        return [slice(0, len(tensors))]  # torch's ops update these one by one
    ranges = [(start := tensor.data_ptr(), start + _extent(tensor)) for tensor in tensors]
    if all(end <= start for (_, end), (start, _) in itertools.pairwise(sorted(ranges))):
        return [slice(0, len(tensors))]
    cuts = [0]
    for index, (start, end) in enumerate(ranges):
        if any(start < other_end and other_start < end for other_start, other_end in ranges[cuts[-1] : index]):
            cuts.append(index)
    return [slice(*bounds) for bounds in itertools.pairwise([*cuts, len(tensors)])]
