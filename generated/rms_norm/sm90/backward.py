"""RMSNorm backward, in one pass over the data.

Persistent blocks stride over the rows. Each thread streams its own columns through a ring in shared memory with
cp.async, and keeps its share of the weight gradient in registers. A second kernel, whose launch overlaps the first,
adds the blocks' shares in a fixed order.
"""

from torch import Tensor

from generated._shared.rows.hopper import ring_options, row_group
from justgoal_kernels.launch import CudaFile, cdiv, scratch, target

PACKS = 2  # of 16 bytes, per thread
BLOCK = 256  # threads, unless one row needs more
STAGES = 2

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
    options = ring_options(input, row_group(input, PACKS, BLOCK, 512), 2, 1, STAGES)
    options |= {"WEIGHT": (input if weight is None else weight).dtype, "overlap": True}
    blocks = min(cdiv(count, options["ROWS"]), target().sm_count)
    shares = None if grad_weight is None else scratch(blocks, width)
    kernels.run(
        "rms_norm_backward",
        blocks,
        grad_output,
        input,
        weight,
        rstd,
        grad_input,
        shares,
        count,
        grad_output.stride(0),
        input.stride(0),
        weight_offset,
        **options,
    )
    if grad_weight is not None:
        options |= {"threads": 256, "shared": 0}
        kernels.run("rms_norm_add_shares", cdiv(width, 32), shares, grad_weight, blocks, **options)
