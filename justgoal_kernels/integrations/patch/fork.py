"""A norm whose input also goes on as the residual, as one autograd node.

The forward is `rms_norm`'s and the backward `add_rms_norm`'s, which adds the two gradients of the input on its way.
"""

import functools
from typing import Any, Literal

from torch import Tensor

from ...ops.norms.shapes import rms_options
from ...runtime.autograd import Route, apply_direct
from ...runtime.dispatch import DISPATCHERS
from ...runtime.memo import Memo
from ...runtime.modes import state
from .eager import is_plain_training
from .norms import parameter, rms_plan, widens

_NORM, _SUM = DISPATCHERS["rms_norm"], DISPATCHERS["add_rms_norm"]
_routes = Memo()


def _route(x: Tensor, weight: Tensor | None, scalars: tuple[float, float], strict: bool) -> Route | Literal[False]:
    if not (_NORM.has_kernel((x, weight), scalars, strict) and _SUM.has_kernel((x, x, weight), scalars, strict)):
        return False

    def forward(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        output, rstd = _NORM.forward(tensors[::2], scalars, strict)
        return output, tensors[0].detach(), rstd

    return Route(forward, _SUM.wiring, _SUM.backward.loaded, scalars, strict)


def fork(norm: Any, x: Any) -> tuple[Any, Any]:
    """`norm(x)` and `x`. The caller must not change the second in place."""
    if is_plain_training(x) and not state.observer and (plan := rms_plan(norm)) is not None:
        weight = parameter(norm, plan.weight)
        if not widens(plan, weight, x.dtype):
            options = rms_options("input", x, getattr(norm, plan.eps), plan.offset), state.strict
            if (route := _routes.recent(options, (x, weight))) is None:
                route = _routes.get(options, (x, weight), functools.partial(_route, x, weight, *options))
            if route:
                return apply_direct(route, x, x.detach(), weight)
    return norm(x), x
