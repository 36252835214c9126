"""The cases of `muon`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case
from ..optimizers.muon import MATCH_RMS, SPECTRAL


def cases() -> list[Case]:
    layer = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
    cases = []
    for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
        some: dict[str, Any] = {"shapes": [(264, 520), (520, 264), (384, 384)], "count": range(1, 3), "dtype": dtype}
        others = {"nesterov": False, "iterations": 2, "coefficients": (1.875, -1.25, 0.375), "adjustment": SPECTRAL}
        cases += [
            Case(f"two Llama-8B layers {name}", "timed", {"shapes": 2 * layer, "dtype": dtype, "lr": 0.02}),
            Case(f"{name} common", "common", {"shapes": layer, "dtype": dtype}),
            Case(name, "parity", some),
            Case(f"{name} options", "parity", some | others, "transposed"),
            Case(f"{name} lr tensor", "parity", some | {"lr_tensor": True, "adjustment": MATCH_RMS}, "misaligned"),
            Case(f"{name} below eps", "parity", some | {"eps": 4096.0, "iterations": 3}, "sliced"),
            Case(f"{name} no iteration", "parity", some | {"shapes": [(1, 300), (9, 1)] * 30, "iterations": 0}),
            Case(f"{name} many", "parity", some | {"shapes": [(72, 136)] * 150, "count": 0}),
            Case(f"{name} large", "parity", some | {"shapes": [(2056, 3000), (3000, 2056), (2056, 3000)], "count": 0}),
        ]
    return [*cases, Case("float16", "parity", {"count": 3, "dtype": torch.float16, "precision": torch.float16})]
