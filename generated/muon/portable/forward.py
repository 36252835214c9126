"""A Muon step, with the symmetric GEMMs in Triton."""

from typing import Any

from torch import Tensor

from generated._shared.gemm.portable import GemmConfig, gemm_options
from generated.muon.portable.step import batched_gemm, muon_step

CONFIG = GemmConfig(block_m=128, block_n=256, block_k=64, warps=8, stages=3)  # block_n is a multiple of block_m


def gemm(a: Tensor, b: Tensor, out: Tensor, symmetric: bool, polynomial: Any) -> None:
    batched_gemm(a, b, out, symmetric, polynomial, gemm_options(CONFIG))


def supports() -> str | None:
    return None


def launch(
    params: list[Tensor],
    grads: list[Tensor],
    momenta: list[Tensor],
    eps: Tensor,
    lr_tensor: Tensor | None,
    nesterov: bool,
    iterations: int,
    adjustment: int,
    linear: float,
    cubic: float,
    quintic: float,
    lr: float,
    momentum: float,
    weight_decay: float,
) -> None:
    options = (nesterov, iterations, adjustment, [linear, cubic, quintic], [lr, momentum, weight_decay])
    muon_step(gemm, [params, grads, momenta], eps, lr_tensor, *options)
