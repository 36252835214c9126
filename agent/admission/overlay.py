"""A candidate is a set of files laid over a tree. Those that it changes there may change other kernels too."""

import dataclasses
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.sources import Source, files_in
from justgoal_kernels.runtime.stored.tree import read_tree, require_migrated

Files = Mapping[str, str]  # texts, by their names in a tree


@dataclasses.dataclass(frozen=True)
class Base:
    """The tree that candidates would enter. It holds texts, not paths, so a gate in a sandbox needs no tree."""

    files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    shipped: Mapping[str, str] = dataclasses.field(default_factory=dict)  # a kernel that uses one brings a copy along
    kernels: Mapping[str, Candidate] = dataclasses.field(default_factory=dict)  # their claims alone, by entry point

    @classmethod
    def of(cls, tree: Path) -> "Base":
        require_migrated(tree)
        kernels = {kernel.name: Candidate.claim_of(kernel) for op in OPS for kernel in read_tree(tree, op)}
        return cls(files_in(tree), {} if tree.resolve() == GENERATED else files_in(GENERATED), kernels)

    def kernel(self, name: str, *layers: Files) -> Candidate:
        """One of the tree's, with these files laid over it. The first layer is the topmost."""
        return self.kernels[name].with_source(Source.at(name, ChainMap(*map(dict, (*layers, self.files)))))


class Dependent(NamedTuple):
    """Another kernel that a candidate's files change."""

    before: Candidate
    after: Candidate


def replaces(candidate: Candidate, kernel: Candidate) -> bool:
    slot = (candidate.op, candidate.spec, candidate.arch) == (kernel.op, kernel.spec, kernel.arch)
    return slot and set(kernel.classes) <= set(candidate.classes)


def dependents(base: Base, candidate: Candidate, offered: Files) -> dict[str, Dependent]:
    """By entry point. Each takes what it reaches of the workspace's `offered` files, which may change further ones."""
    found: dict[str, Dependent] = {}
    laid, names = dict(candidate.files), [name for name, each in base.kernels.items() if not replaces(candidate, each)]
    if laid.items() <= base.files.items():
        return found
    before = {name: base.kernel(name) for name in names}
    while changed := [n for n in names if n not in found and _differs(before[n].source, base.kernel(n, laid).source)]:
        for name in changed:
            found[name] = Dependent(before[name], base.kernel(name, offered, laid, base.files, base.shipped))
            laid |= found[name].after.source.named(name)
    return found


def _differs(first: Source, second: Source) -> bool:
    return first != second and first.hash != second.hash
