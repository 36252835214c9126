"""The peers of the gated MLP, of grouped products, and of the mixture of experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import justgoal_kernels as jg
from justgoal_kernels.ops.experts.moe import ACTIVATIONS
from justgoal_kernels.ops.experts.moe_reference import gated
from justgoal_kernels.ops.mlp.glu import SILU
from justgoal_kernels.runtime.specs.definition import OPS

from .contest import Contest, Function, always, compiled, imported, liger, mend_quack


class _Joined(torch.autograd.Function):
    """Two weights as one that was joined beforehand, so that a peer which stores them so pays for no copy."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor, *halves: Tensor) -> Tensor:
        return joined.view_as(joined)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, *grad.chunk(2)


def _quack_mlp(case: Any) -> Function:
    mend_quack()
    from quack.mlp import mlp_func

    joined, options = torch.cat([case.gate_weight, case.up_weight]), {"tuned": False, "concat_layout": True}
    return lambda a: mlp_func(
        a.input, _Joined.apply(joined, a.gate_weight, a.up_weight), a.down_weight, "swiglu", **options
    )


def _liger_mlp(library: Any, a: Any) -> Tensor:
    hidden = library.liger_swiglu(F.linear(a.input, a.gate_weight), F.linear(a.input, a.up_weight))
    return F.linear(hidden, a.down_weight)


def _jg_moe(a: Any) -> Tensor:
    activation = next(name for name, code in ACTIVATIONS.items() if code == a.activation)
    options = {"gate_up_bias": a.gate_up_bias, "down_bias": a.down_bias, "interleaved": a.interleaved}
    return jg.moe(*a[:5], activation=activation, **options)


def _torch_moe(a: Any) -> Tensor:
    """Sorted pairs through torch's grouped product. Unlike our fallback, it takes every expert to be local."""
    index, pairs = a.top_k_index.flatten().sort()
    experts = torch.arange(a.down_proj.shape[0], device=index.device)
    ends = torch.searchsorted(index, experts, right=True, out_int32=True)

    def linear(x: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
        result = F.grouped_mm(x, weights.mT, offs=ends)
        # Indexing would add up a bias's gradient in bfloat16, which is too far off for the comparison with ours.
        return result if biases is None else result.addmm((index[:, None] == experts).to(x.dtype), biases)

    hidden = gated(linear(a.input[pairs // a.top_k_index.shape[1]], a.gate_up_proj, a.gate_up_bias), a)
    results = linear(hidden, a.down_proj, a.down_bias)[pairs.argsort()].view(*a.top_k_index.shape, -1)
    return (results * a.top_k_weights[..., None]).sum(1)


_LIGER_MOE = imported(
    "liger_kernel.ops.fused_moe",
    lambda m, a: m.LigerFusedMoEFunction.apply(*a[:3], a.top_k_index.int(), a.top_k_weights),
)
CONTESTS = {
    "gated_mlp": Contest(
        {
            "jg": always(lambda a: jg.gated_mlp(*a[:4])),
            "torch": always(OPS["gated_mlp"].fallback),
            "compile": compiled("gated_mlp"),
            "liger": liger(_liger_mlp),
            "quack": _quack_mlp,
        },
        {"tokens": 64, "hidden": 64, "inner": 128},
        "tokens",
    ),
    "grouped_mm": Contest(
        {
            "jg": always(lambda a: jg.grouped_mm(a.mat_a, a.mat_b, offs=a.offs)),
            "torch": always(lambda a: F.grouped_mm(a.mat_a, a.mat_b, offs=a.offs)),
        },
        {"rows": 64, "groups": 4, "depth": 64, "width": 64, "sizes": "even"},
        "rows",
    ),
    "moe": Contest(
        {
            "jg": always(_jg_moe),
            "torch": always(_torch_moe),
            "compile": lambda _: torch.compile(_torch_moe, dynamic=False, fullgraph=True),
            "liger": lambda case: _LIGER_MOE(case) if case.activation == SILU else None,
        },
        {"tokens": 64, "hidden": 64, "inner": 64, "experts": 4, "top": 2},
        "tokens",
    ),
}
