"""`moe` for a patched model. As the end of a checkpoint, it recomputes only the first of its two grouped GEMMs."""

from typing import Any

import torch
from torch import Tensor

from ....ops.common import run_products
from ....ops.experts import moe as op
from ....ops.experts.grouped_mm import grouped_mm
from ....runtime.dispatch.dispatcher import DISPATCHERS
from ....runtime.dispatch.modes import state
from .. import checkpointing


@torch.no_grad()
def _projected(x: Tensor, gate_up: Tensor, chosen: Tensor, bias: Tensor | None) -> Tensor:
    """What the forward of `moe` saves: the gate and up values of each (token, choice) pair."""
    experts = len(gate_up)
    index, pairs = torch.where((chosen >= 0) & (chosen < experts), chosen, experts).flatten().sort(stable=True)
    ends = torch.searchsorted(index, torch.arange(experts, device=index.device), right=True, out_int32=True)
    tokens = pairs // chosen.shape[-1]
    rows = grouped_mm(x.reshape(-1, x.shape[-1]).index_select(0, tokens), gate_up.mT, offs=ends, bias=bias)
    return rows.index_select(0, pairs.argsort()).view(*chosen.shape, -1)


def _finish_recomputation(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> None:
    if DISPATCHERS["moe"].has_kernel(tensors, scalars, state.strict):
        x, gate_up, _, chosen, _, bias, _ = tensors
        checkpointing.finish(*tensors, _projected(x, gate_up, chosen, bias))


def moe(*operands: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None, **gate: Any) -> Tensor:
    """Takes all the arguments of `jg.moe`."""
    tensors = (*operands, gate_up_bias, down_bias)
    if not torch.compiler.is_compiling() and checkpointing.ends_after(1 + sum([t is not None for t in tensors])):
        scalars = op.ACTIVATIONS[gate["activation"]], gate["interleaved"], gate["alpha"], gate["limit"]
        run_products(_finish_recomputation, tensors, scalars, 3)
    return op.moe(*operands, gate_up_bias=gate_up_bias, down_bias=down_bias, **gate)
