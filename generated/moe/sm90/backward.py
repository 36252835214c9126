"""The backward of a mixture of experts on the persistent core, which sorts the pairs again.

One product carries the gathered gradient back through the down projection. Its epilogue makes the gate again, and gives
the projection's gradient, the weighted hidden values and the routing weights' gradients. The two products for the
experts' weights gather their tokens along the sum. Wide experts read copies in the pairs' order instead.
"""

from torch import Tensor

from justgoal_kernels.launch import CudaFile, cdiv, scratch
from justgoal_kernels.triton_lib import (
    TILE_WIDTH,
    Core,
    Gate,
    combine,
    group_totals,
    in_order,
    pair_buffers,
    route,
    routing_gradients,
)

GATE = 2  # the blocks of a cluster
SUMS = 2
WIDE = 2048  # inner channels, above which the tokens are read so often that a copy beats gathering
LONG = 8192  # a sum this long makes few tiles, which single blocks share out more evenly

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    grad_output: Tensor, input: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor,
    top_k_weights: Tensor, down_bias: Tensor | None, projected: Tensor, activation: int, interleaved: bool,
    alpha: float, limit: float, grad_input: Tensor | None, grad_gate_up_proj: Tensor | None,
    grad_down_proj: Tensor | None, grad_top_k_weights: Tensor | None, grad_gate_up_bias: Tensor | None,
    grad_down_bias: Tensor | None,
) -> None:  # fmt: skip
    (experts, width, inner), count = down_proj.shape, top_k_index.numel()
    ends, pairs, tokens = routes = route(top_k_index, experts)
    weighted, results = pair_buffers(count, down_proj, grad_input, grad_gate_up_proj, grad_down_proj)
    onward = any(each is not None for each in (grad_input, grad_gate_up_proj, grad_gate_up_bias))
    for_projected = scratch(count, 2 * inner, dtype=input.dtype) if onward else None
    shares = None if grad_top_k_weights is None else scratch(cdiv(inner, TILE_WIDTH), count)
    gate, sums = Gate(activation, interleaved, alpha, limit), Core(kernels, SUMS).sums
    copy = scratch(count, width, dtype=input.dtype) if inner > WIDE else None

    grads, read = (grad_output, routes) if copy is None else in_order(grad_output, routes, copy)
    saved, slopes = gate.sides(projected), gate.sides(for_projected)
    Core(kernels, GATE).gate_backward(grads, down_proj, saved, slopes, weighted, gate, read, top_k_weights, shares)
    if grad_top_k_weights is not None and shares is not None:
        routing_gradients(shares, top_k_index, grad_output, down_bias, grad_top_k_weights, experts)
    if grad_down_bias is not None:
        group_totals(grad_output, grad_down_bias, ends, tokens, top_k_weights, pairs)
    if grad_down_proj is not None and weighted is not None:
        sums(grads, weighted, grad_down_proj, ends, read.tokens)
    if for_projected is None:
        return
    if grad_gate_up_bias is not None:
        group_totals(for_projected, grad_gate_up_bias, ends)
    if grad_input is not None and results is not None:
        Core(kernels, 1 if 2 * inner >= LONG else 2).rows(for_projected, gate_up_proj, results, ends, None, pairs)
        combine(results, top_k_index, None, grad_input, experts)
    if grad_gate_up_proj is not None:
        inputs = input if copy is None else in_order(input, routes, copy)[0]
        sums(inputs, for_projected, grad_gate_up_proj.mT, ends, read.tokens)
