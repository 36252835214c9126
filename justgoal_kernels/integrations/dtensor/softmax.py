"""The softmax of one shard of a vocabulary, on the kernels of `cross_entropy`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...ops.losses.cross_entropy import Forward
from ...ops.losses.softmax import NONE, cap_slope, capped
from ...runtime.dispatch.dispatcher import DISPATCHERS
from ...runtime.dispatch.modes import state

_IGNORED = -100


def _call(logits: Tensor, index: Tensor, softcap: float) -> Forward:
    return Forward(logits, index, None, _IGNORED, NONE, 0.0, softcap, 0.0)


def _pick(logits: Tensor, index: Tensor) -> Tensor:
    return logits.gather(-1, index.unsqueeze(-1)).squeeze(-1)


class _OnKernels(torch.autograd.Function):
    """The forward kernel's statistics hold the log-sum-exp, whose gradient the backward kernel gives in all columns
    but the label's.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor, softcap: float, strict: bool) -> Any:
        dispatcher = DISPATCHERS["cross_entropy"]
        statistics: Any = dispatcher.forward(*dispatcher.op.forward.split(_call(logits, index, softcap)), strict)[1]
        peak, log_sum, _ = statistics.view(*index.shape, 3).unbind(-1)
        masked = (peak == -torch.inf) | (log_sum == -torch.inf)
        picked = capped(_pick(logits, index), softcap)
        peak, log_sum = peak.masked_fill(masked, torch.finfo(peak.dtype).min), log_sum.masked_fill(masked, 0)
        ctx.softcap, ctx.strict = softcap, strict
        ctx.save_for_backward(logits, index, statistics, masked, picked, (picked - peak - log_sum).exp())
        ctx.mark_non_differentiable(peak)
        return peak, log_sum, picked

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor, grad_log_sum: Tensor, grad_picked: Tensor) -> Any:
        logits, index, statistics, masked, picked, probability = ctx.saved_tensors
        tensors, scalars = DISPATCHERS["cross_entropy"].op.forward.split(
            _call(logits, index.masked_fill(masked, _IGNORED), ctx.softcap)
        )
        grad: Any = DISPATCHERS["cross_entropy"].backward(
            (grad_log_sum, *tensors, statistics, None), scalars, ctx.strict
        )[0]
        column = (grad_log_sum * probability + grad_picked) * cap_slope(picked, ctx.softcap)
        return grad.scatter_(-1, index.unsqueeze(-1), column.to(grad.dtype).unsqueeze(-1)), None, None, None


def shard_softmax(logits: Tensor, index: Tensor, softcap: float) -> Sequence[Tensor]:
    """For each token, in float32 or wider: its peak, the log-sum-exp of the logits less that peak, and logit `index`.

    The peak counts as a constant. Where the whole shard is masked by -inf, it is the lowest finite number.
    """
    dispatcher, args = DISPATCHERS["cross_entropy"], _call(logits, index, softcap)
    if state.observer:
        state.observer(dispatcher.op, args)
    if dispatcher.has_kernel(*dispatcher.op.forward.split(args), state.strict):
        return _OnKernels.apply(logits, index, softcap, state.strict)
    z = capped(logits, softcap)
    peak = z.detach().amax(-1).clamp(min=torch.finfo(z.dtype).min)
    return peak, (z - peak.unsqueeze(-1)).exp().sum(-1).clamp(min=0.5).log(), _pick(z, index)
