"""Runs a model's rotary function as `rope`, or with the norms of q and k before it as `qk_norm_rope`."""

import ast
import functools
import re
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...._compat import any_autocast
from ....ops.rotary.qk_norm import qk_norm_rope
from .. import assumptions, probe, source, syntax
from ..fastpath import Callee, Guarded, Known, SitePath, global_functions, note
from ..guards import parameter
from ..probe import Refused
from .norms import Norm, rms_norms
from .rotations import Arguments, Form, Rotation, confirm


@functools.lru_cache(maxsize=256)
def _calls_of(forward: FunctionType, code: CodeType, spelling: str) -> tuple[Arguments, ...]:
    """Each way in which the forward, while it has this code, calls the function."""
    calls = (node for node in syntax.nodes(source.read(forward)) if syntax.is_call(node, [spelling], None))
    return tuple(dict.fromkeys(each for each in map(Arguments.of, calls) if each is not None))


def _rotations(module: nn.Module, forward: FunctionType) -> Guarded:
    found, refusals = [], []
    for spelling, (owner, name, function) in global_functions(forward).items():
        if re.search("rotary|rope", name) and not isinstance(function, type):
            try:
                if not (calls := _calls_of(forward, forward.__code__, spelling)):
                    raise Refused("no plain call of it was found outside a loop")
                assumed = assumptions.of_global(owner, name)
                forms = tuple(
                    probe.remembered(("rotation", assumed, call), functools.partial(confirm, function, call))
                    for call in calls
                )
                found.append((Callee(spelling, "rotation", forms), assumed.broken))
            except Refused as refusal:
                refusals.append(f"{name}: {refusal}")
    if refusals and not found:
        raise Refused(refusals[0])
    return found


def _form_of(node: Any, known: Known) -> Form | None:
    """If the node calls a rotation."""
    if not syntax.is_call(node, rotations := known.of("rotation"), None):
        return None
    return next((form for form in rotations[ast.unparse(node.func)] if form.arguments == Arguments.of(node)), None)


def rotate(rotation: Rotation, function: Any, *tensors: Any) -> Any:
    """`function(q, k, cos, sin)`."""
    return rotation.run(*tensors) if rotation.takes(*tensors) else function(*tensors)


def rotate_as(form: Form, owner: Any, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """`function(*args, **keywords)`, for any other form."""
    operands = form.arguments.operands(args, keywords)
    if any([isinstance(each, Tensor) and each.requires_grad for each in operands[form.layout.heads :]]):
        note(owner, "rope", "its angles need a gradient, which no kernel gives")
        return function(*args, **keywords)
    result = form.fitted(operands).run(*operands)
    note(owner, "rope", "its arguments are not like those of the probe" if result is None else None)
    return function(*args, **keywords) if result is None else result


def _calls(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
    for node in syntax.nodes(tree):
        if (form := _form_of(node, known)) and form.is_plain:
            yield {node: syntax.routed(node, rotate, syntax.bound(form.rotation))}
        elif form:
            yield {node: syntax.routed(node, rotate_as, syntax.bound(form), syntax.name("self"))}


ALONE = SitePath("rotary", ("rope",), _rotations, _calls)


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


def norm_rotate_one(norm: Norm, module: Any, form: Form, function: Any, x: Any, /, *args: Any, **keywords: Any) -> Any:
    """`function(module(x), *args, **keywords)`, for a model that turns q and k one at a time."""
    operands = form.arguments.operands((x, *args), keywords)
    if tensors := (fitted := form.fitted(operands)).standard(operands):
        (q, k, cos, sin), weight, rotation = tensors, parameter(module, norm.weight), fitted.rotation
        if norm.takes(weight, x) and not norm.widens(weight, x.dtype):
            weights, eps = (weight, None if weight is None else weight.detach()), getattr(module, norm.eps)
            turned: Any = {"rotary_dim": rotation.channels * cos.shape[-1], "interleaved": rotation.interleaved}
            return fitted.results(*qk_norm_rope(q, k, *weights, cos, sin, eps, weight_offset=norm.offset, **turned))
    return rotate_as(form, None, function, module(x), *args, **keywords)


def _normed_pair(statements: list[Any], call: ast.Call, form: Form, norms: dict[str, Norm]) -> Iterator[syntax.Edit]:
    q, k = (_norm_before(statements, variable, norms) for variable in call.args[:2])
    if q and k and q[1] == k[1] and q[0] is not k[0]:
        (q_norm, transposed), (k_norm, _) = q, k
        of_q, of_k = (norms[ast.unparse(each.func)] for each in (q_norm, k_norm))
        steps = syntax.bound(_Steps(form.rotation, of_q, of_k, transposed))
        fused = syntax.routed(call, norm_rotate, steps, q_norm.func, k_norm.func)
        yield {call: fused, q_norm: q_norm.args[0], k_norm: k_norm.args[0]}


def _normed_one(statements: list[Any], call: ast.Call, form: Form, norms: dict[str, Norm]) -> Iterator[syntax.Edit]:
    match _norm_before(statements, call.args[0], norms):
        case (normed, False):
            norm = syntax.bound(norms[ast.unparse(normed.func)])
            yield {
                call: syntax.routed(call, norm_rotate_one, norm, normed.func, syntax.bound(form)),
                normed: normed.args[0],
            }


def _normed_calls(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
    """`... = function(q, k, cos, sin)`, or that of one of them, where the heads come straight from norms."""
    for block in syntax.blocks(tree):
        for index, statement in enumerate(block):
            if isinstance(statement, ast.Assign) and (form := _form_of(statement.value, known)):
                call: Any = statement.value
                if form.is_plain:
                    yield from _normed_pair(block[:index], call, form, known.of("rms_norm"))
                elif form.layout.heads == 1 and call.args and not (form.unzips or form.trailing):
                    yield from _normed_one(block[:index], call, form, known.of("rms_norm"))


def _rotations_and_norms(module: nn.Module, forward: FunctionType) -> Guarded:
    rotations = list(_rotations(module, forward))
    return [*rotations, *rms_norms(module, forward)] if rotations else []


WITH_NORMS = SitePath("rotary", ("qk_norm_rope",), _rotations_and_norms, _normed_calls)
