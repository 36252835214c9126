"""Our attention in the place of transformers' sdpa, flex or eager one. The model's config keeps its own name for it."""

import ast
import functools
import inspect
import operator
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..patch import assumptions, probe, syntax
from ..patch.fastpath import Callee, Guarded, Known, SitePath, global_functions
from ..patch.probe import Refused, noise, twin
from . import pieces, versions
from .attend import Meaning, attend, ignored_option, plain_mask, run_attention
from .causal_mask import CausalMask
from .implementations import attention_obstacle, sdpa_obstacle


def _confirm_eager(module: Any, function: FunctionType) -> Meaning:
    """Scores are large enough to meet a cap, and the mask hides documents, a window and padding."""
    copy, groups = twin(module), getattr(module, "num_key_value_groups", 1)
    sinks = getattr(copy, "sinks", None)
    heads, length = 2 * groups if sinks is None else sinks.numel(), 9
    inputs = [6 * noise(2, heads, length, 8), *(noise(2, heads // groups, length, 8) for _ in range(2))]
    documents, real = (torch.arange(length) // 6).expand(2, -1), (torch.arange(length) != 3).expand(2, -1)
    mask = CausalMask(noise(2, length, 0), 4, documents, real)
    caps = "softcap" in inspect.signature(function).parameters
    meaning = Meaning(softcap=caps, sinks=sinks is not None, weights=True, ignored=ignored_option(function))
    unread = {meaning.ignored: torch.randint(length, (2, length, 2))} if meaning.ignored else {}

    def ours(mask: Any, options: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return run_attention(meaning, copy, q, k, v, mask, options).flatten(1)

    def theirs(mask: Any, options: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return function(copy, q, k, v, plain_mask(mask), **options, **unread)[0].flatten(1)

    for given, softcap in ((mask, None), (None, None), *[(mask, 3.0)] * meaning.softcap):
        options = {"scaling": 0.4, "dropout": 0.0, "s_aux": sinks} | ({"softcap": softcap} if meaning.softcap else {})

        pair = functools.partial(ours, given, options), functools.partial(theirs, given, options)
        if found := probe.difference(*pair, inputs, copy.parameters()):
            raise Refused(f"a probe found that its eager attention gives other {found} than ours")
    return meaning


def _eager(module: nn.Module, forward: FunctionType) -> tuple[Meaning | None, Any]:
    """The meaning of the model's eager function, and a guard for it."""
    try:
        if versions.EAGER not in (functions := global_functions(forward)):
            raise Refused("it has no eager attention function")
        if obstacle := sdpa_obstacle():  # our side of the probe would run that function
            raise Refused(obstacle)
        owner, name, function = functions[versions.EAGER]
        assumed = assumptions.of_global(owner, name, module)
        key = ("eager attention", assumed, tuple(each.shape for each in module.parameters(recurse=False)))
        return probe.remembered(key, functools.partial(_confirm_eager, module, function)), assumed.broken
    except Refused as refusal:
        reason = str(refusal)
        return None, lambda module: reason


def _callees(module: nn.Module, forward: FunctionType) -> Guarded:
    if forward.__globals__.get(versions.ATTENTION_REGISTRY) is not versions.ALL_ATTENTION_FUNCTIONS:
        return
    if versions.ATTENTION_REGISTRY in forward.__code__.co_names:
        eager, eager_guard = _eager(module, forward)

        def guard(module: Any) -> str | None:
            name = versions.attention_name(module.__dict__.get("config"))
            return attention_obstacle(name) or (eager_guard(module) if name == "eager" else None)

        yield Callee(versions.ATTENTION_REGISTRY, "attention", eager, pure=False), guard


def _weights_read(tree: ast.FunctionDef, call: ast.Call) -> ast.expr:
    """Whether the forward does more with the attention weights than return them, or its caller has asked for them."""
    returned = [
        each for node in ast.walk(tree) if isinstance(node, ast.Return) for each in getattr(node.value, "elts", ())
    ]
    for statement in syntax.nodes(tree):
        match statement:
            case ast.Assign([ast.Tuple([_, ast.Name(weights)])], value) if value is call:
                if all(use in returned for use in syntax.reads(tree, weights)):
                    asked = "output_attentions" in syntax.parameters(tree)
                    return syntax.name("output_attentions") if asked else ast.Constant(False)
    return ast.Constant(True)


def _sites(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
    """Every call of a variable that holds a function from the registry, or none of them."""
    for registry, eager in known.of("attention").items():
        chosen = {
            syntax.target(node) for node in ast.walk(tree) if syntax.target(node) and syntax.reads(node, registry)
        }
        calls = [node for node in ast.walk(tree) if syntax.is_call(node, chosen, None)]
        loops, once = pieces.loops(tree, chosen), [node for node in syntax.nodes(tree) if node in calls]
        if calls and len(calls) == len(once) + len(loops):
            edit = {call: syntax.routed(call, attend, syntax.bound(eager), _weights_read(tree, call)) for call in once}
            yield functools.reduce(operator.or_, (loop.edit(eager) for loop in loops), edit)


PATH = SitePath("attention", ("attention",), _callees, _sites)
