"""Whether a call runs in FP8: on a kernel, or emulated on a CPU. Anything else keeps the model's own precision."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...._compat import jit_tracing, without_modes
from ....ops.common import KERNEL_DTYPES
from ....ops.fp8.grouped import grouped_mm
from ....ops.fp8.linear import linear
from ....ops.fp8.mlp import gated_mlp
from ....ops.fp8.moe import moe
from ....ops.fp8.refresh import Copies, refresh_fp8
from ....ops.fp8.weights import Fp8Weight
from ....runtime.dispatch import memo, routing
from ....runtime.dispatch.explain import call_of
from ....runtime.dispatch.memo import PLAIN
from ..autocast import dtype_for

LINEAR, MLP, MOE, GROUPED, REFRESH = "fp8_linear", "fp8_gated_mlp", "fp8_moe", "fp8_grouped_mm", "refresh_fp8"
FEW_TOKENS = 128  # as in decoding, where quantising a weight takes longer than its wide product
Shapes = tuple[tuple[int, ...], ...]  # of an op's weights

_obstacles = memo.table()


def _typical_call(op: str, dtype: torch.dtype, shapes: Shapes) -> Any:
    """On the meta device. The kernels take any number of tokens."""
    x, *weights = (torch.empty(each, dtype=dtype, device="meta") for each in ((1024, shapes[0][-1]), *shapes))
    if op == REFRESH:
        return call_of(refresh_fp8, weights[0], Copies.empty(weights[0].shape, x.device))
    if op == MOE:
        chosen = x.new_empty(len(x), 1, dtype=torch.int64)
        return call_of(moe, x, *weights, chosen, chosen.to(dtype), precision="fp8")
    if op == GROUPED:
        ends = x.new_empty(len(weights[0]), dtype=torch.int32)
        return call_of(grouped_mm, x, weights[0].mT, offs=ends, precision="fp8")
    return call_of(linear if op == LINEAR else gated_mlp, x, *weights, precision="fp8")


def kernel_obstacle(op: str, device: torch.device, dtype: torch.dtype, shapes: Shapes) -> str | None:
    if device.type == "cpu":
        return None
    if (key := (op, device, dtype, shapes)) not in _obstacles:
        with without_modes():
            called, args = _typical_call(op, dtype, shapes)
            kernel, reason = routing.choose(called, args, False, device)
        memo.put(_obstacles, key, None if kernel else f"no FP8 kernel takes it on this device ({reason})")
    return _obstacles[key]


def device_obstacle(op: str, weight: Tensor, shapes: Shapes) -> str | None:
    """For the report, which cannot know the dtype of a call that is still to come."""
    return None if weight.is_meta else kernel_obstacle(op, weight.device, torch.bfloat16, shapes)


def obstacle(op: str, x: Any, weights: Sequence[Any]) -> str | None:
    """Why the op does not multiply x by these wide weights, or by these `Fp8Weight`s."""
    frozen = isinstance(weights[0], Fp8Weight)
    tensors = [x, *[each for weight in weights for each in weight]] if frozen else [x, *weights]
    if not all([type(each) in PLAIN and each.layout is torch.strided for each in tensors]) or x.is_nested or x.is_meta:
        return "its input or a weight is no plain tensor"
    if routing.transforming() or (not torch.compiler.is_compiling() and jit_tracing()):
        return "torch.func or a tracer is at work"
    dtypes, autocast = [x.dtype] if frozen else [each.dtype for each in tensors], dtype_for(x)
    if not all([each in KERNEL_DTYPES and (autocast is not None or each == x.dtype) for each in dtypes]):
        return "its input and its weights are not in one of bfloat16, float16 and float32"
    shapes = tuple([tuple(weight.shape) for weight in weights])
    if torch.compiler.is_dynamo_compiling():
        from .traced import constant_obstacle  # which imports Dynamo

        return constant_obstacle(op, x.device, autocast or x.dtype, shapes)
    if reason := kernel_obstacle(op, x.device, autocast or x.dtype, shapes):
        return reason
    if not (frozen or x.is_cpu or torch.is_grad_enabled()) and x.shape[:-1].numel() <= FEW_TOKENS:
        return f"its latest call had no gradient and at most {FEW_TOKENS} tokens, too few to gain"
    return None
