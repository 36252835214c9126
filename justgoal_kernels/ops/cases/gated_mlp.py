"""The cases of `gated_mlp`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case
from ..mlp.glu import GELU, GELU_TANH, SILU


def cases() -> list[Case]:
    cases = []
    for name, hidden, inner, least in (("narrow", 1024, 3072, 72), ("broad", 4096, 14336, 2056)):
        some: dict[str, Any] = {"tokens": range(300, 900), "hidden": range(least, least + 400, 8)}
        some |= {"inner": range(264, 900, 8)}
        odd = some | {"hidden": range(least + 1, least + 99, 2), "inner": range(33, 400, 2), "outputs": range(9, 300)}
        odd |= {"tokens": range(65, 200)}  # the sums of more would overflow float16
        model = {"tokens": 16384, "hidden": hidden, "inner": inner}
        cases += [
            Case(f"t16384 h{hidden} i{inner}", "timed", model),
            *(Case(f"{name} common {kind}", "common", model | {"activation": kind}) for kind in (SILU, GELU_TANH)),
            Case(name, "parity", some),
            Case(name, "parity", some).with_underflow("input"),
            Case(f"{name} long", "parity", some | {"tokens": range(16385, 17000), "inner": 1032, "weights": "halves"}),
            Case(f"{name} odd", "parity", odd | {"dtype": torch.float16, "activation": GELU}, "ragged"),
            Case(f"{name} batch", "parity", some | {"batch": 2, "activation": GELU_TANH}, "swapped"),
            Case(f"{name} one token", "parity", some | {"tokens": 1, "weights": "transposed"}, "misaligned"),
            Case(f"{name} frozen", "parity", some, "expanded", frozen=("gate_weight", "up_weight", "down_weight")),
            Case(f"{name} frozen input", "parity", some, "transposed", frozen=("input", "gate_weight")),
            Case(f"{name} only down", "parity", some, "sliced", frozen=("input", "gate_weight", "up_weight")),
        ]
    return [*cases, Case("past 2^31", "parity", {"tokens": 2**18 + 1, "hidden": 64, "inner": 8192}, pieces=16)]
