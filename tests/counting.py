"""Counts what torch launches, for tests of speed and memory that need no clock."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_GEMMS = {"mm", "addmm", "addmm_"}


class Launch(NamedTuple):
    name: str
    sizes: list[int]  # the elements of each tensor that it is given or returns

    @property
    def is_gemm(self):
        return self.name in _GEMMS


class Launches(TorchDispatchMode):
    """Every op but views and allocations."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        if not (function.is_view or "empty" in name or name == "_unsafe_view"):
            tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, torch.Tensor)]
            self.seen.append(Launch(name, [tensor.numel() for tensor in tensors]))
        return result


def kept_bytes(function, ignored=()):
    """Of the storages that `function()` saves for its backward, but for those of the ignored tensors."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function()
    addresses = {tensor.untyped_storage().data_ptr() for tensor in ignored}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in addresses)
