"""Two M-grouped FP8 GEMMs, with the (token, choice) pairs sorted by expert.

The first applies the gate, if its tiles can be blocks of both halves of the weight. The SMs that it spares quantise the
second weight meanwhile. Each token's rows of the second are added up in a fixed order. Decoding has kernels of its own.
"""

import torch
from torch import Tensor

from generated._shared.experts.routing import route
from generated._shared.fp8.gates import Routing, gate_forward
from generated._shared.fp8.gemm import Schedule, project, project_and_gate
from generated._shared.fp8.operands import E4M3, Groups, Matrices, Spare
from generated._shared.fp8.weights import Together, Weight, quantise_weight
from generated._shared.gemm.gates import Gating
from generated.fp8_moe.sm90.combine import combine
from generated.fp8_moe.sm90.few_pairs import few_pairs, suits_few_pairs
from generated.fp8_moe.sm90.projection import gathered_rows
from justgoal_kernels.launch import scratch


def supports() -> str | None:
    return None


def _matrices(weight: Weight, kept: Tensor | None, scale: Tensor | None, together: Together) -> Matrices:
    if scale is None:
        return weight.matrices(Spare(), together)
    data = scratch(*weight.wide.shape, dtype=E4M3)
    quantise_weight(weight.wide, data, kept, scale, together)
    return Matrices(data, scale)


def launch(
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
    activation: int,
    interleaved: bool,
    alpha: float,
    limit: float,
    output: Tensor,
    projected: Tensor | None,
    gate_up_kept: Tensor | None,
    gate_up_kept_scale: Tensor | None,
    down_kept: Tensor | None,
    down_kept_scale: Tensor | None,
) -> None:
    gate_up = Weight(gate_up_weight, gate_up_data, gate_up_scale, gate_up_transposed)
    down = Weight(down_weight, down_data, down_scale, down_transposed)
    (experts, width, inner), count = down.shape, top_k_index.numel()
    gate, together = Gating(activation, interleaved, alpha, limit), Together()
    routes = None if projected is None and suits_few_pairs(top_k_index, experts) else route(top_k_index, experts)
    schedule = Schedule.of(0 if routes is None else 3 * count * width * inner)
    first = _matrices(gate_up, gate_up_kept, gate_up_kept_scale, together)
    if routes is None:
        second = _matrices(down, down_kept, down_kept_scale, together)
        few_pairs(input, first, second, gate_up_bias, top_k_index, top_k_weights, gate, output)
        return
    groups, results = Groups(count, routes.ends), scratch(count, width, dtype=input.dtype)
    routing = Routing(routes.pairs, scratch(count, dtype=torch.int32), top_k_weights)
    hidden, _ = Spare().by_rows(groups, [inner])
    spare, beside = Spare(results), Together()
    moved = 0 if down.data is not None else down.wide.nbytes + down.wide.numel() * (1 + (down_kept is not None))
    narrower = schedule.leaving_room(2 * count * width * inner, moved, beside)
    rows = gathered_rows(input, routes.tokens, groups, spare, together)
    if not interleaved and inner % 128 == 0 and gate_up_bias is None:
        sides = [Matrices(*each) for each in zip(gate.sides(first.data), gate.sides(first.scale), strict=True)]
        outs = gate.sides(projected)
        project_and_gate(rows, sides, outs, gate, hidden, groups, narrower, input.dtype, routing=routing[:2])
        second = _matrices(down, down_kept, down_kept_scale, beside)
    else:
        both = spare.take(count, 2 * inner, dtype=input.dtype) if projected is None else projected
        project(rows, [first], [both], [gate_up_bias], groups, narrower, tail=projected is not None)
        second = _matrices(down, down_kept, down_kept_scale, beside)
        gates, ups = gate.sides(both)
        gate_forward(gates, ups, inner, gate, groups, hidden, routing)
    project(hidden, [second], [results], [None], groups, schedule)
    combine(results, top_k_index, routing.places, top_k_weights, output, experts)
