"""Fuses the steps that a module's own forward takes between its children."""

import ast
import functools
import inspect
import re
from collections.abc import Collection
from types import FunctionType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from . import head, recurrent, rotary, sites, source
from .activations import Activation
from .linears import is_linear
from .norms import Norm
from .recurrent import Recurrence
from .rotary import Rotation
from .swap import PLAN, Function, original_forward


class Recipe(NamedTuple):
    """What the probes confirmed among the things that a forward calls, each spelt as in its source."""

    linears: tuple[str, ...] = ()
    activations: tuple[str, ...] = ()
    norms: tuple[str, ...] = ()
    rotate: str | None = None
    rotation: Rotation | None = None
    loss: Function | None = None
    head: str | None = None
    masks: bool = False  # they are all transformers' own
    recompute: bool = False
    recurrence: Recurrence | None = None
    recurrent_layers: tuple[str, ...] = ()

    def forward(self, original: Function) -> Function:
        return rewrite(original, self)[0]


@functools.cache
def rewrite(forward: Function, recipe: Recipe) -> tuple[Any, tuple[str, ...]]:
    """The new forward, and the ops that it calls. Raises `source.Unreadable`."""
    tree = source.read(forward)
    if not tree.args.args or tree.args.args[0].arg != "self":
        raise source.Unreadable("the first argument of its forward is not called self")
    whole = sites.mlps(tree, recipe.linears, recipe.activations)
    found = {
        "qk_norm_rope": recipe.rotate and sites.normed_rotations(tree, recipe.rotate, recipe.norms),
        "rope": recipe.rotate and sites.rotations(tree, recipe.rotate),
        "add_rms_norm": sites.residuals(tree, recipe.norms) | sites.forks(tree, recipe.norms),
        "linears": sites.shared_inputs(tree, recipe.linears) or whole,
        "glu": sites.gates(tree, recipe.activations) or whole,
        "cross_entropy": recipe.loss and sites.losses(tree),
        "causal_conv1d": recipe.recurrence and sites.convolutions(tree, recipe.recurrence.convolutions),
        "gated_delta_rule": recipe.recurrence and sites.delta_rules(tree, recipe.recurrence.rules),
        "documents": sites.handed_documents(tree, recipe.recurrent_layers),
        "masks": recipe.masks and (sites.counted_positions(tree) or sites.counted_axes(tree)),
    }
    if found["glu"] and recipe.recompute:
        sites.lone_linears(tree, recipe.linears)
    if found["cross_entropy"] and recipe.head and sites.projection(tree, recipe.head):
        found |= {"cross_entropy": False, "linear_cross_entropy": True}
    ops = tuple(op for op, there in found.items() if there)
    return source.rebuild(forward, tree, sites.HELPERS) if ops else None, ops


def _spellings(forward: Any, functions: Collection[Any]) -> list[str]:
    """How the forward's source names these functions: `silu`, `F.silu` or `torch.nn.functional.silu`, say."""
    if not {function.__name__ for function in functions} & set(forward.__code__.co_names):
        return []
    found = set()
    for node in ast.walk(source.read(forward)):
        if isinstance(node, ast.Call) and re.fullmatch(r"[\w.]+", text := ast.unparse(node.func)):
            first, *rest = text.split(".")
            value = forward.__globals__.get(first)
            for name in rest:
                value = getattr(value, name, None) if inspect.ismodule(value) else None
            found |= {text} if any(value is function for function in functions) else set()
    return sorted(found)


def rotary_functions(forward: Any) -> list[str]:
    names = (name for name in forward.__code__.co_names if re.search("rotary|rope", name))
    return [name for name in names if isinstance(forward.__globals__.get(name), (FunctionType, nn.Module))]


def own_forward(module: nn.Module) -> Any:
    """The function under any decorators, or None for one of torch's."""
    forward = inspect.unwrap(original_forward(type(module)))
    return forward if inspect.isfunction(forward) and not (forward.__module__ or "").startswith("torch.") else None


def recipe(module: nn.Module, forward: Any, skip: Collection[str]) -> Recipe:
    """The module's children must have their plans."""
    names = forward.__code__.co_names
    children = {f"self.{name}": child for name, child in module._modules.items() if child is not None and name in names}
    plans = {name: child.__dict__.get(PLAN) for name, child in children.items()}
    found = Recipe(norms=tuple(n for n, plan in plans.items() if isinstance(plan, Norm) and plan.op == "rms_norm"))
    layers = tuple(name for name, child in children.items() if is_linear(child))
    if "linears" not in skip and len(layers) > 1:
        found = found._replace(linears=layers, recompute="recompute" not in skip)
    if "mlp" not in skip:
        modules = [name for name, plan in plans.items() if isinstance(plan, Activation)]
        found = found._replace(activations=(*modules, *_spellings(forward, (F.silu, F.gelu))))
    if "recurrent" not in skip:
        inner = tuple(name for name, child in children.items() if recurrent.recognise(own_forward(child)))
        found = found._replace(recurrence=recurrent.recognise(forward), recurrent_layers=inner)
    makers = [forward.__globals__.get(name) for name in names if re.fullmatch(r"create_\w*mask\w*", name)]
    if "attention" not in skip and {getattr(each, "__module__", "") for each in makers} == {
        "transformers.masking_utils"
    }:
        found = found._replace(masks=True)
    for name in rotary_functions(forward) if "rotary" not in skip else ():
        if rotation := rotary.recognise(forward.__globals__[name], (forward.__module__, name)):
            found = found._replace(rotate=name, rotation=rotation)
    if "loss" not in skip and "loss_function" in names and (loss := head.recognise(module)):
        output = module.get_output_embeddings() if "head" not in skip else None  # type: ignore[operator]
        heads = (name for name, child in children.items() if child is output and head.is_plain(child, at_rest=True))
        found = found._replace(loss=loss, head=next(heads, None))
    return found
