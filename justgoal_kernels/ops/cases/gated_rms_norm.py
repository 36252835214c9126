"""The cases of `gated_rms_norm`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case


def cases() -> list[Case]:
    f16, f32 = torch.float16, torch.float32
    head: dict[str, Any] = {"rows": range(300, 30000), "width": 128}
    few: dict[str, Any] = {"rows": range(200, 900)}
    return [
        Case("524288x128", "timed", {"rows": 524288, "width": 128}),
        Case("heads", "parity", head | {"eps": 1e-3}),
        Case("heads, sigmoid", "parity", head | {"silu": False, "weight": f32}, "sliced"),
        Case("saturated", "parity", head | {"spread": 100.0, "rows": 3}, "misaligned"),
        Case("float16", "parity", few | {"width": range(8, 1025, 8), "dtype": f16, "weight": f32}, "expanded"),
        Case("float32", "parity", few | {"width": 769, "dtype": f32}, "ragged"),
        Case("float32 gate, no weight", "parity", few | {"width": 64, "gate": f32, "weight": None}),
        Case("frozen input", "parity", few | {"width": 4096, "batch": 2}, "swapped", frozen=("input",)),
        Case("input alone", "parity", few | {"width": 16384}, "transposed", frozen=("gate", "weight")),
        Case("past 2^31", "parity", {"rows": 2**24 + 1, "width": 128}, pieces=32),
        Case("float32 weight", "common", {"rows": 4096, "width": 128, "weight": f32}),
    ]
