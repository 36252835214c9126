"""Attention backward with dropout for Hopper: attention's passes.py, which makes the mask again."""

from torch import Tensor

from generated._shared.attention.dropout import dropout_of
from generated._shared.attention.kernel_backward import Gradients
from generated._shared.attention.tiles import Visibility
from generated._shared.hopper_attention.passes import run_passes


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor,
    grad_lse: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    document_ids: Tensor | None,
    seeds: Tensor,
    output: Tensor,
    lse: Tensor,
    scale: float,
    left: int,
    right: int,
    bottom_right: bool,
    softcap: float,
    dropout_p: float,
    grad_query: Tensor | None,
    grad_key: Tensor | None,
    grad_value: Tensor | None,
    grad_sinks: Tensor | None,
) -> None:
    visibility, dropout = Visibility(left, right, bottom_right, document_ids), dropout_of(query, seeds, dropout_p)
    grads = Gradients(grad_query, grad_key, grad_value, grad_sinks)
    run_passes(
        grad_output, grad_lse, query, key, value, sinks, output, lse, visibility, 0, scale, softcap, grads, dropout
    )
