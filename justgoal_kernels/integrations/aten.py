"""Torch's composite ops, as calls of ours.

Each function has its aten op's schema, with the defaults, since torch drops trailing arguments that equal them. It
returns what torch would, in torch's dtype, or else the reason to leave the call to torch. That includes every call that
torch rejects, so that the error is torch's own.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import flash_sdp_enabled
from ..ops.attention import dropout
from ..ops.attention.reference import Forward
from ..ops.norms import shapes
from ..runtime.dispatch.dispatcher import DISPATCHERS
from ..runtime.dispatch.memo import PLAIN
from ..runtime.dispatch.modes import state
from ..runtime.dispatch.routing import EMPTY, unusual


def is_strict(tensor: Tensor) -> bool:
    """A compiled graph of torch's ops is cached with no record of `strict()`, so it must not depend on that."""
    return state.strict and type(tensor) in PLAIN


def _obstacle(name: str, tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> str | None:
    try:
        taken = DISPATCHERS[name].has_kernel(tensors, scalars, is_strict(tensors[0]))
    except (TypeError, ValueError) as error:
        if type(error) not in (TypeError, ValueError):  # a wrong setting, not a wrong argument
            raise
        return str(error)
    return None if taken else EMPTY  # under strict(), any other reason has been raised


def _run(name: str, tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Tensor | str:
    return _obstacle(name, tensors, scalars) or DISPATCHERS[name](tensors, scalars)[0]


def _norm(name: str, tensors: tuple[Any, ...], shape: Sequence[int], scalars: tuple[Any, ...]) -> Tensor | str:
    input, axes = tensors[0], len(shape)
    if axes == 1 and input.ndim and shape[0] == input.size(-1):
        return _run(name, tensors, scalars)
    if reason := unusual(tensors):
        return reason
    ends = (input.shape[-axes:], *(tensor.shape for tensor in tensors[1:] if tensor is not None))
    if not axes or any(end != tuple(shape) for end in ends):
        return "normalized_shape does not fit the tensors"
    output = _run(name, tuple(t if t is None else t.flatten(-axes) for t in tensors), scalars)
    return output if isinstance(output, str) else output.view(input.shape)


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor | str:
    return _norm("rms_norm", (input, weight), normalized_shape, shapes.rms_options("input", input, eps, 0.0))


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor | str:
    if (weight is not None and weight.dtype != input.dtype) or (bias is not None and bias.dtype != input.dtype):
        return "which mixed dtypes torch takes depends on the device"
    return _norm("layer_norm", (input, weight, bias), normalized_shape, (eps,))


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor | str:
    # On CUDA, autocast acts inside this op: it casts the operands of nll_loss to float32.
    widened = input.is_cuda and torch.is_autocast_enabled("cuda")
    if weight is not None and (weight.requires_grad or not (widened or weight.dtype == input.dtype)):
        return "torch takes class weights of the input's dtype, with no gradient"
    if reduction not in (0, 1, 2):
        return f"{reduction} is no reduction"
    if input.ndim > 1 and input.stride(1) != 1 and input.size(1) != 1:
        return "the classes are not adjacent in memory, and the logits would have to be copied"
    if input.ndim > 2:
        if target.ndim == input.ndim:
            return "no kernel takes a target of probabilities"
        input = input.movedim(1, -1)
    loss = _run("cross_entropy", (input, target, weight), (ignore_index, reduction, label_smoothing, 0.0, 0.0))
    return loss if widened or isinstance(loss, str) else loss.to(input.dtype)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | str:
    if not flash_sdp_enabled():
        return "sdpa_kernel asks for another back end than flash attention"
    if not query.ndim == key.ndim == value.ndim == 4:
        return "kernels take [B, H, S, D] tensors"
    if not enable_gqa and query.size(1) != key.size(1):
        return "query and key differ in their number of heads, without enable_gqa"
    scale = 1 / math.sqrt(query.size(-1) or 1) if scale is None else scale
    tensors = (query, key, value, attn_mask, None, None, None, None)
    scalars = (0, 0, scale, -1, 0 if is_causal else -1, False, 0.0, dropout_p, False)
    if not (dropout_p and dropout.suits(a := Forward._make(tensors + scalars))):
        return _run("attention", tensors, scalars)
    # A call that stays with torch must find the generator as it was.
    undrawn = query.new_empty(dropout.seed_count(a), dtype=torch.int32)
    reason = _obstacle(dropout.NAME, *dropout.inputs(a, undrawn))
    return reason or DISPATCHERS[dropout.NAME](*dropout.inputs(a, dropout.draw_seeds(a)))[0]


class Replacement(NamedTuple):
    aten: str
    function: Callable[..., Tensor | str]


REPLACEMENTS = {
    "rms_norm": Replacement("rms_norm", _rms_norm),
    "layer_norm": Replacement("layer_norm", _layer_norm),
    "cross_entropy": Replacement("cross_entropy_loss", _cross_entropy),
    "attention": Replacement("scaled_dot_product_attention", _attention),
}
