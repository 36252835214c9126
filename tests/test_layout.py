"""Imports point one way."""

import ast

import pytest
from support import ROOT

# Each part may import those before it. The demo also uses the package as its users do.
ORDER = [
    "console",
    "runtime",
    "launch",
    "triton_lib",
    "ops",
    "nn",
    "gate",
    "integrations",
    "optim",
    "demo",
    "cli",
    "agent",
]


def imported_parts(path, package):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            names = [[*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names]
            yield from (name[1] for name in names if name[0] == "justgoal_kernels")


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_those_below_it(part):
    home = ROOT if part == "agent" else ROOT / "justgoal_kernels"
    paths = [*home.glob(f"{part}.py"), *home.glob(f"{part}/**/*.py")]
    found = {n for p in paths for n in imported_parts(p, ["justgoal_kernels", *p.relative_to(home).parent.parts])}
    assert (found or part == "console") and not found & set(ORDER[ORDER.index(part) + 1 :])
