"""The cases that the rotary ops share."""

from typing import Any

import torch

from ...runtime.specs.cases import Case


def rotary_cases() -> list[Case]:
    f16, f32 = torch.float16, torch.float32
    some: dict[str, Any] = {"batch": 2, "length": range(50, 700), "heads": 9, "key_heads": 3}
    variations: dict[str, dict[str, Any]] = {
        "halves": {},
        "interleaved": {"interleaved": True},
        "per pair": {"per_pair": True, "dim": 64},
        "interleaved per pair": {"interleaved": True, "per_pair": True, "dim": 80},
        "partial": {"dim": 256, "rotary_dim": 64},
        "partial interleaved": {"dim": 96, "rotary_dim": 24, "interleaved": True},
        "odd": {"dim": 31, "rotary_dim": 18, "per_pair": True},
    }
    found = [Case("b4 s4096 h32/8 d128", "timed", {"batch": 4, "length": 4096, "repeated": True}, "swapped")]
    for name, params in variations.items():
        found += [
            Case(name, "parity", some | params | {"per_sample": True}, "swapped"),
            Case(f"{name} float16", "parity", some | params | {"dtype": f16, "angles": f32}, "sliced"),
            Case(f"{name} float32", "parity", some | params | {"dtype": f32, "length": range(1, 9)}, "ragged"),
        ]
    found += [
        Case("expanded", "parity", some | {"dim": 96}, "expanded"),
        Case("transposed", "parity", some | {"dim": 2}, "transposed"),
        Case("misaligned", "parity", some | {"dim": 1024}, "misaligned"),
        Case("q alone", "parity", some, graded=(0,)),
        Case("k alone", "parity", some, graded=(1,)),
        Case("frozen q", "parity", some, frozen=("q",)),
        Case("frozen k", "parity", some, frozen=("k",)),
        Case("batch 70,000", "parity", {"batch": 70000, "length": 1, "heads": 2, "key_heads": 1, "per_sample": True}),
        Case("past 2^31", "parity", {"batch": 129, "length": 4096, "key_heads": 1}, "swapped", pieces=16),
    ]
    return found + [
        Case(f"d{dim}", "common", {"batch": 1, "length": 4096, "dim": dim}, "swapped") for dim in (64, 128, 256)
    ]
