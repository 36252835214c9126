"""The op `dropout_attention`, which runs the calls of `attention` that have dropout.

Torch's generator draws one seed for each query and each key, and the op is a plain function of those. So seeding,
checkpointing, CUDA graphs and compilers treat its dropout as they do any of torch's random ops.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.dispatch.routing import UNWRAPPERS, transforming
from ...runtime.plans.target import INTERPRETING
from ...runtime.specs.cases import Draw
from ...runtime.specs.definition import Op, Spec, Tensors
from ..cases import cases_in
from ..common import HALF
from . import dropout_reference, operands, reference
from .dropout_reference import Backward, Forward, without_seeds
from .example import example
from .fallback import fallback

NAME = "dropout_attention"
_left_to_torch = False  # for every thread, since checkpointing repeats a forward on autograd's own


@contextlib.contextmanager
def left_to_torch() -> Iterator[None]:
    """Has torch's attention draw all dropout, so that a patched model drops what the unpatched one does."""
    global _left_to_torch
    before, _left_to_torch = _left_to_torch, True
    try:
        yield
    finally:
        _left_to_torch = before


def has_kernels(query: Tensor, dtype: torch.dtype) -> bool:
    """Whether any may take this query, once it is in this dtype."""
    return dtype in HALF and (query.is_cuda or INTERPRETING) and not _left_to_torch


def suits(a: reference.Forward) -> bool:
    """Whether to draw seeds for a call. Any other gets torch's dropout, from a generator that is left as it was."""
    q, k = a.query, a.key
    if not (0 < a.dropout_p < 1 and has_kernels(q, q.dtype)) or transforming():
        return False
    return q.ndim == k.ndim == 4 and not q.is_nested and type(q).__name__ not in UNWRAPPERS


def seed_count(a: reference.Forward | Forward) -> int:
    q, k = a.query, a.key
    return q.size(0) * q.size(1) * q.size(2) + k.size(0) * k.size(1) * k.size(2)


def draw_seeds(a: reference.Forward) -> Tensor:
    return torch.randint(-(2**31), 2**31, (seed_count(a),), dtype=torch.int32, device=a.query.device)


def inputs(a: reference.Forward, seeds: Tensor) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """This op's tensors and scalars, from those of `attention`."""
    tensors = (a.query, a.key, a.value, a.attn_mask, a.sinks, a.document_ids, seeds)
    return tensors, (a.scale, a.left, a.right, a.bottom_right, a.softcap, a.dropout_p, a.return_lse)


def _check(a: Forward) -> None:
    operands.check(without_seeds(a))
    if not 0 < a.dropout_p < 1:
        raise ValueError(f"dropout_p must lie in (0, 1), not {a.dropout_p}")
    if a.query.ndim != 4 or a.key.ndim != 4:
        raise ValueError(f"query and key must be [B, H, S, D], not {list(a.query.shape)} and {list(a.key.shape)}")
    if a.seeds.dtype != torch.int32 or a.seeds.shape != (seed_count(a),):
        raise ValueError(f"seeds must hold one int32 for each query and key, not {list(a.seeds.shape)} {a.seeds.dtype}")


_CLASSES = {
    "d64": "half precision, head dimensions of at most 64 (the larger of D and Dv), with any option but attn_mask",
    "d128": "the same, with head dimensions of at most 128",
    "d512": "the same, with head dimensions of at most 512",
    "mask": "half precision, head dimensions of at most 512, with a boolean or additive attn_mask and any other option",
}


def _classify(a: Forward | Backward) -> str:
    plain = without_seeds(a._replace(dropout_p=0.0))
    if (reason := operands.classify(plain)) not in operands.CLASSES:
        return reason
    dim = max(a.query.shape[-1], a.value.shape[-1])
    return "mask" if a.attn_mask is not None else "d64" if dim <= 64 else "d128" if dim <= 128 else "d512"


def _allocate(a: Forward | Backward) -> Tensors:
    return (operands.allocate_forward if isinstance(a, Forward) else operands.allocate_backward)(without_seeds(a))


def _work(a: Forward | Backward) -> tuple[int, int]:
    return operands.work(without_seeds(a))


def _fallback(a: Forward) -> Sequence[Tensor]:
    """Torch's fused kernels take no seeds, and draw a mask of their own."""
    return fallback(without_seeds(a))


def _example(draw: Draw, dropout_p: float = 0.1, **params: Any) -> Forward:
    """The other settings are those of `attention`, without `sequences`."""
    a = example(draw, **params)._replace(dropout_p=dropout_p)
    seeds = draw.labels((seed_count(a),), 2**32, 0.0, 0).int()
    tensors, scalars = inputs(a, seeds)
    return Forward(*tensors, *scalars)


def op_for(attention: Callable[..., Any]) -> Op:
    """`attention` is the public function, which routes calls here."""
    return Op(
        name=NAME,
        functions={NAME: attention},
        forward=Spec("forward", Forward, operands.OUTPUTS, _allocate, dropout_reference.forward, _work),
        backward=Spec("backward", Backward, operands.GRADIENTS, _allocate, dropout_reference.backward, _work),
        results=2,
        check=_check,
        domains=operands.DOMAINS,
        fallback=_fallback,
        classes=_CLASSES,
        classify=_classify,
        example=_example,
        load_cases=cases_in(NAME),
        layouts=operands.LAYOUTS,
        torch_first=frozenset(_CLASSES),
    )
