"""Recognises SiLU and GELU by what they compute, and runs them with the product that follows."""

import ast
import functools
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....ops.mlp.glu import GELU, GELU_TANH, SILU
from ....runtime.dispatch.dispatcher import DISPATCHERS
from .. import assumptions, probe, subclass, syntax
from ..assumptions import Assumptions
from ..fastpath import (
    Callee,
    Guarded,
    Known,
    ModulePath,
    Replacement,
    SitePath,
    child_guard,
    children,
    global_functions,
)
from ..guards import Guard, base_class
from ..probe import Refused, twin

_FUNCTIONS: dict[int, Any] = {SILU: F.silu, GELU_TANH: functools.partial(F.gelu, approximate="tanh"), GELU: F.gelu}
_glu = DISPATCHERS["glu"].__call__


def _confirm(*functions: Any) -> int:
    # Far enough to meet a clamp. Each value shares a row with a one, which is then the scale of its error.
    values = torch.logspace(-2, 4, 50, dtype=torch.float64)
    x = torch.stack([torch.cat([values, -values]), torch.ones(100, dtype=torch.float64)], -1)

    def trials(kind: int) -> Iterator[str | None]:
        return (probe.difference(_FUNCTIONS[kind], each, [x]) for each in functions)

    return probe.first_match(_FUNCTIONS, trials, "a SiLU or a GELU")


def _is_named_like_one(module: nn.Module) -> bool:
    empty = not (module._modules or module._parameters or module._buffers)
    return empty and bool(re.search("silu|swish|gelu|act", type(module).__name__, re.IGNORECASE))


def _of_module(module: nn.Module) -> tuple[int, Assumptions]:
    assumed = assumptions.of_forward(module)
    forwards = (twin(module, training).forward for training in (False, True))
    return probe.remembered(("activation", assumed), lambda: _confirm(*forwards)), assumed


def recognise(module: nn.Module) -> tuple[int, Guard]:
    """The glu op's number for the activation, and a guard for the module. Raises `Refused`."""
    (kind, assumed), cls = _of_module(module), base_class(module)

    def guard(child: Any) -> str | None:
        return assumed.broken(child) if base_class(child) is cls else "it is another module now"

    return kind, guard


def _tanh_gelu(module: Any, x: Any = None, *more: Any) -> Tensor | None:
    return F.gelu(x, approximate="tanh") if isinstance(x, Tensor) and not more else None


def _spelt_out_gelu(module: nn.Module) -> Replacement | None:
    """GPT-2's takes eight small ops."""
    code = getattr(subclass.original_forward(module), "__code__", None)
    if not (_is_named_like_one(module) and code and "tanh" in code.co_names):
        return None
    kind, assumed = _of_module(module)
    return Replacement("gelu", _tanh_gelu, assumed.broken) if kind == GELU_TANH else None


SPELT_OUT_GELU = ModulePath("mlp", _spelt_out_gelu)


def activations(module: nn.Module, forward: FunctionType) -> Guarded:
    """Why one was refused matters only in a module that has no other."""
    found, refusals = [], []
    for name, child in children(module, forward).items():
        try:
            if _is_named_like_one(child):
                kind, guard = recognise(child)
                found.append((Callee(f"self.{name}", "activation", kind), child_guard(name, guard)))
        except Refused as refusal:
            refusals.append(f"{name}: {refusal}")
    for spelling, (owner, name, function) in global_functions(forward).items():
        if name in ("silu", "gelu"):
            assumed = assumptions.of_global(owner, name)
            kind = probe.remembered(("activation", assumed), functools.partial(_confirm, function))
            found.append((Callee(spelling, "activation", kind), assumed.broken))
    if refusals and not found:
        raise Refused(refusals[0])
    return found


def gated(kind: int, activation: Any, gate: Any, up: Any) -> Any:
    """`activation(gate) * up`."""
    if isinstance(gate, Tensor) and isinstance(up, Tensor) and gate.dtype == up.dtype and gate.shape == up.shape:
        return _glu((gate, up), (kind,))[0]
    return activation(gate) * up


def _products(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
    """`activation(gate) * up`, in either order."""
    kinds = known.of("activation")
    for node in syntax.nodes(tree):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            left, right = node.left, node.right
            if syntax.is_call(left, kinds):
                kind = ast.Constant(kinds[ast.unparse(left.func)])
                yield {node: syntax.call(gated, kind, left.func, left.args[0], right)}
            elif syntax.is_call(right, kinds):
                kind = ast.Constant(kinds[ast.unparse(right.func)])
                yield {node: syntax.call(gated, kind, right.func, up=left, gate=right.args[0])}


GATE = SitePath("mlp", ("glu",), activations, _products)
