"""What a node of adapted projections and its recomputation under a checkpoint pass to each other.

Each tensor that is saved under a checkpoint goes through three hooks, which cost the host about as much as a GEMM's
launch. Those that need no gradient take this way instead.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._compat import current_checkpoint
from . import gemms
from .gemms import Down, Stack

# Hidden values are kept for the recomputation if the input is this many times as wide. They then add little to the
# checkpoints' own inputs, and it neither casts the adapters nor reads the input for them.
_LEAST_WIDTH_PER_RANK = 32


class Slot:
    """That of one node. It lives as long as the checkpoint's saved tensors."""

    recomputing = False
    operands: Sequence[Tensor | None] = ()  # for the backward, from the latest recomputation
    _adapters: list[Any] | None = None
    _downs: Sequence[Down] = ()

    def downs(self, x: Tensor, stacks: Sequence[Stack]) -> Sequence[Down]:
        """`gemms.down` for each stack, or in a recomputation perhaps what the forward got."""
        adapters = [x.shape, x.dtype, *[(stack.scale, *map(id, stack.a), *map(id, stack.b)) for stack in stacks]]
        if not (self.recomputing and adapters == self._adapters):
            downs = [gemms.down(x, stack) for stack in stacks]
            if self.recomputing or _LEAST_WIDTH_PER_RANK * sum([down.a.shape[0] for down in downs]) > x.shape[1]:
                return downs
            self._adapters, self._downs = adapters, downs
        # The hidden values become the node's results, and would keep its checkpoint alive.
        return [Down(hidden.detach(), a, b) for hidden, a, b in self._downs]


_slots: weakref.WeakKeyDictionary[Any, dict[int, Slot]] = weakref.WeakKeyDictionary()


def next_slot() -> Slot | None:
    """For a node that is about to save a tensor, which identifies it by its place. None outside a checkpoint."""
    if (checkpoint := current_checkpoint()) is None:
        return None
    if (slots := _slots.get(checkpoint.frame)) is None:
        slots = _slots[checkpoint.frame] = {}
    if (slot := slots.get(checkpoint.saved)) is None:
        slot = slots[checkpoint.saved] = Slot()
    slot.recomputing = checkpoint.recomputing
    return slot
