"""The backward of a residual addition and RMSNorm: RMSNorm's, with the total's own gradient as a third stream.

Persistent blocks take the rows through a ring in shared memory, and a second kernel adds their shares of the weight's
gradient.
"""

from torch import Tensor

from generated._shared.rows.hopper import ring_options, row_group
from generated._shared.rows.tiles import row_stride
from justgoal_kernels.launch import CudaFile, cdiv, scratch, target

PACKS = 2  # of 16 bytes, per thread
BLOCK = 256  # threads, unless one row needs more
STAGES = 2

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor | None,
    grad_total: Tensor | None,
    total: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    weight_offset: float,
    grad_residual: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    options = ring_options(total, row_group(total, PACKS, BLOCK, 512), 3, 1, STAGES)
    options |= {"WEIGHT": (total if weight is None else weight).dtype, "overlap": True}
    blocks = min(cdiv(len(total), options["ROWS"]), target().sm_count)
    shares = None if grad_weight is None else scratch(blocks, total.shape[1])
    matrices = (grad_output, grad_total, total)
    arguments = (*matrices, weight, rstd, grad_residual, shares, len(total), *map(row_stride, matrices), weight_offset)
    kernels.run("add_rms_norm_backward", blocks, *arguments, **options)
    if grad_weight is not None:
        options |= {"threads": 256, "shared": 0}
        kernels.run("add_rms_norm_add_shares", cdiv(len(grad_weight), 32), shares, grad_weight, blocks, **options)
