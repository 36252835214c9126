"""Stage 1: what a kernel's source may contain."""

import ast
import math
import typing
from collections.abc import Collection

import torch

from .. import launch, triton_lib
from ..runtime.errors import KernelError
from ..runtime.fingerprint import headers_of
from . import Rejection
from .candidate import TRITON_LIB, Candidate

MAX_BYTES = 64 * 1024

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
        "torch": _TORCH_NAMES,
        "triton": _TRITON_NAMES,
        "triton.language": None,
        "triton.language.extra": ("cuda", "libdevice"),
        "justgoal_kernels.launch": launch.__all__,
        TRITON_LIB: triton_lib.__all__,
    }


def _check_imports(tree: ast.Module) -> None:
    allowed, modules = _importable(), {}

    def require(node: ast.AST, module: str, name: str | None = None) -> None:
        names = allowed.get(module, ())
        if module not in allowed or (name is not None and names is not None and name not in names):
            used = f"{module}.{name}" if name else module
            raise Rejection(f"line {getattr(node, 'lineno', 0)}: a kernel may not use {used}")

    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                require(node, "." * node.level + (node.module or ""), alias.name)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                require(node, alias.name)
                if alias.name.startswith("justgoal_kernels"):
                    raise Rejection(f"line {node.lineno}: write `from {alias.name} import ...`")
                top = alias.name.partition(".")[0]
                modules[alias.asname or top] = alias.name if alias.asname else top
    attributes = {node.value: node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in modules:
            require(node, modules[node.id], attributes.get(node, "<the module itself>"))


def _objection(node: ast.AST) -> str | None:
    if isinstance(node, ast.Global | ast.Nonlocal):
        return "keep state between calls"
    if isinstance(node, ast.Name) and (node.id in _BANNED_NAMES or (node.id[:2] == "__" and node.id != "__file__")):
        return f"use {node.id}"
    if isinstance(node, ast.Attribute):
        if not isinstance(node.ctx, ast.Load):
            return f"assign to {ast.unparse(node)}"
        if node.attr.startswith("_") or node.attr in _BANNED_ATTRIBUTES:
            return f"use .{node.attr}"
    return None


def check(candidate: Candidate) -> None:
    if (size := len(candidate.python.encode()) + len((candidate.cuda or "").encode())) > MAX_BYTES:
        raise Rejection(f"the source has {size} bytes, and the limit is {MAX_BYTES}")
    if candidate.cuda is not None and candidate.arch == "portable":
        raise Rejection("a portable kernel is Triton alone, with no .cu file")
    try:
        tree = ast.parse(candidate.python)
        headers_of(candidate.cuda or "")
    except (SyntaxError, ValueError, KernelError) as error:
        raise Rejection(str(error)) from error
    if not ast.get_docstring(tree):
        raise Rejection("the file needs a docstring that gives the algorithm")
    for name in ("supports", "launch"):
        if not any(isinstance(node, ast.FunctionDef) and node.name == name for node in tree.body):
            raise Rejection(f"the file defines no {name}()")
    _check_imports(tree)
    for node in ast.walk(tree):
        if objection := _objection(node):
            raise Rejection(f"line {getattr(node, 'lineno', 0)}: a kernel may not {objection}")
