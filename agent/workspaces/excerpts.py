"""The source of an op's references, cut out of their modules for a brief."""

import ast
import functools
import inspect
from collections.abc import Iterable, Sequence
from pathlib import Path

from justgoal_kernels.runtime.specs.definition import Spec
from justgoal_kernels.runtime.stored.files import read_text


@functools.lru_cache(maxsize=64)
def _top_level(source: str) -> tuple[dict[str, ast.stmt], dict[str, tuple[str, str]]]:
    """A module's own definitions, and the module and name of what it imports from its own folder."""
    own: dict[str, ast.stmt] = {}
    imported: dict[str, tuple[str, str]] = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            own[node.name] = node
        elif isinstance(node, ast.Assign):
            names = [each for target in node.targets for each in ast.walk(target) if isinstance(each, ast.Name)]
            own.update({name.id: node for name in names})
        elif isinstance(node, ast.ImportFrom) and node.level == 1 and node.module:
            imported.update({alias.asname or alias.name: (node.module, alias.name) for alias in node.names})
    return own, imported


def _definitions(path: Path, names: Iterable[str]) -> list[str]:
    """The source of a module's top-level `names`, and of all that they use in turn from it and from its folder."""
    found: dict[tuple[Path, int], str] = {}
    pending = [(path, name) for name in names]
    sources: dict[Path, str] = {}
    while pending:
        file, name = pending.pop()
        source = sources.get(file) or sources.setdefault(file, read_text(file))
        own, imported = _top_level(source)
        if name in imported:
            module, original = imported[name]
            pending.append((file.parent.joinpath(*module.split(".")).with_suffix(".py"), original))
        elif (node := own.get(name)) and (file, node.lineno) not in found:
            start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found[file, node.lineno] = "".join(source.splitlines(keepends=True)[start - 1 : node.end_lineno])
            pending += [(file, each.id) for each in ast.walk(node) if isinstance(each, ast.Name)]
    return [found[place] for place in sorted(found)]


def reference_source(specs: Sequence[Spec]) -> str:
    """The references with their inputs, and all that they use from their own folder."""
    names = [name for spec in specs for name in (spec.inputs.__name__, spec.reference.__name__)]
    return "\n\n".join(_definitions(Path(inspect.getfile(specs[0].reference)), names)).strip()
