"""The backward of RMSNorm and the rotary embedding: one pass over k, and one over q. rstd is recomputed.

Persistent blocks take the heads through a ring in shared memory. A thread holds a channel and its partner, so the
rotation needs no exchange. A second kernel adds the blocks' shares of the weight's gradient.
"""

from torch import Tensor

from generated._shared.rotary.rotation import head_rows
from generated._shared.rows.hopper import ring_options, row_group
from justgoal_kernels.launch import CudaFile, cdiv, scratch, target

BLOCK = 384  # threads
STAGES = 3

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    grad_q_out: Tensor | None,
    grad_k_out: Tensor | None,
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    weight_offset: float,
    grad_q: Tensor | None,
    grad_k: Tensor | None,
    grad_q_weight: Tensor | None,
    grad_k_weight: Tensor | None,
) -> None:
    batch, _, length, dim = q.shape
    sides = ((grad_k_out, k, k_weight, grad_k, grad_k_weight), (grad_q_out, q, q_weight, grad_q, grad_q_weight))
    sums = []
    for grad_out, input, weight, grad_input, grad_weight in sides:
        if grad_input is None and grad_weight is None:
            continue
        options = ring_options(input[0, 0], row_group(input[0, 0], 2, BLOCK, 32), 2, 0, STAGES)
        options |= {
            "WEIGHT": (input if weight is None else weight).dtype,
            "COS": cos.dtype,
            "SIN": sin.dtype,
            "HEADS": input.shape[1],
            "PER_PAIR": cos.shape[2] < dim,
            "overlap": True,
        }
        count = batch * length * input.shape[1]
        blocks = min(cdiv(count, options["ROWS"]), target().sm_count)
        shares = None if grad_weight is None else scratch(blocks, dim)
        tensors = (grad_out, input, grad_input, cos, sin)
        strided = [value for tensor in tensors for value in head_rows(tensor) or (None, 0, 0, 0)]
        kernels.run(
            "qk_norm_rope_backward", blocks, *strided, weight, shares, count, batch, eps, weight_offset, **options
        )
        if grad_weight is not None:
            sums.append(((shares, grad_weight, blocks), options | {"threads": 256, "shared": 0}))
    for arguments, options in sums:
        kernels.run("qk_norm_rope_add_shares", dim // 32, *arguments, **options)
