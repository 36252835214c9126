"""The cases of `adamw`."""

from typing import Any

import torch

from ...runtime.specs.cases import Case


def cases() -> list[Case]:
    layer = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
    cases = []
    for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
        some: dict[str, Any] = {"shapes": [(), (1,), (3000, 1024)], "count": range(3, 20), "dtype": dtype}
        cases += [
            Case(f"two Llama-8B layers {name}", "timed", {"shapes": 2 * layer, "dtype": dtype, "lr": 1e-3}),
            Case(name, "parity", some),
            Case(f"{name} many", "parity", some | {"count": range(130, 400), "maximize": True}),
            Case(f"{name} one", "parity", some | {"shapes": [(4097,)], "count": 0, "betas": (0.0, 0.5), "eps": 0.1}),
            Case(f"{name} late", "parity", some | {"steps": (999, 250000)}),
            Case(f"{name} tiny", "parity", some | {"size": 1e-7, "lr": 3e-8}),
            Case(f"{name} scaled", "parity", some | {"tensors": True, "found_inf": 0.0}, "misaligned"),
            Case(f"{name} skipped", "parity", some | {"found_inf": 2.0}),
            Case(f"{name} stochastic", "parity", some | {"stochastic": True, "betas": (0.8, 0.95)}, "transposed"),
            Case(f"{name} float16 gradients", "parity", some | {"grads": torch.float16, "states": torch.float32}),
            Case(f"{name} common", "common", {"shapes": layer, "dtype": dtype}),
        ]
    return [*cases, Case("float16", "parity", {"count": 5, "dtype": torch.float16}, "expanded")]
