"""The cases of `linear_cross_entropy`."""

from dataclasses import replace
from typing import Any

import torch

from ...runtime.specs.cases import Case
from ._head import head_cases
from ._losses import EVERYTHING_IN_FLOAT32, FEW_IN_FLOAT32, VARIATIONS

# Held-out cases that run once more, keeping their exponentials.
_ALSO_KEPT = (
    *("mean", "sum", "all ignored", "softcap", "labels far below the peak", "confident tokens", "50257", "262144"),
    *("odd", "expanded", "frozen input", "logits above float16's range"),
)


def cases() -> list[Case]:
    """Most are small enough to keep their exponentials. But for the common ones, they do only if their names say so."""
    general = _general_cases()
    wide = {"tokens": range(200, 900), "hidden": range(4104, 5000, 8), "classes": range(2049, 5000, 2)}
    long = {"tokens": range(8193, 9000), "hidden": 64, "classes": 2304, "spread": 6.0}
    saturated = {"tokens": range(200, 900), "hidden": 64, "classes": 3000, "spread": 8.0, "softcap": 3.0}
    return [
        *(replace(case, params={**case.params, "may_keep": case.kind == "common"}) for case in general),
        Case("t2048 h2048 v151936, kept", "timed", {"tokens": 2048, "hidden": 2048, "classes": 151936}),
        *(replace(case, name=f"{case.name}, kept") for case in general if case.name in _ALSO_KEPT),
        Case("wide, kept", "parity", wide, "sliced"),
        Case("8k tokens, kept", "parity", long),
        Case("saturated softcap, kept", "parity", saturated),
    ]


def _general_cases() -> list[Case]:
    timed = [(16384, 4096, 128256), (16384, 1024, 151936)]
    some: dict[str, Any] = {"tokens": range(200, 900), "hidden": range(64, 600, 8), "classes": range(500, 20000)}
    exact = some | EVERYTHING_IN_FLOAT32 | FEW_IN_FLOAT32
    huge = some | {"spread": 2.0**16, "classes": range(2048, 20000, 8)}
    per_token = {"tokens": 8192, "hidden": 2048, "classes": 32000, "reduction": "none"}
    return [
        *(Case(f"t{t} h{h} v{v}", "timed", {"tokens": t, "hidden": h, "classes": v}) for t, h, v in timed),
        Case("t8192 h2048 v32000, no reduction", "timed", per_token),
        *(Case(name, "parity", some | each) for name, each in VARIATIONS.items()),
        Case("float32 everything", "parity", exact),
        Case("float32 everything, mean", "parity", exact | {"reduction": "mean"}),
        Case("labels far below the peak", "parity", some | {"spread": 16.0, "classes": 9000, "z_loss": 0.01}),
        Case("confident tokens", "parity", some | {"spread": 8.0, "classes": 2}),
        Case("no early gradients", "parity", some | {"early": False, "ignored": 0.3}),
        Case("16k tokens, no reduction", "parity", per_token | {"tokens": 16385, "hidden": 32, "bias": torch.bfloat16}),
        Case(
            "float16 class weights",
            "parity",
            some | {"dtype": torch.float16, "weight": torch.float32, "reduction": "sum"},
        ),
        *head_cases({"reduction": "sum"}),
        Case("logits above float16's range", "parity", huge),
        Case("logits above float16's range, bias", "parity", huge | {"bias": torch.float32, "label_smoothing": 0.1}),
    ]
