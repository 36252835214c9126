"""The peers of the optimizers. Each steps parameters of its own."""

from typing import Any

import torch
from torch import Tensor

import justgoal_kernels as jg

from .contest import Contest, Function, Peer


def _optimizer(kind: Any, state: str = "exp_avg", **options: Any) -> Peer:
    def peer(case: Any) -> Function:
        params = [torch.nn.Parameter(param.clone()) for param in case.params]
        for param, grad in zip(params, case.grads, strict=True):
            param.grad = grad
        optimizer = kind(params, case.lr, **options)

        def step(_: Any) -> tuple[Tensor, Tensor]:
            optimizer.step()
            return params[0], optimizer.state[params[0]][state]

        return step

    return peer


_FUSED = _optimizer(torch.optim.AdamW, fused=True)
CONTESTS = {
    "adamw": Contest(
        {"jg": _optimizer(jg.optim.AdamW), "fused": _FUSED, "foreach": _optimizer(torch.optim.AdamW, foreach=True)},
        tiny={"shapes": [(64, 64)] * 100},
        tokens=None,
        eager=_FUSED,
    ),
    "muon": Contest(
        {name: _optimizer(library.optim.Muon, "momentum_buffer") for name, library in (("jg", jg), ("torch", torch))},
        tiny={"shapes": [(64, 64)] * 100},
        tokens=None,
    ),
}
