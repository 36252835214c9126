"""The cases of `moe`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case
from ..experts.moe import MOST_CHOICES, MOST_EXPERTS
from ..experts.moe_reference import GPT_OSS
from ..mlp import glu


def cases() -> list[Case]:
    oss = {"activation": GPT_OSS, "interleaved": True, "transposed": True, "biases": torch.bfloat16}
    models: dict[str, dict[str, Any]] = {
        "t16384 h2048 i768 e128 k8": {"tokens": 16384, "hidden": 2048, "inner": 768, "experts": 128, "top": 8},
        "t8192 h4096 i14336 e8 k2": {"tokens": 8192, "hidden": 4096, "inner": 14336, "experts": 8, "top": 2},
        "t8192 h2880 i2880 e32 k4 gpt-oss": {"tokens": 8192, "hidden": 2880, "inner": 2880, "experts": 32, "top": 4}
        | oss,
    }
    cases = [Case(name, "timed", params) for name, params in models.items()]
    cases += [Case(f"{name} common", "common", params) for name, params in models.items()]
    cases.append(Case(f"{cases[0].name} skewed", "timed", {**cases[0].params, "routing": "skewed"}))
    uneven = {"tokens": 4096, "hidden": 1028, "inner": 516, "experts": 32, "top": 4}
    cases.append(Case("t4096 h1028 i516 e32 k4", "timed", uneven))
    for name, least in (("fine", 136), ("coarse", 2056)):
        some: dict[str, Any] = {"tokens": range(300, 900), "experts": range(5, 12), "top": range(2, 5)}
        some |= {"hidden": range(264, 400, 8), "inner": range(least, least + 200, 8)}
        odd = some | {"hidden": range(33, 200, 2), "inner": range(least + 1, least + 99, 2), "dtype": torch.float16}
        biased = {"biases": torch.float32, "weights": torch.float32}
        cases += [
            Case(name, "parity", some),
            Case(name, "parity", some).with_underflow("input"),
            Case(f"{name} gpt-oss", "parity", some | oss | {"limit": 1.5, "alpha": 1.2, "routing": "sparse"}, "sliced"),
            Case(f"{name} odd", "parity", odd | biased | {"activation": glu.GELU, "routing": "foreign"}, "ragged"),
            Case(f"{name} foreign", "parity", some | biased | {"routing": "foreign", "interleaved": True}),
            Case(f"{name} float16", "parity", some | {"dtype": torch.float16, "activation": glu.GELU}),
            Case(f"{name} odd interleaved", "parity", odd | {"interleaved": True, "batch": 2}, "swapped"),
            Case(f"{name} one expert", "parity", some | {"routing": "one", "transposed": True}, "transposed"),
            Case(f"{name} one token", "parity", some | {"tokens": 1, "top": 5, "index": torch.int32}, "misaligned"),
            Case(f"{name} top 1", "parity", some | {"top": 1, "activation": glu.GELU_TANH}, "expanded"),
            Case(f"{name} frozen experts", "parity", some | biased, frozen=("gate_up_proj", "down_proj", "down_bias")),
            Case(f"{name} frozen tokens", "parity", some, frozen=("input", "top_k_weights", "gate_up_proj")),
        ]
    small = {"hidden": 40, "inner": 24, "routing": "skewed"}
    few = {"tokens": range(200, 400), "experts": 8, "top": 2, "hidden": 264, "inner": range(520, 760, 8)}
    large = {"tokens": 2**16 + 1, "experts": 8, "top": 8}
    weights = {"tokens": 600, "experts": 257, "top": 4, "hidden": 2048, "inner": 2048}
    return [
        *cases,
        Case("odd", "parity", {"tokens": 300, "hidden": 75, "inner": 45, "experts": 5, "top": 2}).with_underflow(
            "input"
        ),
        Case("few pairs, gpt-oss", "parity", few | oss | {"limit": 1.5, "routing": "foreign"}),
        Case("few pairs", "parity", few),
        Case("most experts", "parity", small | {"tokens": 300, "experts": MOST_EXPERTS, "top": MOST_CHOICES}),
        Case("many tokens", "parity", small | {"tokens": range(66000, 70000), "experts": 3, "top": 2}),
        Case("past 2^31, projected", "parity", large | {"hidden": 64, "inner": 2056}, pieces=16),
        Case("past 2^31, pairs", "parity", large | {"hidden": 4096, "inner": 16}, pieces=16),
        Case("past 2^31, weights", "parity", weights, frozen=("gate_up_proj", "down_proj"), pieces=2),
    ]
