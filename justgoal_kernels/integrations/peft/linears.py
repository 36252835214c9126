"""Has a forward call its other linear layers through a helper too, in case they get adapters, and reports on those."""

import ast
from collections.abc import Iterator
from typing import Any

from ..patch import syntax
from ..patch.fastpath import Known, SitePath
from ..patch.fastpaths.linears import linear_layers, lone
from ..patch.guards import PLAN, call_obstacle
from . import layers, versions


def _sites(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
    """One edit for all, since each costs a probe."""
    spellings = known.of("linear")
    if calls := [node for node in syntax.nodes(tree) if syntax.is_call(node, spellings)]:
        yield {call: syntax.call(lone, syntax.name("self"), call.args[0], call.func) for call in calls}


def _reason(plan: Any, name: str, layer: Any) -> str | None:
    if reason := call_obstacle(layer) or layers.obstacle(layer):
        return f"{name}: {reason}"
    nodes = () if plan is None or plan.tree is None else syntax.nodes(plan.tree)
    if not any(syntax.is_call(node, [f"self.{name}"]) for node in nodes):
        return f"{name}: it is not called on one argument, outside a loop, in a forward that can be edited"
    return plan.notes.get(layers.OP)


def _status(module: Any) -> Iterator[tuple[str, str | None]]:
    for name, child in () if versions.is_adapted(module) else module.named_children():
        if versions.is_adapted_linear(child) or versions.key(child) in versions.FOUR_BIT_LINEARS:
            yield layers.OP, _reason(module.__dict__.get(PLAN), name, child)


PATH = SitePath("linears", (), linear_layers, _sites, status=_status, incidental=True)
