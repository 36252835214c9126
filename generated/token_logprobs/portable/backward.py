"""The backward of log-probabilities and entropy.

Each block's logits are recomputed, overwritten with their gradient from the saved statistics, and carried back by
cuBLAS.
"""

from torch import Tensor

from generated.token_logprobs.portable.logprobs import logprobs_backward


def supports() -> str | None:
    return None


def launch(
    grad_logprobs: Tensor | None,
    grad_entropy: Tensor | None,
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    statistics: Tensor,
    temperature: float,
    softcap: float,
    ignore_index: int,
    grad_input: Tensor | None,
    grad_linear_weight: Tensor | None,
    grad_linear_bias: Tensor | None,
) -> None:
    logprobs_backward(
        grad_logprobs,
        grad_entropy,
        input,
        linear_weight,
        linear_bias,
        target,
        statistics,
        temperature,
        softcap,
        ignore_index,
        [grad_input, grad_linear_weight, grad_linear_bias],
    )
