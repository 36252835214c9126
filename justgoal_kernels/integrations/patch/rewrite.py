"""Puts fast paths into a forward: one variant of it for each set of callees whose guards pass."""

import ast
import copy
import functools
import itertools
from types import CodeType
from typing import Any, NamedTuple

import torch

from . import equivalence, source, syntax
from .fastpath import Callee, Known, SitePath
from .probe import Refused, probing, refusing

_CHANGES_MEANING = "a probe found that the steps around it could tell the difference"


class Variant(NamedTuple):
    forward: Any
    fused: tuple[SitePath, ...]
    rejected: tuple[tuple[SitePath, str], ...]  # the paths that have sites, of which the probe passed none


class Rewriter:
    def __init__(self, original: Any, paths: tuple[SitePath, ...], callees: tuple[Callee, ...]) -> None:
        self.original, self.paths, self.callees = original, paths, callees
        self.tree = source.read(original)
        if syntax.parameters(self.tree)[:1] != ["self"]:
            raise Refused("the first argument of its forward is not called self")
        self._variants: dict[tuple[bool, ...], Variant] = {}
        self.best = self.variant((True,) * len(callees))
        self.index = len(REWRITERS)
        REWRITERS.append(self)

    def variant(self, passing: tuple[bool, ...]) -> Variant:
        if (variant := self._variants.get(passing)) is None:
            with probing():
                variant = self._variants[passing] = self._rewrite(passing)
        return variant

    def forward(self, passing: tuple[bool, ...]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from .traced import Forwards, publish  # which imports Dynamo

            return getattr(Forwards, publish(self.index, passing))
        return (self._variants.get(passing) or self.variant(passing)).forward

    def _rewrite(self, passing: tuple[bool, ...]) -> Variant:
        known = Known(self.original, tuple(itertools.compress(self.callees, passing)))
        behaviour = functools.partial(
            equivalence.behaviour,
            pure={callee.spelling for callee in known.callees if callee.pure},
            linear={callee.spelling for callee in self.callees if callee.kind == "linear"},
        )
        expected = functools.cache(lambda: behaviour(self.tree))
        tree, fused, rejected = self.tree, [], []
        for path in self.paths:
            before, reasons = tree, list[str]()
            while edit := next(itertools.islice(path.sites(tree, known), len(reasons), None), None):
                edited = _edited(tree, edit)
                try:
                    with refusing():
                        if not equivalence.agree(behaviour(edited), expected()):
                            raise Refused(_CHANGES_MEANING)
                    tree = edited
                except Refused as refusal:
                    reasons.append(str(refusal))
            if tree is not before:
                fused.append(path)
            elif reasons:
                rejected.append((path, reasons[0]))
        forward = self.original
        if fused:
            tree = _edited(tree, _direct_children(tree, known))
            forward = source.rebuild(self.original, tree, syntax.bound_names(tree))
        for path in self.paths:
            if path.around and (outer := path.around(forward, known)):
                forward = outer
                fused.append(path)
        return Variant(forward, tuple(fused), tuple(rejected))


def _direct_children(tree: ast.FunctionDef, known: Known) -> syntax.Edit:
    """Spares each known child the failed lookup that leads to `nn.Module.__getattr__`, which costs a microsecond."""
    spellings = {callee.spelling for callee in known.callees if callee.child}
    reads = (node for node in syntax.nodes(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load))
    return {
        node: ast.Subscript(
            ast.Attribute(syntax.name("self"), "_modules", ast.Load()), ast.Constant(node.attr), ast.Load()
        )
        for node in reads
        if ast.unparse(node) in spellings
    }


def _edited(tree: ast.FunctionDef, edit: syntax.Edit) -> ast.FunctionDef:
    tree, edit = copy.deepcopy((tree, edit))
    syntax.apply(tree, edit)
    return tree


@functools.cache
def rewriter(original: Any, code: CodeType, paths: tuple[SitePath, ...], callees: tuple[Callee, ...]) -> Rewriter:
    """One serves all modules of a kind, for as long as the forward has this code."""
    return Rewriter(original, paths, callees)


REWRITERS: list[Rewriter] = []
