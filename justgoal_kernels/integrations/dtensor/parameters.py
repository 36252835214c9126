"""What an optimizer needs for sharded parameters. It imports DTensor only once it has met one."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Layout = tuple[Any, tuple[Any, ...]]  # a mesh, and the placements on it


def layout_of(tensor: Any) -> Layout | None:
    return (tensor.device_mesh, tensor.placements) if hasattr(tensor, "placements") else None


def shards(tensors: Sequence[Any], layout: Layout, name: str) -> list[Tensor]:
    """This rank's parts of tensors that are to be changed in place."""
    for tensor in tensors:
        if (found := layout_of(tensor)) != layout:
            raise ValueError(f"{name} must be sharded as its parameter is, {layout}, but it is {found or 'plain'}")
    return [tensor.to_local() for tensor in tensors]


def gradient_shards(grads: Sequence[Any], layout: Layout) -> list[Tensor]:
    """Tensor parallelism leaves some gradients as partial sums, which are added up here."""
    from .split import arrived

    placed = [grad if layout_of(grad) in (layout, None) else grad.redistribute(*layout) for grad in grads]
    return list(map(arrived, shards(placed, layout, "a gradient")))


@contextlib.contextmanager
def gathered(tensors: Sequence[Any], layout: Layout, changed: Sequence[int]) -> Iterator[list[Tensor]]:
    """The whole tensors. Afterwards, those at the places in `changed` get this rank's shards back."""
    from torch.distributed.tensor import distribute_tensor

    from .split import arrived

    shards([tensors[place] for place in changed], layout, "an optimizer's state")
    wholes = [arrived(tensor.full_tensor()) for tensor in tensors]
    yield wholes
    for place in changed:
        tensors[place].copy_(distribute_tensor(wholes[place], *layout, src_data_rank=None))


def whole_norm(norms: Tensor, layout: Layout) -> Tensor:
    """The norm of whole tensors, as a vector of one, from the norms of this rank's shards of them."""
    from torch.distributed.tensor import DTensor, Partial

    mesh, placements = layout
    squares = norms.square().sum(0, keepdim=True).to(mesh.device_type)  # FSDP2 may keep the shards on the CPU
    total = DTensor.from_local(squares, mesh, [at if at.is_replicate() else Partial() for at in placements])
    return torch.sqrt(total.full_tensor())
