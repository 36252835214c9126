"""The cases of `qk_norm_rope`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case
from ._rotary import rotary_cases


def cases() -> list[Case]:
    some: dict[str, Any] = {"batch": 3, "length": range(500, 3000), "heads": 4, "key_heads": 1}
    partial: dict[str, Any] = {"heads": 16, "key_heads": 2, "dim": 256, "rotary_dim": 64}
    return [
        *rotary_cases(),
        Case("b4 s4096 h16/2 d256, 64 turn", "timed", partial | {"batch": 4, "length": 4096}, "swapped"),
        Case("d256 expanded", "parity", some | {"dim": 256}, "expanded"),
        Case("float32 weights, offset", "parity", some | {"weight": torch.float32, "weight_offset": 1.0, "eps": 1e-3}),
        Case("no weights", "parity", some | {"weight": None}),
        Case("frozen weights", "parity", some, frozen=("q_weight", "k_weight")),
        Case("one weight alone", "parity", some, frozen=("q", "k", "q_weight")),
    ]
