"""One AdamW step on a list of parameters. `jg.optim.AdamW` is its public face."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import HAS_FUSED_ADAMW, foreach_add, foreach_div, foreach_sub, fused_adamw
from ...runtime.dispatch.dispatcher import register_update
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import Op, Spec, Tensors, Varying
from ..cases import cases_in
from ..common import KERNEL_DTYPES, compute_dtype, is_real, total_bytes, unsupported_dtype


class Step(NamedTuple):
    """The first four lists hold vectors of matching lengths, and each list has one dtype. steps holds float32 scalars.

    Updates params, exp_avgs, exp_avg_sqs and steps in place, unless found_inf is non-zero. lr_tensor, if given, stands
    for lr. rate1 and rate2 are 1 - beta1 and 1 - beta2. The last five numbers are known only at run time: pass them on
    to a GPU function as they are. There may be hundreds of tensors, and there should be few launches.

    With `stochastic`, bfloat16 params and exp_avg_sqs round up or down at random, without bias. The randomness is a
    function of the step, of salt plus the tensor's place in the list, and of the element's place.
    """

    params: list[Tensor]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    steps: list[Tensor]
    lr_tensor: Tensor | None
    grad_scale: Tensor | None
    found_inf: Tensor | None
    maximize: bool
    stochastic: bool
    salt: int
    lr: Varying
    rate1: Varying
    rate2: Varying
    eps: Varying
    weight_decay: Varying


def _widened(tensor: Tensor) -> Tensor:
    return _real(tensor).to(compute_dtype(_real(tensor)))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _new_values(a: Step, maxima: Sequence[Tensor] = ()) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """For each parameter, what changes and its new value, not yet rounded. `maxima` makes this AMSGrad."""
    for index, (param, grad, exp_avg, exp_avg_sq, step) in enumerate(zip(*a[:5], strict=True)):
        p = _widened(param)
        g = _widened(grad).to(p.dtype) / (1.0 if a.grad_scale is None else a.grad_scale) * (-1 if a.maximize else 1)
        mean = (1 - a.rate1) * _widened(exp_avg) + a.rate1 * g
        square = (1 - a.rate2) * _widened(exp_avg_sq) + a.rate2 * g * g
        largest = torch.maximum(_widened(maxima[index]), square) if maxima else square
        first, second = ((1 - (1 - rate) ** (step.double() + 1)).to(p.dtype) for rate in (a.rate1, a.rate2))
        lr = a.lr if a.lr_tensor is None else a.lr_tensor.reshape(())
        p = p * (1 - lr * a.weight_decay) - lr / first * mean / (largest.sqrt() / second.sqrt() + a.eps)
        pairs = [(_real(param), p), (_real(exp_avg), mean), (_real(exp_avg_sq), square), (step, step + 1)]
        pairs += [(_real(maxima[index]), largest)] if maxima else []
        yield pairs if a.found_inf is None else [(old, torch.where(a.found_inf != 0, old, new)) for old, new in pairs]


def _reference(a: Step) -> Tensors:
    rounded = ([new.to(old.dtype).flatten() for old, new in pairs] for pairs in _new_values(a))
    return [torch.cat(each) for each in zip(*rounded, strict=True)]


def _round_at_random(value: Tensor, key: Tensor) -> Tensor:
    """A float32 value, moved to one of its two bfloat16 neighbours. The key is an int64 scalar."""
    bits = torch.arange(value.numel(), device=value.device).view(value.shape) + key * 0x9E3779B9
    for _ in range(2):
        bits &= 0xFFFFFFFF
        bits = (bits ^ (bits >> 16)) * 0x45D9F3B
    moved = (value.view(torch.int32) + ((bits >> 16) & 0xFFFF).int()) & -0x10000
    return torch.where(value.isnan(), value, moved.view(torch.float32))


def step_in_torch(a: Step, maxima: Sequence[Tensor] = ()) -> None:
    """Plain torch ops, for any tensors."""
    for index, pairs in enumerate(_new_values(a, maxima)):
        for role, (old, new) in enumerate(pairs):
            if a.stochastic and old.dtype == torch.bfloat16 and role in (0, 2):
                new = _round_at_random(new.float(), a.steps[index].long() + (4 * (a.salt + index) + role) * 1_000_003)
            old.copy_(new)


def _fallback(a: Step) -> Sequence[Tensor]:
    first = a.params[0]
    alike = all(t.dtype == first.dtype and t.is_contiguous() and is_real(t) for each in a[:4] for t in each)
    if a.stochastic or not (HAS_FUSED_ADAMW and alike and first.is_cuda and first.dtype in KERNEL_DTYPES):
        step_in_torch(a)
        return ()
    # Given the scale, torch's fused kernel would overwrite the gradients.
    grads = a.grads if a.grad_scale is None else foreach_div(a.grads, a.grad_scale.reshape(()))
    skip = None if a.found_inf is None else (a.found_inf != 0).float().reshape(())
    foreach_add(a.steps, 1)
    numbers: dict[str, Any] = {"lr": a.lr if a.lr_tensor is None else a.lr_tensor, "eps": a.eps}
    numbers |= {"beta1": 1 - a.rate1, "beta2": 1 - a.rate2, "weight_decay": a.weight_decay}
    numbers |= {"amsgrad": False, "maximize": a.maximize, "found_inf": skip}
    fused_adamw(a.params, list(grads), a.exp_avgs, a.exp_avg_sqs, [], a.steps, **numbers)
    if skip is not None:
        foreach_sub(a.steps, [skip] * len(a.steps))
    return ()


def _check(a: Step) -> None:
    for param, *state in zip(a.params, a.exp_avgs, a.exp_avg_sqs, strict=True):
        for name, tensor in zip(("exp_avg", "exp_avg_sq"), state, strict=True):
            if tensor.shape != param.shape:
                raise ValueError(f"a parameter has shape {list(param.shape)}, but its {name} has {list(tensor.shape)}")


def _classify(a: Step) -> str:
    if any(tensor.dtype != each[0].dtype for each in a[:5] for tensor in each):
        return "kernels take states of one dtype"
    if any(t is not None and t.dtype != torch.float32 for t in (a.steps[0], a.lr_tensor, a.grad_scale, a.found_inf)):
        return "kernels take step counts and a learning rate in float32"
    reason = unsupported_dtype(*(each[0] for each in a[:4]))
    return reason or ("float32" if a.params[0].dtype == torch.float32 else "half")


def _example(
    draw: Draw,
    shapes: Sequence[tuple[int, ...]] = (),
    count: int = 0,
    dtype: torch.dtype = torch.float32,
    grads: torch.dtype | None = None,
    states: torch.dtype | None = None,
    lr: float = 0.3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    tensors: bool = False,
    found_inf: float | None = None,
    maximize: bool = False,
    stochastic: bool = False,
    size: float = 1.0,
    steps: Sequence[int] = (0, 1, 7, 999),
) -> Step:
    """`count` adds matrices of random sizes. With `tensors`, the learning rate and a gradient scale are tensors.

    `size` scales all values. The counters are judged as one vector, so a large one hides an error in the others.
    """
    shapes = [*shapes, *((draw.random.randrange(1, 40), draw.random.randrange(1, 3000)) for _ in range(count))]

    def scalar(value: float) -> Tensor:
        return torch.full((), value, device=draw.device, dtype=torch.float32)

    def data(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return draw.data(shape, dtype) if size == 1 else draw.normal(shape, dtype, std=size)

    def params(shape: tuple[int, ...]) -> Tensor:
        return draw.normal(shape, dtype) if draw.layout == "expanded" else data(shape, dtype)

    return Step(
        [params(shape) for shape in shapes],
        [data(shape, grads or dtype) for shape in shapes],
        [draw.normal(shape, states or dtype, std=0.3 * size) for shape in shapes],
        [draw.normal(shape, states or dtype, size**2, 0.3 * size**2).abs_() for shape in shapes],
        [scalar(draw.random.choice(steps)) for _ in shapes],
        scalar(lr) if tensors else None,
        scalar(3.0) if tensors else None,
        None if found_inf is None else scalar(found_inf),
        *(maximize, stochastic, 0, 0.0 if tensors else lr, 1 - betas[0], 1 - betas[1], eps, 0.1),
    )


def _vector(tensor: Tensor) -> Tensor | None:
    return tensor.view(math.prod(tensor.shape)) if tensor.is_contiguous() else None


def adamw(step: Step) -> None:
    updater(step)


_UPDATES = ("params", "exp_avgs", "exp_avg_sqs", "steps")
updater = register_update(
    Op(
        name="adamw",
        functions={"adamw": adamw},
        forward=Spec(
            "forward",
            Step,
            (),
            lambda a: (),
            _reference,
            work=lambda a: (0, total_bytes(*a.grads) + 2 * total_bytes(*a.params, *a.exp_avgs, *a.exp_avg_sqs)),
            updates=_UPDATES,
        ),
        backward=None,
        results=0,
        check=_check,
        fallback=_fallback,
        classes={"float32": "float32 parameters", "half": "bfloat16 or float16 parameters"},
        classify=_classify,
        example=_example,
        load_cases=cases_in("adamw"),
        layouts=dict.fromkeys((*_UPDATES, "grads"), _vector),
    )
)
