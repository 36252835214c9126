"""The cases of `grouped_mm`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case


def cases() -> list[Case]:
    cases = []
    for form in ("rows", "sums"):
        for rows, groups, depth, width in ((131072, 128, 2048, 1536), (16384, 8, 4096, 14336)):
            params = {"form": form, "rows": rows, "groups": groups, "depth": depth, "width": width, "sizes": "even"}
            cases.append(Case(f"{form} r{rows} g{groups} k{depth} n{width}", "timed", params))
            cases.append(Case(f"{form} g{groups} common", "common", params))
    for form in ("rows", "columns", "sums"):
        some: dict[str, Any] = {"form": form, "rows": range(500, 2000), "groups": range(3, 9)}
        some |= {"depth": range(72, 600, 8), "width": range(264, 600, 8)}
        odd = some | {"depth": range(1, 300, 2), "width": range(1, 300, 2)}
        cases += [
            Case(form, "parity", some),
            Case(form, "parity", some).with_underflow("mat_a"),
            Case(f"{form} on tile edges", "parity", some | {"sizes": "tiles", "transposed": False}, "sliced"),
            Case(f"{form} odd", "parity", odd | {"dtype": torch.float16, "bias": torch.float16}, "ragged"),
            Case(f"{form} one group", "parity", some | {"sizes": "one", "offsets": torch.int64}, "transposed"),
            Case(f"{form} float32 out", "parity", some | {"wide": True, "bias": torch.float32}, "misaligned"),
            Case(f"{form} many groups", "parity", some | {"groups": range(1100, 1300), "depth": 24, "width": 40}),
            Case(f"{form} frozen a", "parity", odd | {"rows": 3}, "expanded", frozen=("mat_a",)),
            Case(f"{form} frozen b", "parity", some | {"bias": torch.bfloat16}, frozen=("mat_b", "bias")),
        ]
    large = {"rows": 2**19 + 1, "groups": 1, "sizes": "even"}
    return [
        *cases,
        Case("past 2^31, input", "parity", large | {"depth": 4096, "width": 16}, frozen=("mat_b",), pieces=16),
        Case("past 2^31, output", "parity", large | {"depth": 16, "width": 4096}, pieces=16),
    ]
