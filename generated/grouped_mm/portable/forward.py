"""A grouped GEMM. Each program makes one tile of one group; a table names the tiles where the rows are ragged."""

from torch import Tensor

from generated._shared.gemm.grouped import grouped_gemm
from generated._shared.gemm.portable import GemmConfig, gemm_options

CONFIG = GemmConfig(block_m=128, block_n=256, block_k=64, warps=8, stages=3)


def supports() -> str | None:
    return None


def launch(mat_a: Tensor, mat_b: Tensor, offs: Tensor, bias: Tensor | None, output: Tensor) -> None:
    grouped_gemm(mat_a, mat_b, output, offs, gemm_options(CONFIG), bias)
