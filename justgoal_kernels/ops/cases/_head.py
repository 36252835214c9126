"""The cases that the ops on a model's head share."""

from typing import Any

import torch

from ...runtime.specs.cases import Case


def head_cases(extra: dict[str, Any]) -> list[Case]:
    """Held-out and common cases. `extra` holds the op's own settings for a case past 2^31 elements."""
    f16, f32 = torch.float16, torch.float32
    some: dict[str, Any] = {"tokens": range(200, 900), "hidden": range(64, 600, 8), "classes": range(1000, 20000, 8)}
    odd = {"hidden": range(33, 200, 2), "classes": range(3, 9000, 2), "ignored": 0.2}
    return [
        Case("16k tokens", "parity", some | {"tokens": range(16384, 17000), "hidden": 64, "classes": 32000}),
        Case("16k tokens, bias", "parity", some | {"tokens": 16385, "hidden": 32, "classes": 17001, "bias": f32}),
        Case("50257", "parity", some | {"classes": 50257, "batch": 2}, "swapped"),
        Case("262144", "parity", some | {"classes": 262144, "hidden": 64}),
        Case("odd", "parity", some | odd, "misaligned"),
        Case("float16", "parity", some | {"dtype": f16}, "sliced"),
        Case("float16 bias", "parity", some | odd | {"dtype": f16, "bias": f16}, "transposed"),
        Case("float32", "parity", some | odd | {"dtype": f32, "bias": f32}, "ragged"),
        Case("expanded", "parity", some, "expanded"),
        Case("frozen head", "parity", some, frozen=("linear_weight",)),
        Case("frozen input", "parity", some | {"tokens": 3}, frozen=("input",)),
        Case("bias alone", "parity", some | {"bias": torch.bfloat16}, frozen=("input", "linear_weight")),
        Case("past 2^31", "parity", {"tokens": 2**19 + 1, "hidden": 4096, "classes": 64} | extra, pieces=16),
        *(Case(f"v{v}", "common", {"tokens": 8192, "hidden": 2048, "classes": v}) for v in (128256, 151936, 50257)),
    ]
