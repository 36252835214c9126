"""Sweeps: one source file that stands for many candidates, which differ in their top-level constants."""

import ast
import functools
import itertools
from collections.abc import Mapping
from typing import Any

from justgoal_kernels.runtime.errors import UsageError

MAX_VARIANTS = 2000
_DIRECTIVES = ("SWEEP", "CLASSES")


def _assignments(source: str) -> dict[str, ast.Assign | ast.AnnAssign]:
    found: dict[str, ast.Assign | ast.AnnAssign] = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            found[ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = node
    return found


def _rewrite(source: str, replacements: Mapping[str, str]) -> str:
    nodes, lines = _assignments(source), source.split("\n")
    for name in sorted(replacements, key=lambda name: -nodes[name].lineno):
        lines[nodes[name].lineno - 1 : nodes[name].end_lineno] = replacements[name].splitlines()
    return "\n".join(lines)


def take_directives(source: str) -> tuple[str, dict[str, Any]]:
    """The source without its SWEEP and CLASSES, and their values."""
    nodes, values = _assignments(source), {}
    for name in _DIRECTIVES:
        if name in nodes:
            try:
                values[name] = ast.literal_eval(nodes[name].value or "")
                ast.literal_eval(repr(values[name]))  # the ledger keeps it so, which 1e999 does not survive
            except (ValueError, TypeError, SyntaxError):
                raise UsageError(f"line {nodes[name].lineno}: {name} must be a literal") from None
    return _rewrite(source, dict.fromkeys(values, "")), values


def constants_in(source: str) -> set[str]:
    return set(_assignments(source))


def apply(source: str, constants: Mapping[str, Any]) -> str:
    if not constants:
        return source
    if missing := set(constants) - constants_in(source):
        raise UsageError(f"the sweep names {', '.join(sorted(missing))}, which is no top-level constant")
    return _rewrite(source, {name: f"{name} = {value!r}" for name, value in constants.items()})


def combinations(sweep: Any, overrides: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    found = []
    for table in sweep if isinstance(sweep, list) and sweep else [sweep]:
        if not isinstance(table, dict) or not all(isinstance(values, list) and values for values in table.values()):
            raise UsageError("SWEEP must map names to non-empty lists of values, or be a list of such tables")
        table = table | dict(overrides)
        for values in itertools.product(*table.values()):
            found.append(dict(zip(table, values, strict=True)))
            if len(found) > MAX_VARIANTS:
                raise UsageError(f"the sweep has more than {MAX_VARIANTS} variants")
    return found


@functools.lru_cache(maxsize=4096)
def is_literal(text: str) -> bool:
    try:
        ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return False
    return True


def parse_option(text: str) -> tuple[str, list[Any]]:
    name, _, values = text.partition("=")
    try:
        parsed = ast.literal_eval(f"[{values}]")
    except (ValueError, TypeError, SyntaxError):
        parsed = []
    if not parsed or not is_literal(repr(parsed)) or not name.strip().isidentifier():
        raise UsageError(f"--sweep takes NAME=VALUE,VALUE,... with Python literals, not {text!r}")
    return name.strip(), parsed
