"""The cases of `rms_norm`."""

from ...runtime.specs.cases import Case
from ._norms import norm_cases


def cases() -> list[Case]:
    return norm_cases(
        [(16384, 4096), (8192, 7168), (32768, 1024), (524288, 128), (16384, 2050)],
        {"offset": {"params": {"weight_offset": 1.0}}},
    )
