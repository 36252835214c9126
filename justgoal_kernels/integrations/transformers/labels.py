"""Which tokens the labels of a call score."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..._compat import version_of
from ...ops.losses.scored import ScoredRows, is_readable


def targets_of(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Tensor:
    return F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels


class Counted(NamedTuple):
    """The scored rows of a forward's labels as it began. They serve its loss if that is given the same labels."""

    rows: ScoredRows
    labels: Tensor  # or the shifted ones, where they are given
    version: int | None
    ignore_index: int

    def is_of(self, labels: Tensor, ignore_index: int) -> bool:
        return labels is self.labels and _version(labels) == self.version and ignore_index == self.ignore_index


def _version(labels: Tensor) -> int | None:
    return None if labels.is_inference() else version_of(labels)


def counting(labels: Any, options: Any = None) -> Counted | None:
    """Starts to count the scored tokens ahead of the layers, so that the head need not wait for those."""
    if not is_readable(labels):
        return None
    shift_labels, ignore_index = (options or {}).get("shift_labels"), (options or {}).get("ignore_index", -100)
    if not is_readable(given := labels if shift_labels is None else shift_labels):
        return None
    rows = ScoredRows(targets_of(labels, shift_labels, ignore_index) != ignore_index)
    return Counted(rows, given, _version(given), ignore_index)
