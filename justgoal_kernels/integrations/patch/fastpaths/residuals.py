"""An RMS norm of the residual stream, with the sum before it or with the copy that goes past it."""

import ast
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from ....ops.norms.add_rms import add_rms_norm
from ....ops.norms.shapes import rms_options
from ....runtime.dispatch.autograd import Route, apply_direct
from ....runtime.dispatch.dispatcher import DISPATCHERS
from ....runtime.dispatch.memo import Memo
from ....runtime.dispatch.modes import state
from .. import syntax
from ..fastpath import Known, SitePath
from ..guards import is_plain_training, parameter
from .norms import Norm, rms_norms

_NORM, _SUM = DISPATCHERS["rms_norm"], DISPATCHERS["add_rms_norm"]
_routes = Memo()


def add_norm(norm: Norm, module: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """`module(a + b)` and `a + b`."""
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape:
        weight, dtype = parameter(module, norm.weight), a.dtype
        if dtype != b.dtype:  # the op's result has the dtype of its first operand
            dtype = torch.promote_types(dtype, b.dtype)
            a, b = (a, b) if a.dtype == dtype else (b, a)
        if a.dtype == dtype and b.is_floating_point() and norm.takes(weight, a) and not norm.widens(weight, dtype):
            return add_rms_norm(a, b, weight, getattr(module, norm.eps), weight_offset=norm.offset)
    total = a + b
    return module(total), total


def _sums(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
    """`total = a + b`, perhaps `residual = total`, and then a statement that is sure to call `norm(total)`."""
    norms = known.of("rms_norm")
    for block in syntax.blocks(tree):
        for index, statement in enumerate(block):
            total, value = syntax.target(statement), getattr(statement, "value", None)
            if total is None or not (isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add)):
                continue
            later = (s for s in block[index + 1 :] if not (syntax.target(s) and syntax.spelling(s.value) == total))
            if not isinstance(following := next(later, None), (ast.Assign, ast.Return)):
                continue
            for node in syntax.sure_nodes(following):
                if syntax.is_call(node, norms) and syntax.spelling(node.args[0]) == total:
                    normed, norm = syntax.temporary("normed", node), syntax.bound(norms[ast.unparse(node.func)])
                    both = syntax.call(add_norm, norm, node.func, value.left, value.right)
                    yield {statement: syntax.assign([normed, total], both), node: syntax.name(normed)}


def _route(x: Tensor, weight: Tensor | None, scalars: tuple[float, float], strict: bool) -> Route | Literal[False]:
    if not (_NORM.has_kernel((x, weight), scalars, strict) and _SUM.has_kernel((x, x, weight), scalars, strict)):
        return False

    runner = None

    def forward(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal runner
        operands = tensors[::2]
        runner = runner or _NORM.forward.loaded(operands, scalars, strict)
        output, rstd = runner(operands) if runner else _NORM.forward(operands, scalars, strict)
        return output, tensors[0].detach(), rstd

    return Route(forward, _SUM.index_map, _SUM.backward.loaded, scalars, strict)


def fork(norm: Norm, module: Any, x: Any) -> tuple[Any, Any]:
    """`module(x)` and `x`, as one autograd node.

    The forward is `rms_norm`'s and the backward `add_rms_norm`'s, which adds the two gradients of x on its way.
    """
    if is_plain_training(x) and not state.observer:
        weight = parameter(module, norm.weight)
        if norm.takes(weight, x) and not norm.widens(weight, x.dtype):
            options = rms_options("input", x, getattr(module, norm.eps), norm.offset), state.strict
            if (route := _routes.recent(options, (x, weight))) is None:
                route = _routes.get(options, (x, weight), functools.partial(_route, x, weight, *options))
            if route:
                return apply_direct(route, x, x.detach(), weight)
    return module(x), x


def _forks(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
    """`residual = x`, and then `x = norm(x)`."""
    norms = known.of("rms_norm")
    for block in syntax.blocks(tree):
        for first, second in itertools.pairwise(block):
            residual, x = syntax.target(first), syntax.target(second)
            if residual and x and syntax.is_call(call := second.value, norms):
                if syntax.spelling(first.value) == syntax.spelling(call.args[0]) == x:
                    both = syntax.call(fork, syntax.bound(norms[ast.unparse(call.func)]), call.func, first.value)
                    yield {first: [], second: syntax.assign([x, residual], both)}


def _unmatched(module: Any, known: Known, running: set[str]) -> str | None:
    if known.of("rms_norm") and "add_rms_norm" not in running and re.search("Layer$|Block$", type(module).__name__):
        return "none of its norms follows a sum, or reads the residual"
    return None


SUM = SitePath("norms", ("add_rms_norm",), rms_norms, _sums, _unmatched)
FORK = SitePath("norms", ("add_rms_norm",), rms_norms, _forks)
