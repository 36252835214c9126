"""Attention backward for Hopper, with the same bits on every run: the passes of passes.py."""

from torch import Tensor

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
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    output: Tensor,
    lse: Tensor,
    max_q: int,
    scale: float,
    left: int,
    right: int,
    bottom_right: bool,
    softcap: float,
    grad_query: Tensor | None,
    grad_key: Tensor | None,
    grad_value: Tensor | None,
    grad_sinks: Tensor | None,
) -> None:
    visibility = Visibility(left, right, bottom_right, document_ids, cu_seq_q, cu_seq_k)
    grads = Gradients(grad_query, grad_key, grad_value, grad_sinks)
    run_passes(grad_output, grad_lse, query, key, value, sinks, output, lse, visibility, max_q, scale, softcap, grads)
