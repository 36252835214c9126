"""The precision of a call of experts, and the form of their weights. `owner` is the patched module that reports it."""

from collections.abc import Sequence
from typing import Any

import torch

from ...._compat import saved_tensors_hooks
from ....ops.fp8.grouped import swapped
from ....ops.fp8.weights import Fp8Weight, Weight
from ..fastpath import note
from ..guards import PLAN
from ..probe import whole_shape
from . import settings, support
from .copies import with_copies
from .settings import PART
from .support import MOE


class _Stack(Weight):
    """With what the callers of the ops read of a tensor or an `Fp8Weight`."""

    @property
    def shape(self) -> torch.Size:
        return self.matrix.shape

    @property
    def mT(self) -> "_Stack":
        return _Stack(*swapped(self))


def _least(owner: Any) -> int | None:
    plan = owner.__dict__.get(PLAN)
    return None if plan is None else plan.least_fp8_experts


def prepared(owner: Any, x: Any, stacks: Sequence[Any], op: str = MOE) -> tuple[str | None, Sequence[Any]]:
    """The call's precision, and its `stacks`, [E, 2I, H] and [E, H, I], with any copies that they keep."""
    if owner is None or (least := _least(owner)) is None:
        return None, stacks
    _, hidden, inner = stacks[1].shape
    reason = None if isinstance(stacks[1], Fp8Weight) else settings.too_small(hidden * inner, least)
    note(owner, PART, reason := reason or support.obstacle(op, x, stacks))
    if reason:
        return None, stacks
    found = [with_copies(owner, stack, x) for stack in stacks]
    return "fp8", [_Stack(*each) if type(each) is Weight else each for each in found]


def status(owner: Any, module: Any, transposed: bool) -> list[tuple[str, str | None]]:
    """For the experts in `module`, whose `down_proj` is [E, H, I], or [E, I, H] if `transposed`."""
    if (least := _least(owner)) is None:
        return []
    experts, *sizes = whole_shape(down := module.down_proj)
    hidden, inner = sizes[::-1] if transposed else sizes
    reason = settings.too_small(hidden * inner, least) if down.itemsize > 1 else None
    reason = reason or support.device_obstacle(MOE, down, ((experts, 2 * inner, hidden), (experts, hidden, inner)))
    return [(MOE, reason or owner.__dict__[PLAN].notes.get(PART))]


def saves_weights() -> bool:
    """Whether a forward that quantises its weights may leave them to the backward, at a byte for each parameter.

    Not on several ranks, where the weights may be sharded, nor under a checkpoint or other saved-tensor hooks.
    """
    if torch.compiler.is_compiling() or saved_tensors_hooks(True):
        return False
    distributed = torch.distributed
    return not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1)
