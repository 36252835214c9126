"""`moe` for a patched model. As the end of a checkpoint, it recomputes only the first of its two grouped GEMMs."""

from typing import Any

import torch
from torch import Tensor

from ...._compat import current_checkpoint
from ....ops.common import run_products
from ....ops.experts import moe as op
from ....ops.fp8 import moe as fp8_op
from ....ops.fp8.grouped import grouped_mm
from ....ops.fp8.weights import Fp8Weight
from ....runtime.dispatch.dispatcher import DISPATCHERS
from ....runtime.dispatch.explain import call_of
from ....runtime.dispatch.modes import state
from .. import checkpointing
from ..fp8.experts import saves_weights
from ..guards import is_plain_training


@torch.no_grad()
def _projected(
    x: Tensor, gate_up: Tensor | Fp8Weight, chosen: Tensor, bias: Tensor | None, precision: str | None = None
) -> tuple[Tensor, Tensor]:
    """The gate and up values of the (token, choice) pairs in the order of their experts, and those pairs."""
    experts = gate_up.shape[0]
    index, pairs = torch.where((chosen >= 0) & (chosen < experts), chosen, experts).flatten().sort(stable=True)
    ends = torch.searchsorted(index, torch.arange(experts, device=index.device), right=True, out_int32=True)
    rows = x.reshape(-1, x.shape[-1]).index_select(0, pairs // chosen.shape[-1])
    return grouped_mm(rows, gate_up.mT, offs=ends, bias=bias, precision=precision), pairs


def _finish_recomputation(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> None:
    if DISPATCHERS["moe"].has_kernel(tensors, scalars, state.strict):
        x, gate_up, _, chosen, _, bias, _ = tensors
        rows, pairs = _projected(x, gate_up, chosen, bias)
        checkpointing.finish(*tensors, rows.index_select(0, pairs.argsort()).view(*chosen.shape, -1))


def _in_fp8(*operands: Any, **options: Any) -> Tensor:
    options |= {"precision": "fp8", "keep_fp8_weights": saves_weights()}
    if is_plain_training(operands[0]) and (checkpoint := current_checkpoint()) and checkpoint.recomputing:
        op, a = call_of(fp8_op.moe, *operands, **options)
        tensors = [each for each in op.forward.split(a)[0] if each is not None]
        if checkpointing.ends_after(len(tensors) + 1):
            checkpointing.finish(*tensors, _projected(a.input, operands[1], a.top_k_index, a.gate_up_bias, "fp8")[0])
    return fp8_op.moe(*operands, **options)


def moe(
    *operands: Any, gate_up_bias: Tensor | None, down_bias: Tensor | None, precision: str | None = None, **gate: Any
) -> Tensor:
    """Takes all the arguments of `jg.moe`."""
    if precision:
        return _in_fp8(*operands, gate_up_bias=gate_up_bias, down_bias=down_bias, **gate)
    tensors = (*operands, gate_up_bias, down_bias)
    if not torch.compiler.is_compiling() and checkpointing.ends_after(1 + sum([t is not None for t in tensors])):
        scalars = op.ACTIVATIONS[gate["activation"]], gate["interleaved"], gate["alpha"], gate["limit"]
        run_products(_finish_recomputation, tensors, scalars, 3)
    return op.moe(*operands, gate_up_bias=gate_up_bias, down_bias=down_bias, **gate)
