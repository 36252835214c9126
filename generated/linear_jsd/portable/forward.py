"""The divergence between two heads, a block of tokens at a time.

cuBLAS makes the block's logits. A program per token takes the loss from them, and overwrites the student's with their
gradient. Two more GEMMs carry that into the early gradients.
"""

import triton
import triton.language as tl
from torch import Tensor

from generated._shared.losses.lm_head import head_blocks
from generated.linear_jsd.portable.rows import row_options, run_rows
from justgoal_kernels.launch import run_triton, scratch

TOKENS = 2048
WARPS = 16
PER_THREAD = 1


@triton.jit(do_not_specialize=["count"])
def _sum(losses, total, count, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        sums += tl.load(losses + index, index < count, 0.0)
    tl.store(total, tl.sum(sums, 0))


def supports() -> str | None:
    return None


def launch(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    beta: float,
    temperature: float,
    summed: bool,
    lift: float,
    loss: Tensor,
    early_input: Tensor | None,
    early_linear_weight: Tensor | None,
) -> None:
    losses = scratch(len(input)) if summed else loss
    factor = None if early_input is None and early_linear_weight is None else lift / temperature
    options = row_options(len(linear_weight), beta, temperature, WARPS, PER_THREAD)
    options |= {"losses": losses, "grad_loss": None, "factor": factor, "PER_TOKEN": False}
    blocks = head_blocks(input, linear_weight, TOKENS, (early_input, early_linear_weight, None))
    run_rows(blocks, teacher_input, teacher_weight, **options)
    if summed:
        run_triton(_sum, 1, losses, loss, len(losses), BLOCK=2048)
