"""The backward of log-probabilities and entropy.

Each block's logits are made again, overwritten with their gradient from the saved statistics, and carried back by
cuBLAS.
"""

import triton
import triton.language as tl
from torch import Tensor

from justgoal_kernels.launch import cdiv, run_triton
from justgoal_kernels.triton_lib import exp, head_gradients, load_label, load_logits, load_statistics, through_cap

TOKENS = 4096  # per block
BLOCK = 4096  # logits per program


@triton.jit(do_not_specialize=["first", "ignore_index"])
def token_logprobs_gradient_rows(
    logits, bias, target, statistics, grad_logprobs, grad_entropy, first, stride: tl.int64, sharpness, softcap,
    ignore_index, classes, BLOCK: tl.constexpr,
):  # fmt: skip
    row, part = tl.program_id(0) // tl.cdiv(classes, BLOCK), tl.program_id(0) % tl.cdiv(classes, BLOCK)
    token, columns = row.to(tl.int64) + first, part * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + row * stride + columns
    # Rows are padded, and whole groups of 8 load faster. The bias has no padding.
    inside = columns < (stride if bias is None else classes)
    z = load_logits(pointers, bias, columns, inside, softcap)
    peak, log_sum, entropy = load_statistics(statistics, token)
    log_p = (z * sharpness - peak) - log_sum
    p, result = exp(log_p), tl.zeros((BLOCK,), tl.float32)
    if grad_logprobs is not None:
        label, counts, _ = load_label(target, token, classes, ignore_index)
        result = tl.load(grad_logprobs + token, counts, 0.0) * tl.where(columns == label, 1.0 - p, -p)
    if grad_entropy is not None:
        result -= tl.load(grad_entropy + token) * p * (tl.maximum(log_p, -200.0) + entropy)
    tl.store(pointers, through_cap(result, z, softcap) * sharpness, inside)


def supports() -> str | None:
    return None


def launch(
    grad_logprobs: Tensor | None, grad_entropy: Tensor | None, input: Tensor, linear_weight: Tensor,
    linear_bias: Tensor | None, target: Tensor, statistics: Tensor,
    temperature: float, softcap: float, ignore_index: int,
    grad_input: Tensor | None, grad_linear_weight: Tensor | None, grad_linear_bias: Tensor | None,
) -> None:  # fmt: skip
    classes = len(linear_weight)
    for first, logits in head_gradients(
        input, linear_weight, TOKENS, (grad_input, grad_linear_weight, grad_linear_bias)
    ):
        run_triton(
            token_logprobs_gradient_rows, len(logits) * cdiv(classes, BLOCK), logits, linear_bias, target, statistics,
            grad_logprobs, grad_entropy, first, logits.stride(0), 1 / temperature, softcap or None, ignore_index,
            classes, BLOCK=BLOCK,
        )  # fmt: skip
