"""Which positions of a step's batch hold tokens, and which the loss reads.

A head puts this record on the padding mask, and so it reaches the masks and the layers. They all share its one wait
for the GPU.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat import base_of, version_of
from . import versions

_ROWS = "_jg_rows"  # an attribute of the padding mask


class OnHost(NamedTuple):
    mask: Tensor  # [B, S], with the padding mask's own values
    scored: Tensor


def repeat_last(x: Tensor, times: int) -> Tensor:
    """[B, S, ...] as [B, S + times, ...]."""
    return torch.cat([x, x[:, -1:].expand(-1, times, *x.shape[2:])], 1)


class Rows:
    """`mask` is the [B, S] padding mask. `scored` is true at the positions whose outputs are read."""

    lean_head = False  # the head says that it makes do with less memory while some is claimed; see kept_layers.py

    def __init__(self, mask: Tensor, scored: Tensor, images: bool = False) -> None:
        self.mask, self.scored, self.images = mask, scored, images
        self.known: OnHost | None = None  # once it has come to the host

    def on_host(self) -> OnHost | None:
        """The first call waits for the GPU. None where nothing may: in a trace, or while a graph is captured."""
        if torch.compiler.is_compiling() or self.scored.is_meta or versions.is_tracing(self.scored):
            return None
        if self.known is None:
            both = torch.stack([self.mask, self.scored.to(self.mask)]).cpu()
            self.known = OnHost(both[0], both[1].bool())
        return self.known

    def extended(self, extra: int) -> "Rows":
        """For longer rows, whose further positions are like their last, and are not scored."""
        longer = Rows(repeat_last(self.mask, extra), F.pad(self.scored, (0, extra)), self.images)
        if (host := self.known) is not None:
            longer.known = OnHost(repeat_last(host.mask, extra), F.pad(host.scored, (0, extra)))
        return longer

    def carrier(self) -> Tensor:
        """A copy of the mask that carries this record."""
        mask = self.mask.clone()
        setattr(mask, _ROWS, self)
        return mask


def with_rows(mask: Any, scored: Tensor, images: bool = False) -> Any:
    """The padding mask, which now also says what the loss reads. Other padding need not be computed."""
    if type(mask) is not Tensor or mask.ndim != 2 or mask.shape != scored.shape:
        return mask
    return Rows(mask, scored, images).carrier()


def rows_of(mask: Any) -> Rows | None:
    """A model may take a view of its whole mask. One that it has written into no longer has a record."""
    if not isinstance(mask, Tensor) or torch.compiler.is_compiling():
        return getattr(mask, _ROWS, None)
    if (base := base_of(mask)) is not None and mask.is_set_to(base):
        mask = base
    rows = getattr(mask, _ROWS, None)
    return rows if rows is not None and (mask.is_inference() or version_of(mask) == 0) else None
