"""Log-probabilities, entropy and argmax. cuBLAS makes a block's logits, and a program per token reads them once."""

from torch import Tensor

from generated.token_logprobs.portable.logprobs import logprobs_forward


def supports() -> str | None:
    return None


def launch(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    temperature: float,
    softcap: float,
    ignore_index: int,
    logprobs: Tensor,
    entropy: Tensor,
    argmax: Tensor,
    statistics: Tensor,
) -> None:
    results = [logprobs, entropy, argmax, statistics]
    logprobs_forward(input, linear_weight, linear_bias, target, temperature, softcap, ignore_index, results)
