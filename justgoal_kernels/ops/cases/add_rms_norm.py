"""The cases of `add_rms_norm`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case
from ._norms import norm_cases


def cases() -> list[Case]:
    f32 = torch.float32
    extra: dict[str, Any] = {
        "offset, output alone": {"params": {"weight_offset": 1.0}, "graded": (0,)},
        "total alone": {"graded": (1,)},
        "half residual": {"params": {"dtype": f32, "residual": torch.bfloat16}},
        "float32 residual": {"params": {"residual": f32, "weight": f32}, "layout": "sliced"},
        "float32 residual, frozen": {"params": {"residual": f32}, "frozen": ("residual",)},
        "weight alone": {"frozen": ("input", "residual")},
    }
    stream = {"rows": 16384, "width": 2048, "residual": f32, "weight": f32}
    return [
        *norm_cases([(16384, 4096), (32768, 1024), (65536, 512), (16384, 2050)], extra),
        Case("16384x2048, float32 residual", "timed", stream),
    ]
