"""LayerNorm backward, in one pass over the data.

Persistent blocks take the rows through a ring in shared memory. Each thread keeps its columns' shares of the weight's
and the bias's gradients in registers, and a second kernel adds those up.
"""

from torch import Tensor

from generated._shared.rows.hopper import ring_options, row_group
from justgoal_kernels.launch import CudaFile, cdiv, scratch, target

PACKS = 3  # of 16 bytes, per thread
BLOCK = 256  # threads, unless one row needs more
STAGES = 2

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    count, width = input.shape
    options = ring_options(input, row_group(input, PACKS, BLOCK, 512), 2, 2, STAGES) | {"overlap": True}
    options |= {name: (input if each is None else each).dtype for name, each in (("WEIGHT", weight), ("BIAS", bias))}
    blocks = min(cdiv(count, options["ROWS"]), target().sm_count)
    shares = [None if total is None else scratch(blocks, width) for total in (grad_weight, grad_bias)]
    kernels.run(
        "layer_norm_backward",
        blocks,
        grad_output,
        input,
        weight,
        mean,
        rstd,
        grad_input,
        *shares,
        count,
        grad_output.stride(0),
        input.stride(0),
        **options,
    )
    if grad_weight is not None or grad_bias is not None:
        options |= {"threads": 256, "shared": 0}
        kernels.run("layer_norm_add_shares", (cdiv(width, 32), 2), *shares, grad_weight, grad_bias, blocks, **options)
