"""Has a forward call its other linear layers through a helper too, in case they get adapters, and reports on those."""

import ast
from collections.abc import Iterator
from typing import Any

from ..patch import syntax
from ..patch.fastpath import Known, SitePath, child_obstacle
from ..patch.fastpaths.linears import linear_layers, lone
from . import layers, versions
from .recognise import reason_for


def _sites(tree: ast.FunctionDef, known: Known) -> Iterator[syntax.Edit]:
    """One edit for all, since each costs a probe."""
    spellings = known.of("linear")
    if calls := [node for node in syntax.nodes(tree) if syntax.is_call(node, spellings)]:
        yield {call: syntax.call(lone, syntax.name("self"), call.args[0], call.func) for call in calls}


def _status(module: Any) -> Iterator[tuple[str, str | None]]:
    for name, child in () if versions.is_adapted(module) else module.named_children():
        if versions.is_adapted_linear(child) or versions.key(child) in versions.FOUR_BIT_LINEARS:
            yield (
                layers.OP,
                reason_for(module, name, child_obstacle(module, child) or layers.obstacle(child), layers.OP, 1),
            )


PATH = SitePath("linears", (), linear_layers, _sites, status=_status, incidental=True)
