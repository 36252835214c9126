"""A model's head and its cross-entropy, without all the logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.dispatch.dispatcher import register
from ...runtime.dispatch.routing import validate
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import OPS, Op, Spec, Tensors
from ..cases import cases_in
from ..common import HALF, compute_dtype, require_constants, total_bytes, with_autocast
from . import head, kept, options
from .cross_entropy import torch_loss
from .head import head_gradients, over_tokens, rounded_gradients
from .scored import ScoredRows, is_worth_counting
from .softmax import NONE, logit_gradients, per_token, reduced, token_losses, token_statistics

LIFT = 4096.0
_EARLY = ("early_input", "early_linear_weight", "early_linear_bias")


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    skip_ignored: bool = True,
) -> Tensor:
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target)` for input [..., H] and target [...].

    An `ignore_index` of None means -100. `options` holds torch's chunking options, and is not used.
    With `skip_ignored`, ignored tokens get no logits. On a GPU that takes one wait, so only large eager calls do it.
    """
    require_constants(label_smoothing=label_smoothing, softcap=softcap, z_loss=z_loss)
    scalars = _scalars(-100 if ignore_index is None else ignore_index, reduction, label_smoothing, softcap, z_loss)
    call = _call_on_scored if skip_ignored and is_worth_counting(input, linear_weight) else _call
    return with_autocast(call, (input, linear_weight, linear_bias, target, weight), scalars, 2)


_scalars = options.scalars


def _converted(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    input, linear_weight, linear_bias, target, weight = tensors
    return input, head.narrowed(input, linear_weight), linear_bias, options.labels(target), weight


def _call_on_scored(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Tensor:
    tensors = _converted(tensors)
    validate(OPS["linear_cross_entropy"], a := Forward(*tensors, *scalars))
    rows = ScoredRows(a.target != a.ignore_index)
    if not rows.leaves_rows_out:
        return _call(tensors, scalars)
    input, target = head.flat_tokens(a)
    input, target = rows.gather(input), rows.gather(target, a.ignore_index)
    loss = _call((input, a.linear_weight, a.linear_bias, target, a.weight), scalars)
    return rows.scatter(loss).view(a.target.shape) if a.reduction == NONE else loss


def _call(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Tensor:
    tensors = _converted(tensors)
    needs = [torch.is_grad_enabled() and getattr(tensor, "requires_grad", False) for tensor in tensors[:3]]
    return _run(tensors, (*scalars, *_for_backward(Forward(*tensors, *scalars), needs)))[0]


class Forward(NamedTuple):
    """input is [tokens, H] and linear_weight [V, H], of one dtype and with any row stride. target is [tokens] in int64.

    Fills loss ([tokens] if reduction is NONE, or else [1]), statistics [tokens, 3], and for a mean total, all in
    float32. A label that is neither a class nor ignore_index must fail an assertion, and must not be used as an index.

    early_input, early_linear_weight and early_linear_bias, unless None, take the float32 gradients of `lift` times the
    sum of the losses. That spares the backward a product. The lift keeps float16 gradients of logits from underflowing.
    Scratch must not grow with the number of tokens times V.

    With `keep` there are no early gradients. The call fills exponentials [tokens, V rounded up to 64], in the input's
    dtype, and factors [tokens, 2], in float32, from which the backward makes the gradients with two products. With
    reference = max(the label's logit, peak - 40), a token's first factor is gain * exp(reference - log-sum-exp), and
    its exponentials are its logits' gradients over that factor. So all but the label's are exp(logit - reference) times
    the softcap's derivative. Its second factor is the gradient of its label's logit. Ignored tokens and padding hold 0.
    """

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: int
    label_smoothing: float
    softcap: float
    z_loss: float
    make_input: bool = False
    make_linear_weight: bool = False
    make_linear_bias: bool = False
    lift: float = LIFT
    keep: bool = False


class Backward(NamedTuple):
    """grad_loss is shaped as the loss. The rest is the forward's: it made early gradients, exponentials, or neither.

    Fills grad_input, grad_linear_weight and grad_linear_bias, contiguous, except those that are None.
    """

    grad_loss: Tensor
    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    statistics: Tensor
    total: Tensor | None
    early_input: Tensor | None
    early_linear_weight: Tensor | None
    early_linear_bias: Tensor | None
    exponentials: Tensor | None
    factors: Tensor | None
    ignore_index: int
    reduction: int
    label_smoothing: float
    softcap: float
    z_loss: float
    lift: float
    need_input: bool
    need_linear_weight: bool
    need_linear_bias: bool


def _is_plain(a: Forward | Backward) -> bool:
    plain = a.input.dtype in HALF and a.linear_weight.size(0) <= 2**18 and a.reduction != NONE
    return plain and a.linear_bias is None and a.weight is None and not a.label_smoothing


def _for_backward(a: Forward, needs: Sequence[bool], may_keep: bool = True) -> tuple[Any, ...]:
    """The last scalars, which say what the forward leaves. `a` has not been validated.

    Where few tokens train the head, that is their exponentials. Otherwise it is early gradients, unless they differ by
    token, or the lift might overflow float16.
    """
    if may_keep and needs[1] and kept.pays(a) and _is_plain(a):
        return False, False, False, LIFT, True
    unbounded = getattr(a.input, "dtype", None) == torch.float16 and (a.weight is not None or a.z_loss != 0)
    return *(bool(need and a.reduction != NONE and not unbounded) for need in needs), LIFT, False


def _forward(a: Forward) -> Tensors:
    def block(logits: Tensor, target: Tensor) -> Sequence[Tensor]:
        return token_losses(logits, target, a), token_statistics(logits, target, a)

    losses, statistics = over_tokens(block, a)
    loss, total = reduced(losses.view(a.target.shape), a.target, a)
    early: Tensors = (None, None, None)
    if any(wanted := (a.make_input, a.make_linear_weight, a.make_linear_bias)):
        lift = losses.new_full((), a.lift)
        early = head_gradients(lambda logits, target, _: logit_gradients(logits, target, lift, a), a, wanted)
    return loss, statistics, total, *early, *(kept.reference(a) if a.keep else (None, None))


def _backward(a: Backward) -> Tensors:
    grads = per_token(a.grad_loss, a.target, a).reshape(a.target.numel())
    return rounded_gradients(lambda logits, target, block: logit_gradients(logits, target, grads[block], a), a)


def _allocate_forward(a: Forward) -> Tensors:
    pairs = zip(a[:3], (a.make_input, a.make_linear_weight, a.make_linear_bias), strict=True)
    dtype = compute_dtype(a.input)
    early = [t.new_empty(t.shape, dtype=dtype) if wanted and t is not None else None for t, wanted in pairs]
    return *options.allocate(a), *early, *(kept.allocate(a) if a.keep else (None, None))


def _check(a: Forward) -> None:
    head.check(a)
    options.check(a, a.linear_weight.shape[0])


def _fallback(a: Forward) -> Sequence[Tensor]:
    (losses,) = over_tokens(lambda logits, target: [token_losses(logits, target, a)], a)
    return reduced(losses.view(a.target.shape), a.target, a)[:1]


_CLASSES = {
    "plain": "half precision, V up to 262,144, a mean or a sum, and no bias, class weights or smoothing",
    "kept": "such a call in bfloat16, of up to 16,384 tokens, that keeps its exponentials",
    "extras": "any other",
}


def _classify(a: Forward | Backward) -> str:
    if a.keep if isinstance(a, Forward) else a.exponentials is not None:
        return "kept" if _is_plain(a) and a.input.dtype == kept.DTYPE else "only plain bfloat16 calls keep exponentials"
    return head.refusal(a, a.weight) or ("plain" if _is_plain(a) else "extras")


def _example(
    draw: Draw,
    tokens: int,
    hidden: int,
    classes: int,
    dtype: torch.dtype = torch.bfloat16,
    bias: torch.dtype | None = None,
    batch: int | None = None,
    early: bool = True,
    may_keep: bool = True,
    spread: float = 1.0,
    **settings: Any,
) -> Forward:
    shape = (tokens,) if batch is None else (batch, tokens)
    operands = head.draw_head(draw, shape, hidden, classes, dtype, bias)
    operands[1].mul_(spread)
    args = Forward(*operands, *options.draw_options(draw, shape, classes, **settings))
    needs = [
        early and t is not None and name not in draw.frozen for name, t in zip(args._fields, operands, strict=False)
    ]
    return Forward(*args[:-5], *_for_backward(args, needs, may_keep))


def _work(a: Forward | Backward) -> tuple[int, int]:
    if isinstance(a, Forward):
        return head.product_flops(a, 1 + a.make_input + a.make_linear_weight), total_bytes(a.input, a.linear_weight)
    early = a.early_input is not None or a.early_linear_weight is not None
    products = 0 if early else a.need_input + a.need_linear_weight
    return head.product_flops(a, products), total_bytes(*head.allocate_gradients(a))


_run = register(
    Op(
        name="linear_cross_entropy",
        functions={"linear_cross_entropy": linear_cross_entropy},
        forward=Spec(
            "forward",
            Forward,
            ("loss", "statistics", "total", *_EARLY, "exponentials", "factors"),
            _allocate_forward,
            _forward,
            _work,
            products=True,
        ),
        backward=Spec(
            "backward",
            Backward,
            ("grad_input", "grad_linear_weight", "grad_linear_bias"),
            head.allocate_gradients,
            _backward,
            _work,
            products=True,
        ),
        results=1,
        check=_check,
        domains=options.DOMAINS,
        fallback=_fallback,
        expression=lambda a: torch_loss(F.linear(a.input, a.linear_weight, a.linear_bias), a),
        classes=_CLASSES,
        classify=_classify,
        example=_example,
        load_cases=cases_in("linear_cross_entropy"),
        layouts=head.LAYOUTS | dict.fromkeys(("loss", "grad_loss"), options.flat),
    )
)
