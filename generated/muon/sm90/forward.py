"""A Muon step on Hopper's persistent GEMM. Of a symmetric GEMM it makes the lower squares, and stores them twice."""

from typing import Any

from torch import Tensor

from generated._shared.gemm.hopper import HopperGemm, suits_hopper_gemm
from generated._shared.gemm.portable import GemmConfig, gemm_options
from generated.muon.portable.step import batched_gemm, muon_step
from justgoal_kernels.launch import CudaFile

TRITON_CONFIG = GemmConfig(block_m=128, block_n=256, block_k=64, warps=8, stages=4)

kernels = CudaFile(__file__)


def gemm(a: Tensor, b: Tensor, out: Tensor, symmetric: bool, polynomial: Any) -> None:
    if suits_hopper_gemm(a, b, out):
        arguments = (a, *a.shape, b.shape[2], *(polynomial or (0.0, 0.0, 0.0)))
        macros = {"SYMMETRIC": symmetric, "POLYNOMIAL": polynomial is not None}
        HopperGemm(kernels, 2).run("muon_gemm", a, None, [b.mT], *arguments, tma_output=out, **macros)
    else:
        batched_gemm(a, b, out, symmetric, polynomial, gemm_options(TRITON_CONFIG))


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
