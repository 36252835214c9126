"""One Muon step on a list of matrices. `jg.optim.Muon` is its public face."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.dispatch.dispatcher import register_update
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import Op, Spec, Tensors, Varying
from ...runtime.stored.records import Rule, among
from ..cases import cases_in
from ..common import not_half, total_bytes, unsupported_dtype

ORIGINAL = 0
MATCH_RMS = 1
SPECTRAL = 2
ADJUSTMENTS = {None: ORIGINAL, "original": ORIGINAL, "match_rms_adamw": MATCH_RMS, "spectral_unclamped": SPECTRAL}
_ITERATIONS = Rule("from 0 to 99", range(100).__contains__)
BATCH_ELEMENTS = 2**26  # a matrix this large fills a GPU alone


class Step(NamedTuple):
    """The lists hold contiguous matrices of matching shapes, and each list has one dtype. Shapes often repeat.

    Updates params and momenta in place. eps is a scalar, and its dtype is the one in which the iteration runs.
    lr_tensor, if given, stands for lr. The last three numbers are known only at run time: pass them on to a GPU
    function as they are.
    """

    params: list[Tensor]
    grads: list[Tensor]
    momenta: list[Tensor]
    eps: Tensor
    lr_tensor: Tensor | None
    nesterov: bool
    iterations: int
    adjustment: int
    linear: float
    cubic: float
    quintic: float
    lr: Varying
    momentum: Varying
    weight_decay: Varying


def _orthogonalized(updates: Tensor, a: Step) -> Tensor:
    """The Newton-Schulz iteration, on a stack of matrices."""
    if updates.shape[1] > updates.shape[2]:
        return _orthogonalized(updates.mT, a).mT
    x = updates / torch.linalg.vector_norm(updates, dim=(1, 2), keepdim=True).clamp(min=a.eps)
    for _ in range(a.iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=a.cubic, alpha=a.quintic), x, beta=a.linear)
    return x


def _rate_factor(rows: int, columns: int, adjustment: int) -> float:
    if adjustment == MATCH_RMS:
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(rows / columns if adjustment == SPECTRAL else max(1, rows / columns))


def _step(a: Step, batch: Sequence[int]) -> None:
    """In place, on matrices of one shape."""
    updates = []
    for index in batch:
        grad = a.grads[index].to(a.momenta[index].dtype)
        mean = a.momenta[index].lerp_(grad, 1 - a.momentum)
        updates.append((grad.lerp(mean, a.momentum) if a.nesterov else mean).to(a.eps.dtype))
    stack = torch.stack(updates) if len(updates) > 1 else updates[0][None]
    for index, update in zip(batch, _orthogonalized(stack, a), strict=True):
        param, factor = a.params[index], _rate_factor(update.shape[0], update.shape[1], a.adjustment)
        if a.lr_tensor is None:
            param.mul_(1 - a.lr * a.weight_decay).add_(update, alpha=-a.lr * factor)
        else:
            param.mul_(1 - a.lr_tensor * a.weight_decay).addcmul_(update, a.lr_tensor, value=-factor)


def _reference(a: Step) -> Tensors:
    a = a._replace(params=[each.clone() for each in a.params], momenta=[each.clone() for each in a.momenta])
    for index in range(len(a.params)):
        _step(a, [index])
    return [torch.cat([each.flatten() for each in tensors]) for tensors in (a.params, a.momenta)]


def _batches(params: Sequence[Tensor]) -> Iterator[list[int]]:
    by_shape: dict[torch.Size, list[int]] = {}
    for index, param in enumerate(params):
        by_shape.setdefault(param.shape, []).append(index)
    for shape, indices in by_shape.items():
        size = max(BATCH_ELEMENTS // shape.numel(), 1)
        yield from (indices[start : start + size] for start in range(0, len(indices), size))


def _fallback(a: Step) -> Sequence[Tensor]:
    for batch in _batches(a.params):
        _step(a, batch)
    return ()


def check_matrix(param: Tensor, mean: Tensor) -> None:
    if param.ndim != 2:
        raise ValueError(f"Muon takes only matrices, but a parameter has shape {list(param.shape)}")
    if mean.shape != param.shape:
        raise ValueError(f"a parameter has shape {list(param.shape)}, but its momentum_buffer has {list(mean.shape)}")


def _check(a: Step) -> None:
    for param, mean in zip(a.params, a.momenta, strict=True):
        check_matrix(param, mean)


def _classify(a: Step) -> str:
    if any(tensor.dtype != each[0].dtype for each in a[:3] for tensor in each):
        return "kernels take states of one dtype"
    reason = unsupported_dtype(*(each[0] for each in a[:3]), a.lr_tensor) or not_half(a.eps)
    return reason or ("float32" if a.params[0].dtype == torch.float32 else "half")


def _work(a: Step) -> tuple[int, int]:
    """Of three products, two are symmetric, and count as half."""
    sides = [sorted(param.shape) for param in a.params]
    flops = a.iterations * sum(short**2 * (3 * long + short) for short, long in sides)
    return flops, total_bytes(*a.grads) + 2 * total_bytes(*a.params, *a.momenta)


def _example(
    draw: Draw,
    shapes: Sequence[tuple[int, int]] = (),
    count: int = 0,
    dtype: torch.dtype = torch.float32,
    precision: torch.dtype = torch.bfloat16,
    lr: float = 0.5,
    lr_tensor: bool = False,
    nesterov: bool = True,
    iterations: int = 5,
    adjustment: int = ORIGINAL,
    coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
) -> Step:
    """`count` adds pairs of matrices of random sizes. Parameters are small, so that their update shows."""
    drawn = [(draw.random.randrange(40, 400), draw.random.randrange(40, 400)) for _ in range(count)]
    shapes = [*drawn, *shapes, *drawn]
    return Step(
        [draw.normal(shape, dtype, std=0.02) for shape in shapes],
        [draw.data(shape, dtype) for shape in shapes],
        [draw.normal(shape, dtype, std=0.3) for shape in shapes],
        torch.full((), eps, dtype=precision, device=draw.device),
        torch.full((), lr, dtype=torch.float32, device=draw.device) if lr_tensor else None,
        *(nesterov, iterations, adjustment, *coefficients, 0.0 if lr_tensor else lr, 0.9, 0.1),
    )


def muon(step: Step) -> None:
    updater(step)


updater = register_update(
    Op(
        name="muon",
        functions={"muon": muon},
        forward=Spec("forward", Step, (), lambda a: (), _reference, _work, ("params", "momenta"), products=True),
        backward=None,
        results=0,
        check=_check,
        domains={"adjustment": among(ADJUSTMENTS.values()), "iterations": _ITERATIONS},
        fallback=_fallback,
        classes={"float32": "float32 parameters", "half": "bfloat16 or float16 parameters"},
        classify=_classify,
        example=_example,
        load_cases=cases_in("muon"),
        torch_first=frozenset({"float32", "half"}),
    )
)
