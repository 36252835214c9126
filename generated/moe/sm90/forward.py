"""A mixture of experts on Hopper's persistent GEMM, with the (token, choice) pairs sorted by expert.

The first GEMM's producer warps gather its tokens, and its epilogue applies the gate. The second scatters its rows
back into the order of the pairs, where each token's are added up in a fixed order.
"""

from torch import Tensor

from generated._shared.experts.routing import route
from generated._shared.gemm.gates import Gating
from generated._shared.gemm.hopper import HopperGemm
from generated.moe.portable.experts import clear_foreign, combine, in_order
from justgoal_kernels.launch import CudaFile, scratch

CLUSTER = 2
WIDE = 2048  # inner channels, above which the tokens are read so often that a copy beats gathering
LONG = 8192  # a K this long makes few tiles, which single blocks share out more evenly

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    input: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: int,
    interleaved: bool,
    alpha: float,
    limit: float,
    output: Tensor,
    projected: Tensor,
) -> None:
    (experts, width, inner), count = down_proj.shape, top_k_index.numel()
    clear_foreign(top_k_index, projected, experts)
    routes, gate = route(top_k_index, experts), Gating(activation, interleaved, alpha, limit)
    hidden, results = scratch(count, inner, dtype=input.dtype), scratch(count, width, dtype=input.dtype)
    weights, saved = gate.sides(gate_up_proj), gate.sides(projected)
    if inner > WIDE:
        input, routes = in_order(input, routes, results)
    HopperGemm(kernels, CLUSTER).gate_forward(input, weights, saved, hidden, gate, routes, gate_up_bias)
    hopper = HopperGemm(kernels, 1 if inner >= LONG else CLUSTER)
    hopper.m_grouped(hidden, down_proj.mT, results, routes.ends, down_bias, routes.pairs)
    combine(results, top_k_index, top_k_weights, output, experts)
