"""What an optimizer needs for sharded parameters."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from .split import arrived


def layout(param: Tensor) -> Hashable:
    """Equal for parameters that are divided among the same ranks in the same way. None if it is no DTensor."""
    return (param.device_mesh, param.placements) if isinstance(param, DTensor) else None


def shard(tensor: Any, param: Any, name: str) -> Tensor:
    """This rank's part of a tensor that belongs to a sharded parameter, and that is to be changed in place."""
    if layout(tensor) != layout(param):
        raise ValueError(f"{name} must be sharded as its parameter is, {layout(param)}, not {layout(tensor)}")
    return tensor.to_local()


def gradient_shard(param: Any) -> Tensor:
    """Tensor parallelism leaves some gradients as partial sums, which are added up here."""
    grad = param.grad
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return arrived(grad.to_local())


def global_norm(norms: Sequence[Tensor], param: Any) -> Tensor:
    """The norm of whole tensors that are laid out as `param`, from the norms of this rank's shards."""
    placements = [Replicate() if at.is_replicate() else Partial() for at in param.placements]
    squares = torch.cat(list(norms)).square().sum(0, keepdim=True)
    return arrived(DTensor.from_local(squares, param.device_mesh, placements).full_tensor()).sqrt()
