"""RMSNorm backward, in one pass over the data.

Persistent blocks stride over the rows. Each thread streams its own columns through a ring in shared memory with
cp.async, and keeps its share of the weight gradient in registers. A second kernel, whose launch overlaps the first,
adds the blocks' shares in a fixed order.
"""

from torch import Tensor

from justgoal_kernels.launch import CudaFile, cdiv, next_power_of_2, scratch, target

PACKS = 2  # of 16 bytes, per thread
BLOCK = 256  # threads, unless one row needs more
STAGES = 2  # deeper rings are no faster

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    weight_offset: float,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    count, width = input.shape
    packs = width * input.itemsize // 16
    group = min(max(cdiv(packs, PACKS), 4), 512)
    group = next_power_of_2(group) if group <= 32 else 32 * cdiv(group, 32)
    rows = max(BLOCK // group, 1)
    stage_bytes = group * rows * (32 * cdiv(packs, group) + 4)
    blocks = min(cdiv(count, rows), target().sm_count)
    shares = None if grad_weight is None else scratch(blocks, width)
    macros = {
        "INPUT": input.dtype, "WEIGHT": (input if weight is None else weight).dtype, "WEIGHTED": weight is not None,
        "NEED_INPUT": grad_input is not None, "NEED_WEIGHT": grad_weight is not None,
        "WIDTH": width, "GROUP": group, "ROWS": rows, "STAGES": STAGES,
    }  # fmt: skip
    kernels.run(
        "rms_norm_backward", blocks, grad_output, input, weight, rstd, grad_input, shares,
        count, grad_output.stride(0), input.stride(0), weight_offset,
        threads=group * rows, shared=STAGES * stage_bytes, **macros,  # type: ignore[arg-type]
    )  # fmt: skip
    if grad_weight is not None:
        kernels.run(
            "rms_norm_add_shares", cdiv(width, 32), shares, grad_weight, blocks,
            threads=256, overlap=True, **macros  # type: ignore[arg-type]
        )  # fmt: skip
