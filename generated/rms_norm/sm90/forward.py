"""RMSNorm forward. A group of threads holds one row in registers, as 16-byte packs, so the input is read once."""

from torch import Tensor

from justgoal_kernels.launch import CudaFile, cdiv, next_power_of_2

PACKS = 4  # per thread
BLOCK = 128  # threads, unless one row needs more

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    input: Tensor, weight: Tensor | None, eps: float, weight_offset: float, output: Tensor, rstd: Tensor
) -> None:
    count, width = input.shape
    packs = width * input.itemsize // 16
    group = min(max(cdiv(packs, PACKS), 4), 1024)
    group = next_power_of_2(group) if group <= 32 else 32 * cdiv(group, 32)
    rows = max(BLOCK // group, 1)
    kernels.run(
        "rms_norm_forward", cdiv(count, rows), input, weight, output, rstd, count, input.stride(0), eps, weight_offset,
        threads=group * rows, INPUT=input.dtype, WEIGHT=(input if weight is None else weight).dtype,
        WEIGHTED=weight is not None, WIDTH=width, GROUP=group, ROWS=rows,
    )  # fmt: skip
