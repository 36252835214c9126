"""A mixture of experts on the persistent core, with the (token, choice) pairs sorted by expert.

The first product's loading warps gather its tokens, and its epilogue applies the gate. The second scatters its rows
back into the order of the pairs, where each token's are added up in a fixed order.
"""

from torch import Tensor

from justgoal_kernels.launch import CudaFile, scratch
from justgoal_kernels.triton_lib import Core, Gate, clear_foreign, combine, in_order, route

CLUSTER = 2
WIDE = 2048  # inner channels, above which the tokens are read so often that a copy beats gathering
LONG = 8192  # a sum this long makes few tiles, which single blocks share out more evenly

kernels = CudaFile(__file__)


def supports() -> str | None:
    return None


def launch(
    input: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor,
    gate_up_bias: Tensor | None, down_bias: Tensor | None, activation: int, interleaved: bool, alpha: float,
    limit: float, output: Tensor, projected: Tensor,
) -> None:  # fmt: skip
    (experts, width, inner), count = down_proj.shape, top_k_index.numel()
    clear_foreign(top_k_index, projected, experts)
    routes, gate = route(top_k_index, experts), Gate(activation, interleaved, alpha, limit)
    hidden, results = scratch(count, inner, dtype=input.dtype), scratch(count, width, dtype=input.dtype)
    weights, saved = gate.sides(gate_up_proj), gate.sides(projected)
    if inner > WIDE:
        input, routes = in_order(input, routes, results)
    Core(kernels, CLUSTER).gate_forward(input, weights, saved, hidden, gate, routes, gate_up_bias)
    core = Core(kernels, 1 if inner >= LONG else CLUSTER)
    core.rows(hidden, down_proj.mT, results, routes.ends, down_bias, routes.pairs)
    combine(results, top_k_index, top_k_weights, output, experts)
