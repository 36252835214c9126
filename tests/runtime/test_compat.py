"""Private names of torch and Triton stay in one module, and none of them is needed for a right result."""

import ast
import pkgutil
import re
from importlib import metadata

import pytest
import torch
from support import DEVICE, ROOT, python

from justgoal_kernels import _compat

PACKAGE = ROOT / "justgoal_kernels"
PUBLIC_IN_TRITON = ("triton.language", "triton.tools.tensor_descriptor")
NAMED_TUPLE = {"_make", "_replace", "_asdict", "_fields", "_field_defaults"}
MODULE_TABLES = {"_modules", "_parameters", "_buffers"}  # nn.Module's own, which every pickle of one holds


def private_names(source):
    """Imports from private modules, and private attributes of anything but `self`."""
    for node in ast.walk(ast.parse(source)):
        if (
            isinstance(node, ast.Attribute)
            and re.match("_[^_]", node.attr)
            and node.attr not in NAMED_TUPLE | MODULE_TABLES
        ):
            if ast.unparse(node.value) not in ("self", "cls", "super()", "sys"):  # Python documents those of sys
                yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = ".".join(filter(None, (getattr(node, "module", None), alias.name)))
                internal = name.startswith("triton.") and not name.startswith(PUBLIC_IN_TRITON)
                if internal or re.match(r"torch\b.*\._", name):
                    yield name


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.f()",
        "x._version",
        "from torch.utils._pytree import f",
        "from torch import _C",
        "import triton.compiler",
    ],
)
def test_the_search_finds_each_kind(line):
    assert list(private_names(line))


def test_no_other_module_uses_a_private_name():
    paths = {str(path.relative_to(PACKAGE)): path for path in PACKAGE.rglob("*.py")}
    others = {
        name: path
        for name, path in paths.items()
        if not name.startswith(("_compat.py", "integrations/transformers/versions.py"))
    }
    assert [(name, each) for name, path in others.items() for each in private_names(path.read_text())] == []


def test_the_checked_versions_have_every_name():
    if not all(_compat.is_checked(package, metadata.version(package)) for package in _compat.CHECKED):
        pytest.skip("these versions were not checked")
    assert all(getattr(_compat, name) for name in _compat._LATE)
    assert _compat.async_collective_tensor().__name__ == "AsyncCollectiveTensor"
    assert [name for name, found in _compat.NAMES.items() if not found] == []
    assert _compat.modes_active is torch._C._len_torch_dispatch_stack
    assert not _compat.is_checked("torch", "2.110.0") and _compat.is_checked("torch", "2.16.0a0+git1f")


def test_a_late_name_that_is_missing_says_what_was_checked(monkeypatch):
    monkeypatch.setattr(_compat, "NAMES", {})
    monkeypatch.setattr(pkgutil, "resolve_name", lambda name: getattr(torch, name))
    with pytest.raises(ImportError, match=r"triton has no .*ASTSource; this release was checked with 3\.6"):
        from justgoal_kernels._compat import ASTSource  # noqa: F401


def test_what_cannot_be_told_counts_as_hooked():
    module, x = torch.nn.Identity(), torch.ones(1, requires_grad=True)
    assert not (_compat.has_hooks(module) or _compat.forward_hooks(module) or _compat.version_of(x))
    module.register_forward_hook(print)
    assert _compat.has_hooks(module) and _compat.forward_hooks(module) == [print]
    assert all(ask(object()) for ask in (_compat.has_hooks, _compat.forward_hooks, _compat.saves_through_hooks))


@pytest.mark.kernels
@pytest.mark.slow
def test_results_stay_right_without_each_name():
    """Those that kernels need go one at a time, since each turns them all off. The others go together."""
    names = [name for name in _compat.NAMES if name not in _compat._LATE.values()]
    others = [name for name in names if name not in _compat.NEEDED_FOR_KERNELS]
    groups = [" ".join(others), *([" ".join(names), *_compat.NEEDED_FOR_KERNELS] if DEVICE == "cpu" else ())]
    done = python(ROOT / "tests/without_names.py", *groups)
    assert done.stdout.splitlines() == [f"passed {group}" for group in groups], done.stderr
