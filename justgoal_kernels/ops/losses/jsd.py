"""Distillation: the Jensen-Shannon divergence between two heads, without all the logits of either."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.dispatch.memo import PLAIN
from ...runtime.dispatch.routing import transforming, unusual
from ...runtime.dispatch.storage import require_storage
from ..common import (
    compute_dtype,
    number,
    one_of,
    positive,
    require_floating,
    require_shape,
    require_tensor,
    with_autocast,
)
from . import head, jsd_chunks
from .scored import ScoredRows, is_worth_counting
from .softmax import MEAN, NONE, SUM

_REDUCTIONS = {"none": NONE, "mean": MEAN, "sum": SUM}


def linear_jsd(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    skip_ignored: bool = True,
) -> Tensor:
    """`beta * KL(teacher, m) + (1 - beta) * KL(student, m)`, where `m = beta * teacher + (1 - beta) * student`.

    Each distribution is `softmax(F.linear(input, weight) / temperature)`. A `beta` of 0 gives KL(teacher, student), and
    1 the reverse. `mask` [...] is nonzero for the tokens that count, and with `skip_ignored` the others get no logits,
    as in `linear_cross_entropy`. The teacher gets no gradient, and its hidden size may differ.
    """
    if not 0 <= (beta := number("beta", beta)) <= 1:
        raise ValueError(f"beta must lie in [0, 1], not {beta}")
    scalars = beta, positive("temperature", temperature), one_of("reduction", reduction, _REDUCTIONS), skip_ignored
    _check(_Operands(input, linear_weight, teacher_input, teacher_weight, mask))
    tensors = input, linear_weight, teacher_input.detach(), teacher_weight.detach(), mask
    return with_autocast(_call, tensors, scalars, 4)


class _Operands(NamedTuple):
    input: Tensor
    linear_weight: Tensor
    teacher_input: Tensor
    teacher_weight: Tensor
    mask: Tensor | None


def _check(a: _Operands) -> None:
    given = {name: tensor for name, tensor in a._asdict().items() if tensor is not None or name != "mask"}
    for name, tensor in given.items():
        require_tensor(name, tensor)
        if tensor.device != a.input.device:
            raise ValueError(f"{name} is on {tensor.device}, but input is on {a.input.device}")
    require_floating(a, *a._fields[:4])
    for hidden, name in (("input", "linear_weight"), ("teacher_input", "teacher_weight")):
        x, weight = given[hidden], given[name]
        if weight.ndim != 2 or weight.shape[1:] != x.shape[-1:] or weight.shape[0] == 0:
            raise ValueError(f"{name} must be [V, H] for {hidden} {list(x.shape)}, not {list(weight.shape)}")
    tokens, hidden_size = a.input.shape[:-1], a.teacher_input.shape[-1]
    require_shape("teacher_input", a.teacher_input, (*tokens, hidden_size), "input's tokens by its own hidden size")
    require_shape("teacher_weight", a.teacher_weight, (len(a.linear_weight), hidden_size), "[the student's V, H]")
    require_shape("mask", a.mask, tokens, "shaped as input's tokens")
    if a.mask is not None and (a.mask.is_floating_point() or a.mask.is_complex()):
        raise TypeError(f"mask must hold booleans or integers, not {a.mask.dtype}: it selects tokens, and weighs none")
    if not torch.compiler.is_compiling():
        require_storage(given, given.values())


def _weight_for(input: Tensor, weight: Tensor, names: tuple[str, str]) -> Tensor:
    if (weight := head.narrowed(input, weight)).dtype != input.dtype:
        raise TypeError(f"{names[1]} is {weight.dtype}, but {names[0]} is {input.dtype}")
    return weight


def _call(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Tensor:
    a, (beta, temperature, reduction, skip_ignored) = _Operands(*tensors), scalars
    weight = _weight_for(a.input, a.linear_weight, ("input", "linear_weight"))
    teacher_weight = _weight_for(a.teacher_input, a.teacher_weight, ("teacher_input", "teacher_weight"))
    tokens = a.input.shape[:-1]
    x, teacher_x = (each.reshape(math.prod(tokens), each.shape[-1]) for each in (a.input, a.teacher_input))
    mask, rows = None if a.mask is None else a.mask.flatten() != 0, None
    if mask is not None:
        if skip_ignored and is_worth_counting(a.input, weight):
            rows = ScoredRows(mask)
            x, teacher_x, mask = rows.gather(x), rows.gather(teacher_x), rows.gather(mask)
        # A row of zeros adds nothing to the weight's gradient, whatever an ignored token held.
        x, teacher_x = (torch.where(mask.unsqueeze(-1), each, 0) for each in (x, teacher_x))

    loss = _loss((x, weight, teacher_x, teacher_weight), mask, beta, temperature, summed=reduction != NONE)
    if reduction == NONE:
        return (loss if rows is None else rows.scatter(loss)).view(tokens)
    if reduction != MEAN:
        return loss
    count = loss.new_full((), x.shape[0]) if mask is None else mask.sum()
    # Where no token counts, the loss is NaN and the gradients are zero, as for cross-entropy.
    return loss / count.clamp(min=1) + 0 / count


def _needs_reference(*tensors: Tensor) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return transforming() or any(type(each) not in PLAIN for each in tensors)
    return transforming() or unusual(tensors) is not None


def _loss(operands: tuple[Tensor, ...], mask: Tensor | None, beta: float, temperature: float, summed: bool) -> Tensor:
    if _needs_reference(*operands):
        return reference(*operands, mask, beta, temperature, summed)
    # A sum's gradients are made with it, which spares the backward both heads' GEMMs.
    early = [summed and torch.is_grad_enabled() and each.requires_grad for each in operands[:2]]
    return _chunked(*operands, mask, None, beta, temperature, summed, *early)[0]


def _reduced(losses: Tensor, mask: Tensor | None, summed: bool) -> Tensor:
    losses = losses if mask is None else torch.where(mask, losses, 0)
    return losses.sum() if summed else losses


def reference(*args: Any) -> Tensor:
    """The definition, with all the logits. It takes four operands, the mask, beta, the temperature and `summed`."""
    x, weight, teacher_x, teacher_weight, mask, beta, temperature, summed = args
    student, teacher = (
        (F.linear(*pair).to(compute_dtype(x)) / temperature).log_softmax(-1)
        for pair in ((x, weight), (teacher_x, teacher_weight))
    )

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(-1)

    if beta in (0, 1):
        return _reduced(kl(student, teacher) if beta else kl(teacher, student), mask, summed)
    mixture = torch.stack([student + math.log1p(-beta), teacher + math.log(beta)]).logsumexp(0)
    return _reduced(beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture), mask, summed)


@torch.library.custom_op("justgoal::linear_jsd_chunks", mutates_args=())
def _chunked(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    mask: Tensor | None,
    grad_losses: Tensor | None,
    beta: float,
    temperature: float,
    summed: bool,
    make_input: bool,
    make_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and the gradients of x and the weight in float32 or wider. One that is not to be made is empty.

    As a library op it stays one node under torch.compile, whose graph could keep the logits of many chunks at once.
    """
    with torch.autocast(x.device.type, enabled=False):
        losses, *gradients = jsd_chunks.losses_and_gradients(
            (x, weight), (teacher_x, teacher_weight), beta, temperature, grad_losses, (make_input, make_weight)
        )
    grad_x, grad_weight = (losses.new_empty(0) if each is None else each for each in gradients)
    return _reduced(losses, mask, summed), grad_x, grad_weight


@_chunked.register_fake
def _(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    summed, make_input, make_weight = others[-3:]
    shapes = () if summed else x.shape[:1], x.shape if make_input else (0,), weight.shape if make_weight else (0,)
    return tuple(x.new_empty(shape, dtype=compute_dtype(x)) for shape in shapes)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output[1:])
    ctx.beta, ctx.temperature, ctx.summed, *ctx.made = inputs[6:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    unused = (None,) * 9
    if grad is None:
        return None, None, *unused
    *tensors, early_x, early_weight = ctx.saved_tensors
    operands, needs, scalars = tensors[:2], ctx.needs_input_grad[:2], (ctx.beta, ctx.temperature, ctx.summed)
    differentiable = torch.is_grad_enabled() or _needs_reference(grad)
    recompute = any(need and not made for need, made in zip(needs, ctx.made, strict=True))
    if (differentiable or recompute) and not torch.compiler.is_compiling():
        require_storage(["a tensor that linear_jsd saved"] * 4, tensors[:4])
    if differentiable:
        with torch.autocast(grad.device.type, enabled=False):
            pull_back = torch.func.vjp(lambda *own: reference(*own, *tensors[2:], *scalars), *operands)[1]
            gradients = list(pull_back(grad))
    elif not recompute:  # scaled and rounded in one pass, with no second copy in float32
        found = zip(operands, (early_x, early_weight), needs, strict=True)
        gradients = [torch.mul(early, grad, out=t.new_empty(t.shape)) if need else None for t, early, need in found]
    else:
        grad = _reduced(grad.expand(operands[0].shape[0]), tensors[4], summed=False)
        gradients = list(_chunked(*tensors, grad, *scalars, *needs)[1:])
    return *(g.to(x.dtype) if need else None for g, x, need in zip(gradients, operands, needs, strict=True)), *unused


_chunked.register_autograd(_backward, setup_context=_setup_context)
