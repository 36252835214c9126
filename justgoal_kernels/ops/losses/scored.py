"""The tokens that a loss scores. Their rows are gathered, so that a head does no work for the others."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat import jit_tracing, modes_active
from ...runtime.dispatch.routing import transforming
from ..common import is_real

ROW_MULTIPLE = 128  # on a GPU, where each new number of rows needs a new launch plan
MOST_KEPT = 15 / 16  # of the rows; above it, gathering them costs about what it saves
# An op counts only if its head has this many multiply-adds. On an H100 they take 1.5 ms, which dwarfs the wait's cost.
LEAST_WORK = 2**39


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _make_fx_tracing() -> bool:
    if not modes_active():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # which is slow to import

    return get_proxy_mode() is not None


def is_readable(tensor: Any) -> bool:
    """Whether the host may read the tensor's values, and choose shapes by them."""
    if not is_real(tensor) or tensor.is_nested or tensor.device.type not in ("cpu", "cuda"):
        return False
    return not (transforming() or jit_tracing() or is_capturing(tensor) or _make_fx_tracing())


def is_worth_counting(input: Any, linear_weight: Any) -> bool:
    """For an op that learns of the tokens only as it is called. On a GPU it must wait for all that is queued."""
    if not (is_readable(input) and isinstance(linear_weight, Tensor) and linear_weight.ndim == 2):
        return False
    return not input.is_cuda or input.numel() * linear_weight.shape[0] >= LEAST_WORK


class ScoredRows:
    """`mask` is True for the tokens that are scored. Making one never waits: it only starts the copy of their count.

    So if it is made at the start of a step, the count has arrived by the time that the head needs it. Where the count
    cannot be read, as in a compiled graph, or where nearly all tokens are scored, `gather` keeps every row.
    """

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self._count: Tensor | None = None
        self._arrival: torch.cuda.Event | None = None
        if is_readable(mask):
            self._count = mask.sum().to("cpu", non_blocking=mask.is_cuda)
            if mask.is_cuda:
                self._arrival = torch.cuda.current_stream(mask.device).record_event()

    @functools.cached_property
    def _selection(self) -> tuple[Tensor, int] | None:
        """The flat indices of the scored rows, and the number of filler rows that follow them."""
        if self._count is None:
            return None
        if self._arrival is not None:
            self._arrival.synchronize()
        count, multiple = int(self._count), ROW_MULTIPLE if self.mask.is_cuda else 1
        size = (max(count, 1) + multiple - 1) // multiple * multiple
        if size > MOST_KEPT * self.mask.numel():
            return None
        return self.mask.flatten().nonzero_static(size=size)[:count, 0], size - count

    def gather(self, rows: Tensor, fill: int = 0) -> Tensor:
        """From [tokens] or [tokens, H]: the scored rows, and perhaps some of `fill` after them."""
        if self._selection is None:
            return rows
        indices, filler = self._selection
        gathered = rows.index_select(0, indices.to(rows.device))
        return F.pad(gathered, (0, 0) * (rows.ndim - 1) + (0, filler), value=fill) if filler else gathered

    def scatter(self, values: Tensor) -> Tensor:
        """The inverse of `gather`. The rows that it left out are zero."""
        if self._selection is None:
            return values
        indices = self._selection[0].to(values.device)
        return values.new_zeros(self.mask.numel(), *values.shape[1:]).index_copy(0, indices, values[: len(indices)])

    @property
    def leaves_rows_out(self) -> bool:
        return self._selection is not None
