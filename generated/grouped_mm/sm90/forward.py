"""A grouped GEMM on a persistent kernel whose clusters take tiles of up to 256 x 256 from a queue.

Ragged rows lie along wgmma's N, so a group is padded only to 16 rows. queued.py says which calls the kernel takes.
"""

from torch import Tensor

from generated.grouped_mm.sm90.queued import Gemm, run_gemms
from justgoal_kernels.launch import CudaFile

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(mat_a: Tensor, mat_b: Tensor, offs: Tensor, bias: Tensor | None, output: Tensor) -> None:
    run_gemms(kernels, [Gemm(mat_a, mat_b, output)], offs, bias)
