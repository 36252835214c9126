"""The cases of `cross_entropy`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case
from ._losses import EVERYTHING_IN_FLOAT32, VARIATIONS


def cases() -> list[Case]:
    f16, f32 = torch.float16, torch.float32
    timed = [(8192, 128256), (16384, 32000), (8192, 50257), (131072, 256)]
    cases = [Case(f"{tokens}x{classes}", "timed", {"tokens": tokens, "classes": classes}) for tokens, classes in timed]
    sizes = {"few": range(2, 512), "aligned": range(512, 40000, 8), "ragged": range(513, 40000, 2)}
    # In a short row, the sum over its unaligned ends is much of the smoothing's.
    smoothed = {"dtype": f32, "reduction": "none", "label_smoothing": 0.9}
    for size, classes in sizes.items():
        some: dict[str, Any] = {"tokens": range(100, 500), "classes": classes}
        cases += [Case(f"{size} {name}", "parity", some | each) for name, each in VARIATIONS.items()]
        cases += [
            Case(f"{size} float16", "parity", some | {"dtype": f16, "reduction": "sum"}, "sliced"),
            Case(f"{size} float32", "parity", some | {"dtype": f32, "reduction": "none"}, "ragged"),
            Case(f"{size} float32 everything", "parity", some | EVERYTHING_IN_FLOAT32),
            Case(f"{size} float32 smoothing", "parity", some | smoothed | {"classes": classes[8:24]}),
            Case(f"{size} swapped", "parity", some | {"batch": 2, "reduction": "none"}, "swapped"),
            Case(f"{size} expanded", "parity", some | {"reduction": "none"}, "expanded"),
            Case(f"{size} masked", "parity", some | {"masked": True, "tokens": 3}, "misaligned"),
        ]
    cases += [
        Case("confident", "parity", {"tokens": 300, "classes": 32000, "lead": 18.0, "reduction": "none"}),
        Case("50257", "parity", {"tokens": 130, "classes": 50257}),
        Case("many tokens", "parity", {"tokens": 70001, "classes": 5, "ignored": 0.5}),
        Case("past 2^31", "parity", {"tokens": 16800, "classes": 128257, "reduction": "none"}, pieces=16),
    ]
    return cases + [
        Case(f"{classes} {dtype}", "common", {"tokens": 4096, "classes": classes, "dtype": dtype})
        for classes in (128256, 50257)
        for dtype in (torch.bfloat16, f32)
    ]
