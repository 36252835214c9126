"""The cases that the norms share."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...runtime.specs.cases import Case


def norm_cases(timed: Sequence[tuple[int, int]], extra: Mapping[str, Mapping[str, Any]]) -> list[Case]:
    """`extra` names an op's own variations: the arguments of a `Case`, which is made for each kind of width."""
    f16, f32 = torch.float16, torch.float32
    found = [Case(f"{count}x{width}", "timed", {"rows": count, "width": width}) for count, width in timed]
    widths = {
        "narrow": range(8, 257, 8),
        "medium": range(520, 1025, 8),
        "wide": range(2056, 8193, 8),
        "odd": range(9, 5000, 2),
    }
    for name, width in widths.items():
        some: dict[str, Any] = {"rows": range(300, 3000), "width": width}
        found += [
            Case(f"{name}", "parity", some | {"eps": 1e-3}),
            Case(f"{name} float16", "parity", some | {"dtype": f16}, layout="sliced"),
            Case(f"{name} float32", "parity", some | {"dtype": f32}, layout="ragged"),
            Case(f"{name} float32 weight", "parity", some | {"weight": f32, "rows": range(9000, 20000)}),
            Case(f"{name} half weight", "parity", some | {"dtype": f32, "weight": torch.bfloat16}, layout="expanded"),
            Case(f"{name} no weight", "parity", some | {"weight": None, "rows": 3}, layout="misaligned"),
            Case(f"{name} frozen weight", "parity", some | {"batch": 2}, layout="swapped", frozen=("weight",)),
            Case(f"{name} frozen input", "parity", some | {"rows": range(1, 40)}, "transposed", frozen=("input",)),
        ]
        for title, fields in extra.items():
            found.append(Case(f"{name} {title}", "parity", **{**fields, "params": some | fields.get("params", {})}))
    found += [
        Case(f"width {width}", "parity", {"rows": range(200, 900), "width": width})
        for width in (8, 64, 512, 2048, 4096, 16383, 16384)
    ]
    found += [
        Case("float32 769", "parity", {"rows": 3, "width": 769, "dtype": f32}),
        Case("float32 8192", "parity", {"rows": range(200, 900), "width": 8192, "dtype": f32}),
        Case("float32 16384", "parity", {"rows": range(200, 900), "width": 16384, "dtype": f32}),
        Case("past 2^31, wide", "parity", {"rows": 2**19 + 1, "width": 4096}, pieces=16),
        Case("past 2^31, narrow", "parity", {"rows": 2**24 + 1, "width": 128}, pieces=16),
    ]
    return found + [
        Case(f"{width} {dtype} {weight}", "common", {"rows": 4096, "width": width, "dtype": dtype, "weight": weight})
        for width in (64, 128, 256, 768, 1024, 1152, 1536, 2048, 2560, 2880, 3072, 3584, 4096, 5120, 7168, 8192)
        for dtype, weight in ((torch.bfloat16, "same"), (torch.bfloat16, f32), (f32, "same"))
    ]
