"""Recognises a model's `rotate(q, k, cos, sin)` by what it computes, and runs it, with the norms of q and k."""

import ast
import functools
import itertools
import re
from collections.abc import Collection, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...._compat import any_autocast
from ....ops.rotary.qk_norm import qk_norm_rope
from ....ops.rotary.rope import rope
from .. import assumptions, probe, syntax
from ..fastpath import Callee, Guarded, Known, SitePath, global_functions
from ..guards import parameter
from ..probe import Refused, noise
from .norms import Norm, rms_norms


class Rotation(NamedTuple):
    interleaved: bool
    channels: int  # that one value of cos turns
    promotes: bool = False  # a wider cos widens the results

    def run(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return rope(q, k, cos, sin, rotary_dim=self.channels * cos.shape[-1], interleaved=self.interleaved)

    def takes(self, q: Any, k: Any, cos: Any, sin: Any) -> bool:
        """Whether the tensors are like those of the probe."""
        if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(cos, Tensor)):
            return False
        if (q.ndim, k.ndim, cos.ndim) != (4, 4, 3) or q.dtype != k.dtype or cos.shape != sin.shape:
            return False
        (batch, _, length, dim), (rows, positions, _) = q.shape, cos.shape
        if (batch, length, dim) != (k.shape[0], k.shape[2], k.shape[3]) or positions != length:
            return False
        # Under autocast, attention would narrow the widened results again.
        return (rows == 1 or rows == batch) and (q.dtype == cos.dtype or not self.promotes or any_autocast())


def _confirm(function: Any) -> Rotation:
    """The op must agree with the function at every width of cos that the function takes."""
    q, k = noise(2, 6, 5, 16), noise(2, 3, 5, 16)
    tables = [(noise(2, 5, width), noise(2, 5, width)) for width in (16, 8, 4)]
    tables = [table for table in tables if probe.accepts(function, q, k, *table)] or tables

    def trials(rotation: Rotation) -> Iterator[str | None]:
        if not all(probe.accepts(rotation.run, q, k, *table) for table in tables):
            return iter(["results"])
        return (probe.difference(rotation.run, function, [q, k, *table]) for table in tables)

    candidates = itertools.starmap(Rotation, itertools.product((False, True), (1, 2)))
    rotation = probe.first_match(candidates, trials, "a rotation of the form f(q, k, cos, sin)")
    halves = q.bfloat16(), k.bfloat16(), *tables[0]
    keeps_dtype = probe.accepts(function, *halves) and function(*halves)[0].dtype == torch.bfloat16
    return rotation._replace(promotes=not keeps_dtype)


def _rotations(module: nn.Module, forward: FunctionType) -> Guarded:
    found, refusals = [], []
    for spelling, (owner, name, function) in global_functions(forward).items():
        if re.search("rotary|rope", name) and not isinstance(function, type):
            try:
                assumed = assumptions.of_global(owner, name)
                rotation = probe.remembered(("rotation", assumed), functools.partial(_confirm, function))
                found.append((Callee(spelling, "rotation", rotation), assumed.broken))
            except Refused as refusal:
                refusals.append(f"{name}: {refusal}")
    if refusals and not found:
        raise Refused(refusals[0])
    return found


def rotate(rotation: Rotation, function: Any, *tensors: Any) -> Any:
    """`function(q, k, cos, sin)`."""
    return rotation.run(*tensors) if rotation.takes(*tensors) else function(*tensors)


def _calls(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
    rotations = known.of("rotation")
    for node in syntax.nodes(tree):
        if syntax.is_call(node, rotations, 4):
            yield {node: syntax.routed(node, rotate, syntax.bound(rotations[ast.unparse(node.func)]))}


def _unmatched(module: Any, known: Known, running: set[str]) -> str | None:
    if known.of("rotation") and not running & {"rope", "qk_norm_rope"}:
        return "it does not call its rotation as f(q, k, cos, sin) outside a loop"
    return None


ALONE = SitePath("rotary", ("rope",), _rotations, _calls, _unmatched)


class _Steps(NamedTuple):
    rotation: Rotation
    of_q: Norm
    of_k: Norm
    transposed: bool  # the model applies its norms to [B, S, H, D]


def norm_rotate(steps: _Steps, q_norm: Any, k_norm: Any, function: Any, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    """`function(q_norm(q), k_norm(k), cos, sin)`."""
    rotation, of_q, of_k, transposed = steps
    if rotation.takes(q, k, cos, sin) and of_q.offset == of_k.offset:
        q_weight, k_weight = parameter(q_norm, of_q.weight), parameter(k_norm, of_k.weight)
        widened = (of_q.promotes and q_weight.dtype != q.dtype) or (of_k.promotes and k_weight.dtype != k.dtype)
        eps, fit = getattr(q_norm, of_q.eps), of_q.takes(q_weight, q) and of_k.takes(k_weight, k)
        if fit and eps == getattr(k_norm, of_k.eps) and (not widened or any_autocast()):
            turned = {"rotary_dim": rotation.channels * cos.shape[-1], "interleaved": rotation.interleaved}
            return qk_norm_rope(q, k, q_weight, k_weight, cos, sin, eps, weight_offset=of_q.offset, **turned)
    if transposed:
        q, k = q_norm(q.transpose(1, 2)).transpose(1, 2), k_norm(k.transpose(1, 2)).transpose(1, 2)
    else:
        q, k = q_norm(q), k_norm(k)
    return rotate(rotation, function, q, k, cos, sin)


def _norm_before(statements: list[Any], variable: Any, norms: Collection[str]) -> tuple[Any, bool] | None:
    """The call in the last `variable = norm(x)`, and whether `.transpose(1, 2)` follows it."""
    last = next((each for each in reversed(statements) if syntax.target(each) == syntax.spelling(variable)), None)
    if last is None or not isinstance(variable, ast.Name):
        return None
    transposed = isinstance(last.value, ast.Call) and ast.unparse(last.value).endswith(").transpose(1, 2)")
    call = last.value.func.value if transposed else last.value
    return (call, transposed) if syntax.is_call(call, norms) else None


def _normed_calls(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
    """`... = function(q, k, cos, sin)`, where q and k come straight from norms."""
    rotations, norms = known.of("rotation"), known.of("rms_norm")
    for block in syntax.blocks(tree):
        for index, statement in enumerate(block):
            if isinstance(statement, ast.Assign) and syntax.is_call(call := statement.value, rotations, 4):
                q, k = (_norm_before(block[:index], variable, norms) for variable in call.args[:2])
                if q and k and q[1] == k[1] and q[0] is not k[0]:
                    (q_norm, transposed), (k_norm, _) = q, k
                    of_q, of_k = (norms[ast.unparse(each.func)] for each in (q_norm, k_norm))
                    steps = syntax.bound(_Steps(rotations[ast.unparse(call.func)], of_q, of_k, transposed))
                    fused = syntax.routed(call, norm_rotate, steps, q_norm.func, k_norm.func)
                    yield {call: fused, q_norm: q_norm.args[0], k_norm: k_norm.args[0]}


def _rotations_and_norms(module: nn.Module, forward: FunctionType) -> Guarded:
    rotations = list(_rotations(module, forward))
    return [*rotations, *rms_norms(module, forward)] if rotations else []


WITH_NORMS = SitePath("rotary", ("qk_norm_rope",), _rotations_and_norms, _normed_calls)
