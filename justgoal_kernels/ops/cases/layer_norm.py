"""The cases of `layer_norm`."""

import torch

from ...runtime.specs.cases import Case
from ._norms import norm_cases


def cases() -> list[Case]:
    return norm_cases(
        [(16384, 4096), (65536, 768), (262144, 128), (16384, 2050)],
        {
            "no bias": {"params": {"bias": None}},
            "float32 bias alone": {"params": {"bias": torch.float32}, "frozen": ("input", "weight")},
            "large mean": {"params": {"dtype": torch.float32, "mean": 1000.0}},
        },
    )
