"""Stage 1: what a kernel's source may contain."""

import ast
import collections.abc
import functools
import math
import typing
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

import torch

from .. import launch
from ..runtime.plans.target import TARGETS
from ..runtime.specs.definition import OPS
from ..runtime.stored import sources
from . import Rejection
from .candidate import Candidate

MAX_BYTES = 64 * 1024  # of one file
MAX_TOTAL_BYTES = 512 * 1024  # of all that a kernel reaches

_TORCH_NAMES = {"Tensor", "dtype", "finfo"} | {n for n, value in vars(torch).items() if isinstance(value, torch.dtype)}
_TRITON_NAMES = {"jit", "language", "cdiv", "next_power_of_2", "constexpr_function"}
_BANNED_NAMES = {"eval", "exec", "compile", "open", "print", "breakpoint", "exit", "quit"}
_BANNED_NAMES |= {"getattr", "setattr", "delattr", "vars", "globals", "locals"}
_BANNED_ATTRIBUTES = {"data_ptr", "untyped_storage", "storage", "device_print"}


def _importable() -> dict[str, Collection[str] | None]:
    """The modules that a kernel may import, with the names that it may use from each; None for any."""
    return {
        "math": dir(math),
        "typing": typing.__all__,
        "collections.abc": collections.abc.__all__,
        "contextlib": ("contextmanager",),
        "torch": _TORCH_NAMES,
        "triton": _TRITON_NAMES,
        "triton.language": None,
        "triton.language.extra": ("cuda", "libdevice"),
        "justgoal_kernels.launch": launch.__all__,
    }


@functools.lru_cache(maxsize=256)
def _defined_names(text: str) -> set[str]:
    """At the top level. What a file only imports cannot be taken from it, or `torch` itself could."""
    body = _parse(text).body
    names = {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    parts = [part for node in body if isinstance(node, ast.Assign | ast.AnnAssign) for part in ast.walk(node)]
    return names | {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError) as error:
        raise Rejection(str(error)) from error


def _check_imports(tree: ast.Module, files: Mapping[str, str]) -> None:
    allowed, modules = _importable(), {}

    def require(node: ast.AST, module: str, name: str | None = None) -> None:
        names = allowed.get(module, ())
        if module not in allowed or (name is not None and names is not None and name not in names):
            used = f"{module}.{name}" if name else module
            raise Rejection(f"line {getattr(node, 'lineno', 0)}: a kernel may not use {used}")

    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            if node.module == "justgoal_kernels.triton_lib":
                raise Rejection(f"line {node.lineno}: triton_lib is of release 0.1.0; run `jg migrate` on this folder")
            if not node.level and (file := sources.file_of(node.module or "")):
                allowed[node.module or ""] = _defined_names(files[file])
            for alias in node.names:
                require(node, "." * node.level + (node.module or ""), alias.name)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                require(node, alias.name)
                if alias.name.startswith(("justgoal_kernels", sources.TREE_PACKAGE)):
                    raise Rejection(f"line {node.lineno}: write `from {alias.name} import ...`")
                top = alias.name.partition(".")[0]
                modules[alias.asname or top] = alias.name if alias.asname else top
    attributes = {node.value: node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in modules:
            require(node, modules[node.id], attributes.get(node, "<the module itself>"))


def _own_attributes(tree: ast.Module) -> set[ast.AST]:
    """What a class may do with `self`: set fields in its constructor, and call its own private methods."""

    def on_self(scope: ast.AST) -> list[ast.Attribute]:
        attributes = [node for node in ast.walk(scope) if isinstance(node, ast.Attribute)]
        return [node for node in attributes if isinstance(node.value, ast.Name) and node.value.id == "self"]

    found: set[ast.AST] = set()
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        methods = {node.name: node for node in kind.body if isinstance(node, ast.FunctionDef)}
        found |= {node for node in on_self(kind) if node.attr in methods and isinstance(node.ctx, ast.Load)}
        found |= set(on_self(methods["__init__"])) if "__init__" in methods else set()
    return {node for node in found if isinstance(node, ast.Attribute) and not node.attr.startswith("__")}


def _objection(node: ast.AST) -> str | None:
    if isinstance(node, ast.Global | ast.Nonlocal):
        return "keep state between calls"
    if isinstance(node, ast.Name) and (node.id in _BANNED_NAMES or (node.id[:2] == "__" and node.id != "__file__")):
        return f"use {node.id}"
    if isinstance(node, ast.Attribute):
        if not isinstance(node.ctx, ast.Load):
            return f"assign to {ast.unparse(node)}"
        if (node.attr.startswith("_") and node.attr != "_replace") or node.attr in _BANNED_ATTRIBUTES:
            return f"use .{node.attr}"
    return None


def _check_python(text: str, files: Mapping[str, str]) -> None:
    tree = _parse(text)
    if not ast.get_docstring(tree):
        raise Rejection("the file needs a docstring that gives the algorithm")
    _check_imports(tree, files)
    allowed = _own_attributes(tree)
    for node in ast.walk(tree):
        if node not in allowed and (objection := _objection(node)):
            raise Rejection(f"line {getattr(node, 'lineno', 0)}: a kernel may not {objection}")


def _check_references(suffix: str, text: str, files: Mapping[str, str]) -> None:
    verb = "imports" if suffix == ".py" else "includes"
    for name in sources.references(suffix, text):
        if name not in files and sources.primitive(name) is None:
            raise Rejection(
                f"{verb} {name}, which is neither a primitive nor a file of the tree, "
                f"named as <op>/<arch>/<file> or {sources.SHARED}/<topic>/<file>"
            )
        if name in files and sources.is_entry_point(name):
            raise Rejection(f"{verb} the entry point {name}; move what both need into a file of another name")


def _check_file(name: str, text: str, files: Mapping[str, str]) -> None:
    path = PurePosixPath(name)
    if path.parts[0] != sources.SHARED and (path.parts[0] not in OPS or path.parts[1] not in ("portable", *TARGETS)):
        raise Rejection(f"its folder is neither <op>/<arch> nor {sources.SHARED}/<topic>")
    if (size := len(text.encode())) > MAX_BYTES:
        raise Rejection(f"the file has {size} bytes, and the limit is {MAX_BYTES}")
    _check_references(path.suffix, text, files)
    if path.suffix == ".py":
        _check_python(text, files)


def check(candidate: Candidate) -> None:
    files = candidate.source.named(candidate.entry_point)
    if (size := sum(len(text.encode()) for text in files.values())) > MAX_TOTAL_BYTES:
        raise Rejection(f"its files have {size} bytes, and the limit is {MAX_TOTAL_BYTES}")
    if candidate.has_cuda and candidate.arch == "portable":
        raise Rejection("a portable kernel is Triton alone, with no .cu file")
    for name in sorted(files, key=lambda name: name not in candidate.files):  # a fault shows first in its own file
        try:
            _check_file(name, files[name], candidate.files)
        except Rejection as rejection:
            raise Rejection(f"{name}: {rejection}" if name in candidate.files else str(rejection)) from None
    for name in ("supports", "launch"):
        if not any(isinstance(node, ast.FunctionDef) and node.name == name for node in _parse(candidate.python).body):
            raise Rejection(f"the file defines no {name}()")
