"""Checks the values of offsets, which only the device knows, without synchronising.

A plan starts with one small launch that asserts on them, so no kernel runs on bad ones. Fallbacks assert with torch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..._compat import assert_async


class Offsets(NamedTuple):
    """An input that divides `total` rows into sequences. Rows may follow the last."""

    name: str
    total: int
    rows: str  # what `total` is, for the message
    ends_only: bool = False  # the leading 0 is left out
    longest: str | None = None  # the scalar input that bounds the lengths

    @property
    def rule(self) -> str:
        return f"{self.name} must rise from 0 to at most {self.rows}"

    @property
    def length_rule(self) -> str:
        return f"no sequence may be longer than {self.longest}"


def assert_offsets(args: Any, declared: Sequence[Offsets]) -> None:
    """An exception on the CPU, and a device-side assertion on a GPU."""
    for each in declared:
        given: Tensor = getattr(args, each.name)
        offsets = F.pad(given, (1, 0)) if each.ends_only else given
        # Compared and not subtracted, since a difference can overflow.
        rises = (offsets[1:] >= offsets[:-1]).all()
        assert_async(rises & (offsets[0] == 0) & (offsets[-1].long() <= each.total), each.rule)
        if each.longest:
            assert_async((offsets.diff().long() <= getattr(args, each.longest)).all(), each.length_rule)
