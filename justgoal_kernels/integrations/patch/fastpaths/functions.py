"""Calls of torch's own attention, cross-entropy and norms in a forward, which run as our ops of the same meaning.

Each stand-in below has the signature of torch's function. It gives the result, or else why torch's must run.
"""

import ast
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...._compat import flash_sdp_enabled
from ....ops.attention.api import attention
from ....ops.losses.cross_entropy import cross_entropy
from ....ops.norms.layer import layer_norm
from ....ops.norms.rms import rms_norm
from ....runtime.dispatch.memo import PLAIN
from .. import assumptions, autocast, dropout, syntax
from ..fastpath import Callee, Guarded, Known, SitePath, global_functions, note

_UNUSUAL = "an operand is no plain, dense tensor"
_UNKNOWN = "it was given an argument that our op does not know"


def _are_plain(*tensors: Any) -> bool:
    return all([t is None or (type(t) in PLAIN and t.layout is torch.strided and not t.is_nested) for t in tensors])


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
    **unknown: Any,
) -> Tensor | str:
    if unknown or not _are_plain(query, key, value, attn_mask):
        return _UNKNOWN if unknown else _UNUSUAL
    if reason := dropout.obstacle(query, dropout_p):
        return reason
    if not query.ndim == key.ndim == value.ndim == 4 or not (enable_gqa or query.shape[1] == key.shape[1]):
        return "its queries, keys and values are not [B, H, S, D] with heads that match"
    if key.shape[1] != value.shape[1] or (is_causal and attn_mask is not None):
        return "its keys and values differ in their heads, or it has both a mask and is_causal"
    if not flash_sdp_enabled():
        return "sdpa_kernel asks for another back end than flash attention"
    return attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def loss_options(target: Any, *more: Any, **options: Any) -> dict[str, Any] | None:
    """From the arguments of `F.cross_entropy` after the logits. None unless they are labels and plain settings."""
    if more or not (type(target) is Tensor and target.dtype == torch.int64 and target.ndim == 1):
        return None
    known = options.keys() <= {"ignore_index", "reduction", "label_smoothing"}
    return options if known and options.get("reduction", "mean") in ("mean", "sum", "none") else None


def loss_dtype(logits_dtype: torch.dtype, like: Tensor) -> torch.dtype:
    """That of torch's result. Ours is float32 for half logits."""
    return torch.promote_types(logits_dtype, torch.float32) if autocast.dtype_for(like) else logits_dtype


def _cross_entropy(input: Tensor, target: Tensor, *more: Any, **options: Any) -> Tensor | str:
    if not _are_plain(input):
        return _UNUSUAL
    if input.ndim != 2 or loss_options(target, *more, **options) is None:
        return "it is no loss of [N, C] logits on N labels, with no class weights"
    return cross_entropy(input, target, **options).to(loss_dtype(input.dtype, input))


def _norm_obstacle(input: Tensor, shape: Any, *parameters: Any) -> str | None:
    if not _are_plain(input, *parameters):
        return _UNUSUAL
    if not isinstance(shape, (tuple, list)) or not input.ndim or list(shape) != [input.shape[-1]]:
        return "it is no norm over the last axis"
    alike = input.is_floating_point() and all([each is None or each.dtype == input.dtype for each in parameters])
    if not alike or (input.itemsize == 2 and autocast.dtype_for(input)):
        return "its dtypes are mixed, or are autocast's choice"
    return None


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor | str:
    return _norm_obstacle(input, normalized_shape, weight, bias) or layer_norm(input, None, weight, bias, eps)


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor | str:
    return _norm_obstacle(input, normalized_shape, weight) or rms_norm(input, None, weight, eps)


def call(op: str, ours: Callable[..., Tensor | str], owner: Any, function: Any, /, *args: Any, **options: Any) -> Any:
    """`function(*args, **options)`."""
    if not isinstance(owner, nn.Module):
        return function(*args, **options)
    result = ours(*args, **options)
    note(owner, op, result if isinstance(result, str) else None)
    return function(*args, **options) if isinstance(result, str) else result


def torch_functions(name: str, module: nn.Module, forward: FunctionType) -> Guarded:
    """The forward's spellings of this function of torch.nn.functional. Raises `Refused` if it has been replaced."""
    for spelling, (owner, found, function) in global_functions(forward).items():
        if function is getattr(F, name):
            assumed = assumptions.of_global(F, name).bindings + assumptions.of_global(owner, found).bindings
            yield Callee(spelling, f"F.{name}"), assumptions.Assumptions(tuple(dict.fromkeys(assumed)), ()).broken


def _path(part: str, op: str, name: str, ours: Callable[..., Tensor | str]) -> SitePath:
    def sites(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
        for node in syntax.nodes(tree):
            if syntax.is_call(node, known.of(f"F.{name}"), None):
                yield {node: syntax.routed(node, call, ast.Constant(op), syntax.bound(ours), syntax.name("self"))}

    return SitePath(part, (op,), functools.partial(torch_functions, name), sites)


ATTENTION = _path("attention", "attention", "scaled_dot_product_attention", _attention)
LOSS = _path("loss", "cross_entropy", "cross_entropy", _cross_entropy)
LAYER_NORM = _path("norms", "layer_norm", "layer_norm", _layer_norm)
RMS_NORM = _path("norms", "rms_norm", "rms_norm", _rms_norm)
