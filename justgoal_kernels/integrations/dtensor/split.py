"""How one call is divided among the ranks of a mesh, and how its tensors become local and global again."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..._compat import async_collective_tensor

Axes = Mapping[Hashable, int]  # the axes along which an op may be divided, each with its place in one tensor


class _Wait(torch.autograd.Function):
    """`AsyncCollectiveTensor.wait` would leave the autograd graph."""

    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Tensor:
        return tensor.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def arrived(value: Any) -> Any:
    """The result of a collective that may be under way, as a plain tensor."""
    return _Wait.apply(value) if isinstance(value, async_collective_tensor()) else value


def _untracked(tensor: Tensor) -> Tensor:
    """In inference_mode, torch 2.11 can neither make nor redistribute a DTensor that requires a gradient."""
    return tensor if torch.is_grad_enabled() else tensor.detach()


def to_local(tensor: DTensor, placements: Sequence[Placement], gradient: Sequence[Placement]) -> Tensor:
    """This rank's part under `placements`. `gradient` says what the ranks' gradients of those parts will be."""
    if tensor.requires_grad and not torch.is_grad_enabled():
        local, mesh = _untracked(arrived(tensor.to_local())), tensor.device_mesh
        tensor = DTensor.from_local(local, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())
    return arrived(tensor.redistribute(placements=placements).to_local(grad_placements=gradient))


def shard_sizes(size: int, ranks: int) -> list[int]:
    """The sizes of the shards, as `torch.chunk` makes them."""
    step = -(-size // ranks)
    return [max(min(step, size - rank * step), 0) for rank in range(ranks)]


class Split:
    """For each dimension of the mesh, the axis of the op that it divides, or None where all its ranks do the same.

    `inputs` gives the axes of the op's tensors. The first of them that is sharded on one of its axes decides.
    """

    def __init__(self, args: Any, inputs: Mapping[str, Axes]) -> None:
        self._args = args
        self.mesh = _mesh_of(args)
        self._inputs = {
            name: {axis: dim % tensor.ndim for axis, dim in axes.items() if -tensor.ndim <= dim < tensor.ndim}
            for name, axes in inputs.items()
            if (tensor := getattr(args, name)) is not None
        }
        self.axes: list[Hashable] = []
        for index in range(self.mesh.ndim):
            self.axes.append(next((axis for axis in self._sharded(index) if self._divides(axis, index)), None))

    def _sharded(self, index: int) -> list[Hashable]:
        tensors = ((getattr(self._args, name), axes) for name, axes in self._inputs.items())
        placed = ((t.placements[index], axes) for t, axes in tensors if isinstance(t, DTensor))
        return [axis for at, axes in placed for axis, dim in axes.items() if type(at) is Shard and at.dim == dim]

    def _sizes(self, axis: Hashable) -> list[int]:
        """Of the tensors that do not broadcast along it."""
        sizes = [getattr(self._args, name).size(axes[axis]) for name, axes in self._inputs.items() if axis in axes]
        return [size for size in sizes if size != 1] or [1]

    def _divides(self, axis: Hashable, index: int) -> bool:
        """Every rank must get some work, and grouped heads must stay in their groups."""
        sizes, ranks = self._sizes(axis), [self.mesh.size(each) for each in (*self.dims(axis), index)]
        if any(size != sizes[0] for size in sizes):
            return all(size % math.prod(ranks) == 0 for size in sizes)
        for count in ranks:
            sizes = [piece for size in sizes for piece in shard_sizes(size, count)]
        return all(size > 0 for size in sizes)

    def dims(self, *axes: Hashable) -> list[int]:
        """The dimensions of the mesh that divide these axes."""
        return [index for index, axis in enumerate(self.axes) if axis in axes]

    def nested_sizes(self, axis: Hashable, size: int) -> list[list[int]]:
        """For each of `dims(axis)`, the sizes that this rank and its peers cut from their shard of the one before."""
        levels = []
        for index in self.dims(axis):
            levels.append(shard_sizes(size, self.mesh.size(index)))
            size = levels[-1][self.mesh.get_local_rank(index)]
        return levels

    def offset(self, axis: Hashable) -> int:
        """Where this rank's part of the axis starts."""
        levels = zip(self.dims(axis), self.nested_sizes(axis, self._sizes(axis)[0]), strict=True)
        return sum(sum(sizes[: self.mesh.get_local_rank(index)]) for index, sizes in levels)

    def local_inputs(self) -> Any:
        return self._args._make(map(self._local, self._args._fields, self._args))

    def _local(self, name: str, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        axes = self._inputs.get(name, {})
        axes = {axis: dim for axis, dim in axes.items() if tensor.size(dim) != 1 or self._sizes(axis) == [1]}
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(_untracked(arrived(tensor)), self.mesh, self._placements({}))
        placements = self._placements(axes)
        # Where the ranks use one copy each for different work, each finds a part of its gradient.
        pairs = zip(self.axes, placements, strict=True)
        gradient = [at if axis is None or axis in axes else Partial() for axis, at in pairs]
        return to_local(tensor, placements, gradient)

    def _placements(self, axes: Axes) -> list[Placement]:
        return [Shard(axes[axis]) if axis in axes else Replicate() for axis in self.axes]

    def result(self, local: Tensor, axes: Axes) -> Tensor:
        axes = {axis: dim % local.ndim for axis, dim in axes.items() if axis in self.axes}
        shape, even = list(local.shape), True
        for axis, dim in axes.items():
            size, ranks = self._sizes(axis)[0], math.prod(map(self.mesh.size, self.dims(axis)))
            shape[dim], even = (size, False) if size % ranks else (shape[dim] * ranks, even)
        if even:
            return DTensor.from_local(local, self.mesh, self._placements(axes))
        stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(local.ndim))
        placements = self._placements(axes)
        return DTensor.from_local(local.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=stride)

    def gather(self, local: Tensor, dims: Sequence[int]) -> Tensor:
        """What the ranks along these dimensions hold, on a new first axis. All must go on to do the same with it."""
        placements = [Shard(0) if index in dims else Replicate() for index in range(self.mesh.ndim)]
        return arrived(DTensor.from_local(local.unsqueeze(0), self.mesh, placements).full_tensor())


def _mesh_of(args: Any) -> Any:
    (first, mesh), *others = ((name, t.device_mesh) for name, t in args._asdict().items() if isinstance(t, DTensor))
    for name, other in others:
        if other != mesh:
            raise ValueError(f"{name} is on {other}, but {first} is on {mesh}")
    return mesh
