"""The cases of `linear_jsd`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case


def cases() -> list[Case]:
    f16 = torch.float16
    qwen3 = {"tokens": 8192, "hidden": 1024, "teacher_hidden": 2560, "classes": 151936}
    close: dict[str, Any] = {"tokens": range(200, 900), "hidden": range(64, 600, 8), "classes": range(1000, 20000, 8)}
    some = close | {"teacher_hidden": range(64, 600, 8)}
    each = some | {"summed": False}
    odd = {"hidden": range(33, 200, 2), "teacher_hidden": range(33, 200, 2), "classes": range(101, 9000, 2)}
    long = {"tokens": range(5000, 6000), "hidden": 64, "teacher_hidden": 32, "classes": 32000}
    wide = {"tokens": 2**19 + 1, "hidden": 4096, "teacher_hidden": 4096, "classes": 64}
    return [
        Case("t8192 h1024/2560 v151936", "timed", qwen3),
        *(Case(f"beta {beta}", "parity", some | {"beta": beta, "temperature": 0.7}) for beta in (0.0, 0.3, 1.0)),
        *(Case(f"beta {beta}, no reduction", "parity", each | odd | {"beta": beta}) for beta in (0.0, 0.9, 1.0)),
        Case("a tiny beta", "parity", each | {"beta": 1e-4}),
        Case("a close teacher", "parity", close | {"summed": False, "temperature": 2.0}),
        Case("probabilities that underflow", "parity", close | {"temperature": 0.25}),
        Case("several blocks", "parity", long),
        Case("several blocks, no reduction", "parity", long | {"summed": False}),
        Case("no early gradients", "parity", some | {"early": False}),
        Case("50257", "parity", some | {"classes": 50257, "batch": 2}, "swapped"),
        Case("262144", "parity", some | {"classes": 262144, "hidden": 64, "tokens": range(100, 200)}),
        Case("five classes", "parity", each | {"classes": 5}, "misaligned"),
        Case("float16", "parity", some | {"dtype": f16}, "sliced"),
        Case("a float16 teacher", "parity", some | odd | {"teacher_dtype": f16}, "transposed"),
        Case("expanded", "parity", each, "expanded"),
        Case("frozen head", "parity", some, frozen=("linear_weight",)),
        Case("frozen input", "parity", each | {"tokens": 3}, frozen=("input",)),
        Case("past 2^31", "parity", wide, pieces=16),
        Case("v151936", "common", qwen3),
    ]
