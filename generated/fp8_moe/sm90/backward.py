"""Two M-grouped and two K-grouped FP8 GEMMs, with the (token, choice) pairs sorted by expert.

The gate's backward quantises the operands of the last three, if its tiles are the blocks of the first weight. Most
others lie in the memory of that weight's gradient, which is written last.
"""

import torch
from torch import Tensor

from generated._shared.experts.routing import route, routing_gradients
from generated._shared.fp8.activations import quantise
from generated._shared.fp8.gates import Routing, gate_backward
from generated._shared.fp8.gemm import Schedule, project, weight_gradients
from generated._shared.fp8.layers import bias_gradient
from generated._shared.fp8.operands import E4M3, UNWANTED, Groups, Spare
from generated._shared.fp8.weights import Together, Weight
from generated._shared.gemm.gates import Gating
from generated.fp8_moe.sm90.combine import combine
from generated.fp8_moe.sm90.projection import gathered_rows
from justgoal_kernels.launch import cdiv, scratch


def supports() -> str | None:
    return None


def _transposed(weight: Weight, kept: Tensor | None, scale: Tensor | None) -> Weight:
    return weight.mT if scale is None else Weight(None, kept, scale.mT, None)


def launch(
    grad_output: Tensor,
    input: Tensor,
    gate_up_weight: Tensor | None,
    gate_up_data: Tensor | None,
    gate_up_scale: Tensor | None,
    gate_up_transposed: Tensor | None,
    down_weight: Tensor | None,
    down_data: Tensor | None,
    down_scale: Tensor | None,
    down_transposed: Tensor | None,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_bias: Tensor | None,
    projected: Tensor | None,
    gate_up_kept: Tensor | None,
    gate_up_kept_scale: Tensor | None,
    down_kept: Tensor | None,
    down_kept_scale: Tensor | None,
    activation: int,
    interleaved: bool,
    alpha: float,
    limit: float,
    grad_input: Tensor | None,
    grad_gate_up_weight: Tensor | None,
    grad_down_weight: Tensor | None,
    grad_top_k_weights: Tensor | None,
    grad_gate_up_bias: Tensor | None,
) -> None:
    gate_up = Weight(gate_up_weight, gate_up_data, gate_up_scale, gate_up_transposed)
    down = Weight(down_weight, down_data, down_scale, down_transposed)
    (experts, width, inner), count, dtype = down.shape, top_k_index.numel(), input.dtype
    for_input, for_first, for_down = (each is not None for each in (grad_input, grad_gate_up_weight, grad_down_weight))
    routes, gate, together = route(top_k_index, experts), Gating(activation, interleaved, alpha, limit), Together()
    wanted = 1 + 2 * (projected is None) + 2 * for_input + 2 * for_first + for_down
    groups, schedule = Groups(count, routes.ends), Schedule.of(wanted * count * width * inner)
    if projected is None:
        projected, matrices = scratch(count, 2 * inner, dtype=dtype), gate_up.matrices(Spare(), together)
        tokens = gathered_rows(input, routes.tokens, groups, Spare(), together)
        project(tokens, [matrices], [projected], [gate_up_bias], groups, schedule)

    # Each `Spare` of the same memory is used only once the steps of the one before have ended.
    lent = grad_gate_up_weight if for_first or not for_input else scratch(count, width, dtype=dtype)
    early, together = Spare(lent), Together()
    reused = scratch(groups.blocks * 132 * max(width * for_first, 3 * cdiv(inner, 128) * 128) + 2048, dtype=E4M3)
    middle = Spare(reused)
    grad_columns, _ = early.by_columns(groups, [width * for_down])
    grad_rows, _ = early.by_rows(groups, [width])
    for_hidden = early.take(count, inner, dtype=dtype)
    quantise(grad_output, grad_rows, grad_columns, groups, together, routes.tokens)
    second = _transposed(down, down_kept, down_kept_scale).matrices(Spare(grad_down_weight), together)
    project(grad_rows, [second], [for_hidden], [None], groups, schedule)

    fused = not interleaved and inner % 128 == 0 and grad_gate_up_bias is None
    widths = [inner, inner] if fused else [2 * inner]
    rows, row_parts = middle.by_rows(groups, [each * for_input for each in widths])
    columns, column_parts = Spare().by_columns(groups, [each * for_first for each in widths])
    hidden, _ = middle.by_columns(groups, [inner * for_down])
    shares = None if grad_top_k_weights is None else scratch(2 * cdiv(inner, 128), count)
    wide = None if fused else scratch(count, 2 * inner, dtype=dtype)
    if not fused:
        row_parts = column_parts = [UNWANTED] * 2
    routing = Routing(routes.pairs, scratch(count, dtype=torch.int32), top_k_weights, shares)
    gates, ups = gate.sides(projected)
    gate_backward(for_hidden, gates, ups, gate, groups, row_parts, column_parts, hidden, routing, wide)
    if wide is not None:
        quantise(wide, rows, columns, groups, Together())
        bias_gradient(wide, grad_gate_up_bias, groups)
    if shares is not None and grad_top_k_weights is not None:
        routing_gradients(shares, top_k_index, grad_output, None, grad_top_k_weights, experts)
    if grad_down_weight is not None:
        weight_gradients(grad_columns, hidden, [grad_down_weight], groups, schedule, dtype)

    if grad_input is not None:
        late = Spare(lent)
        results = late.take(count, width, dtype=dtype)
        first = _transposed(gate_up, gate_up_kept, gate_up_kept_scale).matrices(late, Together())
        project(rows, [first], [results], [None], groups, schedule)
        combine(results, top_k_index, routing.places, None, grad_input, experts)
    if grad_gate_up_weight is not None:
        x, _ = Spare(reused).by_columns(groups, [width])
        quantise(input, UNWANTED, x, groups, Together(), routes.tokens)
        weight_gradients(columns, x, [grad_gate_up_weight], groups, schedule, dtype)
