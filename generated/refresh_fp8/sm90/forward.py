"""One block for each tile of 128 x 128. It hashes the tile in registers, and quantises it only if it has changed."""

from torch import Tensor

from justgoal_kernels.launch import CudaFile

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(weight: Tensor, data: Tensor, scale: Tensor, transposed: Tensor, fingerprint: Tensor) -> None:
    group_stride = weight.stride(0) if weight.ndim == 3 else 0
    kernels.run(
        "refresh_fp8",
        scale.numel(),
        *(weight, group_stride, weight.stride(-2), *weight.shape[-2:], data, transposed, scale, fingerprint),
        threads=256,
        shared=160,
        overlap=True,
        SOURCE=weight.dtype,
    )
