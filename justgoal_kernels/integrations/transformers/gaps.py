"""Attention in a compiled graph, for rows whose padding may need a mask: between their tokens, or scored after them.

Most batches have no such gaps. A graph cannot branch on that, so the choice is made inside an op.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import autograd_restored
from ...ops.attention.reference import Forward
from ...runtime.dispatch.autograd import torch_gradients
from ...runtime.dispatch.dispatcher import DISPATCHERS

_ATTENTION = DISPATCHERS["attention"]
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)
_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor document_ids, Tensor keys, Tensor gaps, "
    "float scale, int window, float softcap, bool strict"
)


def _unmasked(
    q: Tensor, k: Tensor, v: Tensor, sinks: Any, ids: Tensor, _: Tensor, __: Tensor, *scalars: Any
) -> Forward:
    scale, window, softcap, _strict = scalars
    return Forward(q, k, v, None, sinks, ids, None, None, 0, 0, scale, window, 0, False, softcap, 0.0, False)


def _split(operands: Sequence[Any]) -> tuple[Any, Any, bool]:
    """The attention op's tensors and scalars, and whether its kernels take them with no mask."""
    a, (keys, gaps), strict = _unmasked(*operands), operands[5:7], operands[-1]
    tensors, scalars = _ATTENTION.op.forward.split(a._replace(attn_mask=keys, document_ids=None) if gaps else a)
    return tensors, scalars, not gaps and _ATTENTION.has_kernel(tensors, scalars, strict)


def _outputs(*operands: Any) -> Any:
    return tuple(_ATTENTION.op.forward.allocate(_unmasked(*operands)))


def _gradients(grad: Tensor, output: Tensor, lse: Tensor, *operands: Any) -> Any:
    given = _ATTENTION.index_map.inputs(_unmasked(*operands), (output, lse), (grad, None))
    return [each for each in _ATTENTION.op.specs["backward"].allocate(given) if each is not None]


@torch.library.custom_op(
    "justgoal::gapped_attention", mutates_args=(), tags=_TAGS, schema=f"({_OPERANDS}) -> (Tensor, Tensor)"
)
def gapped_attention(*operands: Any) -> Any:
    """Causal attention, and an lse for its backward. `gaps`, on the CPU, says to use `keys`, not the ids."""
    tensors, scalars, direct = _split(operands)
    if direct:
        return tuple(_ATTENTION.forward(tensors, scalars, operands[-1]))
    output, lse = _outputs(*operands)
    return output.copy_(_ATTENTION(tensors, scalars)[0]), lse.fill_(torch.nan)


@torch.library.custom_op(
    "justgoal::gapped_attention_backward", mutates_args=(), tags=_TAGS,
    schema=f"(Tensor grad, Tensor output, Tensor lse, {_OPERANDS}) -> Tensor[]",
)  # fmt: skip
def _gapped_backward(grad: Tensor, output: Tensor, lse: Tensor, *operands: Any) -> Any:
    (tensors, scalars, direct), index_map = _split(operands), _ATTENTION.index_map
    needs = [each is not None and each.is_floating_point() for each in tensors]
    if direct:
        found = index_map.gradients(
            (grad, None), index_map.saved((*tensors, output, lse)), scalars, needs, operands[-1]
        )
        return [each for each in found if each is not None]
    # An op runs below autograd, and this one repeats the forward to differentiate it.
    with autograd_restored():
        leaves = [t.detach().requires_grad_() if need else t for t, need in zip(tensors, needs, strict=True)]
        found = torch_gradients(lambda inputs: _ATTENTION(tuple(inputs), scalars)[:1], leaves, [grad])
    pairs = zip(_gradients(grad, output, lse, *operands), (each for each in found if each is not None), strict=True)
    return [empty.copy_(value) for empty, value in pairs]


def _setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.scalars = inputs[7:]
    ctx.save_for_backward(*output, *inputs[:7])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Any) -> Any:
    found = _gapped_backward(grad, *ctx.saved_tensors, *ctx.scalars)
    return *found, *[None] * (7 + len(ctx.scalars) - len(found))


gapped_attention.register_fake(_outputs)
gapped_attention.register_autograd(_backward, setup_context=_setup)
_gapped_backward.register_fake(_gradients)
