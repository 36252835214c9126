"""The cases of `causal_conv1d`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case


def cases() -> list[Case]:
    f16, f32 = torch.float16, torch.float32
    some: dict[str, Any] = {"batch": 3, "length": range(200, 1500), "channels": range(520, 1500, 8)}
    documents = {"sequences": (5, 7, 0, 1, 2, 300, 125, 3, 128, 0), "channels": 264}
    states = {"states": True, "bias": True}
    return [
        Case("b2 s8192 c8192 w4", "timed", {"batch": 2, "length": 8192, "channels": 8192}),
        Case("plain", "parity", some, "sliced"),
        Case("float16, width 3", "parity", some | {"dtype": f16, "width": 3, "weight": f32, "bias": True}, "expanded"),
        Case("float32, width 2", "parity", some | {"dtype": f32, "width": 2, "channels": 77, "silu": False}, "ragged"),
        Case("states", "parity", some | states, "transposed"),
        Case("one token", "parity", some | states | {"length": 1, "batch": 70000, "channels": 8}, "misaligned"),
        Case("documents", "parity", documents | {"unused": 70}),
        Case("documents, states", "parity", documents | states | {"unused": 3}),
        Case("state alone", "parity", documents | states, graded=(1,), frozen=("weight", "bias")),
        Case("document ids", "parity", some | {"runs": 12}, "swapped"),
        Case("frozen input", "parity", some | states, graded=(0,), frozen=("input", "initial_state")),
        Case("past 2^31", "parity", {"batch": 33, "length": 8000, "channels": 8192}, pieces=33),
        Case("with ids", "common", {"batch": 1, "length": 4096, "channels": 8192, "runs": 12}),
    ]
