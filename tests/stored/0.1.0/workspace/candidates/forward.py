"""RMSNorm forward. A group of threads holds one row in registers, as 16-byte packs, so the input is read once."""

from torch import Tensor

from justgoal_kernels.launch import CudaFile, cdiv
from justgoal_kernels.triton_lib import row_group

PACKS = 4  # per thread
BLOCK = 128  # threads, unless one row needs more

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    input: Tensor, weight: Tensor | None, eps: float, weight_offset: float, output: Tensor, rstd: Tensor
) -> None:
    layout = row_group(input, PACKS, BLOCK, 1024)
    kernels.run(
        "rms_norm_forward", cdiv(len(input), layout["ROWS"]), input, weight, output, rstd,
        len(input), input.stride(0), eps, weight_offset, overlap=True, **layout,
        WEIGHT=(input if weight is None else weight).dtype, WEIGHTED=weight is not None,
    )  # fmt: skip
