"""Runs the ops on the local shards of DTensors.

Torch's DTensor is slow to import, so the modules here are loaded when the first one arrives.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...runtime.dispatch.routing import UNWRAPPERS


def _unwrap(dispatcher: Any, args: Any) -> Sequence[Tensor] | None:
    from .rules import run

    return run(dispatcher, args)


UNWRAPPERS.update(DTensor=_unwrap, AsyncCollectiveTensor=_unwrap)
