"""The cases of `glu`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case
from ..mlp.glu import GELU, GELU_TANH, SILU


def cases() -> list[Case]:
    cases = [
        Case("swiglu 16384x14336", "timed", {"rows": 16384, "width": 14336}),
        Case("geglu 16384x6912", "timed", {"rows": 16384, "width": 6912, "activation": GELU_TANH}),
    ]
    for name, activation in (("silu", SILU), ("gelu tanh", GELU_TANH), ("gelu", GELU)):
        some: dict[str, Any] = {"rows": range(100, 900), "width": range(8, 6000, 8), "activation": activation}
        odd = some | {"width": range(1, 3000, 2)}
        cases += [
            Case(name, "parity", some),
            Case(f"{name} halves", "parity", some | {"halves": True, "dtype": torch.float16}),
            Case(f"{name} odd halves", "parity", odd | {"halves": True, "batch": 2}),
            Case(f"{name} float32", "parity", odd | {"dtype": torch.float32}, "ragged"),
            Case(f"{name} saturated", "parity", odd | {"spread": 100.0, "rows": 3}, "misaligned"),
            Case(f"{name} frozen gate", "parity", some, "expanded", frozen=("gate",)),
            Case(f"{name} frozen up", "parity", some | {"width": 8}, "transposed", frozen=("up",)),
        ]
        cases += [
            Case(
                f"{name} {halves}", "common", {"rows": 4096, "width": 8192, "activation": activation, "halves": halves}
            )
            for halves in (False, True)
        ]
    return [
        *cases,
        Case("past 2^31", "parity", {"rows": 2**18 + 1, "width": 8192}, pieces=16),
        Case("past 2^31, halves", "parity", {"rows": 2**17 + 9, "width": 8192, "halves": True}, pieces=16),
    ]
