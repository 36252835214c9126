"""A gated MLP of 4-bit layers on a float32 input, as `prepare_model_for_kbit_training` makes it.

Each layer computes in half precision and widens its result, which the next one rounds again. The gate's kernel works in
float32 anyway, so the inner values can stay narrow.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import versions
from .layers import projected


def narrow_mlp(owner: Any, x: Any, gate: Any, up: Any, down: Any, gated: Callable[..., Tensor]) -> Tensor | None:
    """`down(gated(gate(x), up(x)))`, or None if it is no such MLP."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.dtype != torch.float32:
        return None
    if not all(map(versions.is_four_bit, (gate, up, down))):
        return None
    if (halves := projected(owner, x, (gate, up), None, narrow=True)) is None:
        return None
    product = gated(*halves)
    del halves
    results = projected(owner, product, (down,), None, like=x)
    return down(product.float()) if results is None else results[0]
