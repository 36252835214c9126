"""The cases of `refresh_fp8`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case


def cases() -> list[Case]:
    some: dict[str, Any] = {"height": range(272, 900, 16), "width": range(272, 900, 16)}
    large = {"height": 14336, "width": 4096}
    return [
        Case("n14336 k4096, unchanged", "timed", large | {"changed": 0.0}),
        Case("n14336 k4096, changed", "timed", large | {"changed": 1.0}),
        Case("common", "common", {"height": 4096, "width": 4096}),
        Case("some blocks", "parity", some),
        Case("one wrong bit", "parity", {"height": 4096, "width": 4096, "changed": 0.99}),
        Case("empty", "parity", some | {"changed": 1.0}).with_underflow("weight"),
        Case("part of a matrix", "parity", some | {"dtype": torch.float16}, "sliced"),
        Case("experts", "parity", some | {"groups": range(2, 6), "dtype": torch.float32}, "swapped"),
        Case("transposed", "parity", some | {"groups": range(2, 6)}, "transposed"),
        Case("one block", "parity", {"height": 16, "width": 48, "changed": 1.0}, "misaligned"),
    ]
