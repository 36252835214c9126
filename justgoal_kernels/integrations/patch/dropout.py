"""Whether a patched model leaves attention's dropout to its own function."""

from torch import Tensor

from ...ops.attention.dropout import has_kernels
from . import autocast


def obstacle(query: Tensor, dropout_p: float | None) -> str | None:
    if dropout_p and not has_kernels(query, autocast.dtype_for(query) or query.dtype):
        return "no kernel takes its dropout in this dtype and on this device"
    return None
