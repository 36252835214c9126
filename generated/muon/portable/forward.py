"""A Muon step, with the symmetric products in Triton."""

from typing import Any

from torch import Tensor

from justgoal_kernels.triton_lib import matrix_tiling, muon_step, stacked_product

TILE = (128, 256, 64, 8, 3)  # rows, columns, depth, warps, stages; the columns are a multiple of the rows


def product(a: Tensor, b: Tensor, out: Tensor, symmetric: bool, polynomial: Any) -> None:
    stacked_product(a, b, out, symmetric, polynomial, matrix_tiling(*TILE))


def supports() -> str | None:
    return None


def launch(
    params: list[Tensor], grads: list[Tensor], momenta: list[Tensor], eps: Tensor, lr_tensor: Tensor | None,
    nesterov: bool, iterations: int, adjustment: int, linear: float, cubic: float, quintic: float,
    lr: float, momentum: float, weight_decay: float,
) -> None:  # fmt: skip
    options = (nesterov, iterations, adjustment, [linear, cubic, quintic], [lr, momentum, weight_decay])
    muon_step(product, [params, grads, momenta], eps, lr_tensor, *options)
