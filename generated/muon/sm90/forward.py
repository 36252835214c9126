"""A Muon step on the persistent core. Of a symmetric product it makes the lower squares, and stores them twice."""

from typing import Any

from torch import Tensor

from justgoal_kernels.launch import CudaFile
from justgoal_kernels.triton_lib import Core, matrix_tiling, muon_step, stacked_product, suits_core

OTHERS = (128, 256, 64, 8, 4)  # in Triton: rows, columns, depth, warps, stages

kernels = CudaFile(__file__)


def product(a: Tensor, b: Tensor, out: Tensor, symmetric: bool, polynomial: Any) -> None:
    if suits_core(a, b, out):
        arguments = (a, *a.shape, b.shape[2], *(polynomial or (0.0, 0.0, 0.0)))
        macros = {"SYMMETRIC": symmetric, "POLYNOMIAL": polynomial is not None}
        Core(kernels, 2).run("muon_product", a, None, [b.mT], *arguments, staged=out, **macros)
    else:
        stacked_product(a, b, out, symmetric, polynomial, matrix_tiling(*OTHERS))


def supports() -> str | None:
    return None


def launch(
    params: list[Tensor], grads: list[Tensor], momenta: list[Tensor], eps: Tensor, lr_tensor: Tensor | None,
    nesterov: bool, iterations: int, adjustment: int, linear: float, cubic: float, quintic: float,
    lr: float, momentum: float, weight_decay: float,
) -> None:  # fmt: skip
    options = (nesterov, iterations, adjustment, [linear, cubic, quintic], [lr, momentum, weight_decay])
    muon_step(product, [params, grads, momenta], eps, lr_tensor, *options)
