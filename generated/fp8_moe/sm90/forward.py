"""Two M-grouped FP8 GEMMs, with the (token, choice) pairs sorted by expert, and the gate between them.

Each token's rows of the second are then added up in a fixed order. Decoding has kernels of its own.
"""

import torch
from torch import Tensor

from generated._shared.experts.routing import route
from generated._shared.fp8.gates import Routing, gate_forward
from generated._shared.fp8.gemm import project
from generated._shared.fp8.operands import E4M3, Groups, Matrices, Spare
from generated._shared.fp8.weights import Together, Weight, quantise_weight
from generated._shared.gemm.gates import Gating
from generated.fp8_moe.sm90.combine import combine
from generated.fp8_moe.sm90.few_pairs import few_pairs, suits_few_pairs
from generated.fp8_moe.sm90.projection import project_tokens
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
    first = _matrices(gate_up, gate_up_kept, gate_up_kept_scale, together)
    second = _matrices(down, down_kept, down_kept_scale, together)
    if routes is None:
        few_pairs(input, first, second, gate_up_bias, top_k_index, top_k_weights, gate, output)
        return
    groups, results = Groups(count, routes.ends), scratch(count, width, dtype=input.dtype)
    routing = Routing(routes.pairs, scratch(count, dtype=torch.int32), top_k_weights)
    spare, kept = Spare(results), projected is not None
    both = spare.take(count, 2 * inner, dtype=input.dtype) if projected is None else projected
    project_tokens(input, routes.tokens, first, gate_up_bias, both, groups, spare, together, tail=kept)
    hidden, _ = Spare().by_rows(groups, [inner])
    gates, ups = gate.sides(both)
    gate_forward(gates, ups, inner, gate, groups, hidden, routing=routing)
    project(hidden, [second], [results], [None], groups)
    combine(results, top_k_index, routing.places, top_k_weights, output, experts)
