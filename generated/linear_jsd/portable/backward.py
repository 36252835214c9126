"""The backward of the divergence between two heads.

Gradients that the forward made early are only scaled and rounded. For any other, each block's logits are recomputed,
overwritten with their gradient, and carried back by cuBLAS.
"""

from torch import Tensor

from generated._shared.common.scaling import rescale
from generated._shared.losses.lm_head import head_gradients
from generated.linear_jsd.portable.rows import row_options, run_rows

TOKENS = 2048  # per block
WARPS = 16
PER_THREAD = 1


def supports() -> str | None:
    return None


def launch(
    grad_loss: Tensor,
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    early_input: Tensor | None,
    early_linear_weight: Tensor | None,
    beta: float,
    temperature: float,
    summed: bool,
    lift: float,
    grad_input: Tensor | None,
    grad_linear_weight: Tensor | None,
) -> None:
    pairs = [(early_input, grad_input), (early_linear_weight, grad_linear_weight)]
    for early, gradient in pairs:
        if early is not None and gradient is not None:
            rescale(early, gradient, grad_loss, factor=1 / lift)
    missing = [gradient if early is None else None for early, gradient in pairs]
    if any(gradient is not None for gradient in missing):
        options = row_options(len(linear_weight), beta, temperature, WARPS, PER_THREAD)
        options |= {"losses": None, "grad_loss": grad_loss, "factor": 1 / temperature, "PER_TOKEN": not summed}
        blocks = head_gradients(input, linear_weight, TOKENS, [*missing, None])
        run_rows(blocks, teacher_input, teacher_weight, **options)
