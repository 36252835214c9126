"""Linear layers that read one input, such as q, k and v, as one autograd node.

The products are torch's. Their gradients add up inside the backward's products, which saves a pass over memory for each
layer but the first, and one node costs the host less than four a layer.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...._compat import any_autocast, bare_apply
from ....ops.gemm import addmm, addmm_, mm
from ....runtime import branches
from ....runtime.dispatch.memo import PLAIN
from ...peft import layers as adapted
from .. import autocast, recompute, syntax
from ..fastpath import Callee, Guarded, Known, SitePath, child_guard, children, note
from ..fp8 import layers as fp8
from ..guards import is_plain_training, parameter

_PLAIN_OR_NONE = {*PLAIN, type(None)}


def accumulated(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total + a @ b`. Autocast does not reach ops that work in place."""
    return addmm(total, a, b) if any_autocast() else addmm_(total, a, b)


class _Linears(torch.autograd.Function):
    """Takes what to keep instead of the input, and `heads`, if any; the input; and each layer's weight and bias."""

    @staticmethod
    def forward(ctx: Any, source: recompute.Source | None, heads: Any, x: Tensor, *parameters: Any) -> Any:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.shape, ctx.heads, (ctx.make, kept) = x.shape, heads, source or (None, (x,))
        ctx.save_for_backward(*weights, *kept if any(ctx.needs_input_grad[3::2]) else ())
        ctx.set_materialize_grads(False)
        # Autograd would forbid the model to change a view in place, and with a bias even the product is one.
        pairs = zip(weights, biases, strict=True)
        if heads is not None:
            rows = x.flatten(0, -2) if x.ndim > 2 else x
            return tuple([F.linear(rows, w, b).view(heads).transpose(1, 2).detach() for w, b in pairs])
        return tuple([F.linear(x, w) if b is None else F.linear(x, w, b).detach() for w, b in pairs])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        if ctx.heads is not None:
            grads = tuple([None if grad is None else grad.transpose(1, 2) for grad in grads])
        given = [(i, grad.reshape(-1, saved[i].shape[0])) for i, grad in enumerate(grads) if grad is not None]
        found: list[Tensor | None] = [None] * len(needs)
        rows: Any = None
        total = None
        if kept := saved[len(grads) :]:
            rows = (ctx.make(*kept) if ctx.make else kept[0]).reshape(-1, ctx.shape[-1])
        with branches.Branch() as branch:
            for index, grad in given:
                found[2 * index] = branch.run(mm, grad.t(), rows) if needs[2 * index] else None
                found[2 * index + 1] = grad.sum(0) if needs[2 * index + 1] else None
            del rows  # so that the input's gradient can take its memory
            for index, grad in given:
                total = mm(grad, saved[index]) if total is None else accumulated(total, grad, saved[index])
        return None, None, None if total is None else total.view(ctx.shape), *found


_apply = bare_apply(_Linears)


def linear_layers(module: nn.Module, forward: FunctionType) -> Guarded:
    """Of any class, since a layer may be adapted or merged later. The guards pass those that `linears` takes."""
    for name, child in children(module, forward).items():
        if hasattr(child, "in_features") and hasattr(child, "out_features"):
            yield Callee(f"self.{name}", "linear", child=True), child_guard(name, adapted.obstacle)


def plain_parameters(owner: Any, x: Tensor, layers: Sequence[Any]) -> list[Any] | None:
    """Each layer's weight and bias, if one node can take them."""
    parameters: list[Any] = []
    for layer in layers:
        own = layer._parameters  # pruning renames one, and a replica of DataParallel has none
        parameters += (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (layer.weight, layer.bias)
    plain = _PLAIN_OR_NONE.issuperset(map(type, parameters))
    if len(layers) > 1:
        note(owner, "linears", None if plain else "a weight is a tensor subclass")
    return parameters if plain and x.is_floating_point() and x.numel() > 0 else None


def joined(operands: Sequence[Any], heads: Any = None, untouched: Any = False) -> Sequence[Tensor]:
    """`linears`, from the input and each layer's weight and bias, as `autocast.operands` gives them."""
    source = recompute.source(operands[0]) if untouched else None
    if source or heads is not None or len(operands) > 3:
        return _apply(source, heads, *operands)
    return [F.linear(*operands)]


def are_plain(layers: Sequence[Any], x: Any) -> bool:
    """Whether none is adapted or quantised, or takes x in FP8."""
    return all([type(layer) is nn.Linear or fp8.runs_wide(layer, x) for layer in layers])


def _may_be_cast(layer: Any) -> bool:
    return any_autocast() and parameter(layer, "weight").dtype is torch.float32


def linears(owner: Any, x: Any, *layers: Any, heads: Any = None, untouched: Any = False) -> Sequence[Any]:
    """`layer(x)` for each layer, or with a shape in `heads`, `layer(x).view(heads).transpose(1, 2)`.

    If no other code has had x since it was made, it is `untouched`, and may be recomputed.
    """
    if not are_plain(layers, x):
        if results := fp8.projected(x, layers, heads, untouched) or adapted.projected(owner, x, layers, heads):
            return results
    elif is_plain_training(x) and (len(layers) > 1 or _may_be_cast(layers[0]) or (untouched and recompute.pays(x))):
        if (parameters := plain_parameters(owner, x, layers)) and (operands := autocast.operands(x, parameters)):
            return joined(operands, heads, untouched)
    elif branches.are_allowed():
        results = branches.side_by_side(lambda layer: layer(x), layers)
        return results if heads is None else [each.view(heads).transpose(1, 2) for each in results]
    return [layer(x) if heads is None else layer(x).view(heads).transpose(1, 2) for layer in layers]


def lone(owner: Any, x: Any, layer: Any) -> Any:
    """`layer(x)`."""
    if type(layer) is nn.Linear and not _may_be_cast(layer):
        if "forward" in layer.__dict__:
            return layer(x)
        return F.linear(x, parameter(layer, "weight"), parameter(layer, "bias"))  # its guard has passed
    return linears(owner, x, layer)[0]


def _heads_shape(places: list[tuple[Any, Any]]) -> str | None:
    """The variable in `layer(x).view(variable).transpose(1, 2)`, if each statement's value is that."""
    shapes = set()
    for statement, call in places:
        pattern = re.escape(ast.unparse(call)) + r"\.view\((\w+_shape)\)\.transpose\(1, 2\)"
        shapes.add(match[1] if (match := re.fullmatch(pattern, ast.unparse(statement.value))) else None)
    return shapes.pop() if len(shapes) == 1 else None


def _joint_call(variable: str, places: list[tuple[Any, Any]], heads: str | None) -> syntax.Edit:
    outputs = [syntax.temporary("output", call) for _, call in places]
    joint = syntax.call(linears, syntax.name("self"), syntax.name(variable), *(call.func for _, call in places))
    joint.keywords = [ast.keyword("heads", syntax.name(heads))] if heads else []
    replaced = [statement.value if heads else call for statement, call in places]
    first = places[0][0]
    return {first: [syntax.assign(outputs, joint), first]} | dict(zip(replaced, map(syntax.name, outputs), strict=True))


def _shared_inputs(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
    """`first(x)`, `second(x)` and so on, in one block, up to the next assignment to x."""
    layers = known.of("linear")
    for block in syntax.blocks(tree):
        runs: dict[tuple[str, int], list[tuple[Any, Any]]] = {}
        assigned: dict[str | None, int] = {}
        for index, statement in enumerate(block):
            for node in syntax.sure_nodes(statement) if isinstance(statement, (ast.Assign, ast.Return)) else ():
                if syntax.is_call(node, layers) and isinstance(x := node.args[0], ast.Name):
                    runs.setdefault((x.id, assigned.get(x.id, -1)), []).append((statement, node))
            assigned[syntax.target(statement)] = index
        for (variable, _), places in runs.items():
            if len(places) > 1:
                shapes = dict.fromkeys([_heads_shape(places), None])
                yield from (_joint_call(variable, places, heads) for heads in shapes)


PATH = SitePath("linears", ("linears",), linear_layers, _shared_inputs)
