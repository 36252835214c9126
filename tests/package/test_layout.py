"""Imports point one way, and all kernel code lies in generated/."""

import ast
import re

import pytest
from support import ROOT

from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.files import CSRC, GENERATED
from justgoal_kernels.runtime.stored.sources import files_in
from justgoal_kernels.runtime.stored.tree import read_tree

# Each part may import those before it. The demo also uses the package as its users do.
ORDER = [
    "console",
    "runtime",
    "launch",
    "ops",
    "nn",
    "gate",
    "migration",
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


def test_the_primitives_hold_no_kernel_and_name_no_op():
    names = "|".join({*OPS, *(function for op in OPS.values() for function in op.functions)})
    texts = {path.name: path.read_text() for path in CSRC.iterdir()}
    assert not [name for name, text in texts.items() if re.search(rf"__global__|\b({names})\b", name + text)]
    assert sum(text.count("\n") for text in texts.values()) < 1000


def test_the_package_holds_no_device_code():
    """But for the gate's sleeping blocks, which compute nothing. In a tree, a candidate could replace them."""
    paths = [path for folder in ("justgoal_kernels", "agent") for path in (ROOT / folder).rglob("*")]
    assert [path for path in paths if path.suffix in (".cu", ".cuh")] == [ROOT / "justgoal_kernels/gate/holding.cu"]
    jitted = re.compile(r"(?m)^\s*@(?:triton\.)?jit\b")
    assert not [path for path in paths if path.suffix == ".py" and jitted.search(path.read_text())]


def test_every_generated_file_belongs_to_a_kernel_and_to_its_op_unless_it_is_shared():
    users = {name: set() for name in files_in(GENERATED)}
    for op in OPS:
        for kernel in read_tree(GENERATED, op):
            for name in Candidate.of(kernel).source.named(kernel.name):
                users[name].add(op)
    for name, ops in users.items():
        folder = name.partition("/")[0]
        assert len(ops) > 1 if folder == "_shared" else ops == {folder}, name
