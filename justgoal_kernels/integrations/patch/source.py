"""Reads a function's syntax tree, and compiles a changed one in its place: same globals, decorators and lines."""

import ast
import dis
import inspect
from collections.abc import Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from .probe import Refused


def _inner(code: CodeType, name: str) -> CodeType:
    return next(each for each in reversed(code.co_consts) if isinstance(each, CodeType) and each.co_name == name)


def _compile(tree: ast.FunctionDef, like: CodeType, extra: Mapping[str, Any]) -> CodeType:
    """Inside an outer function, so that the free variables stay free and `extra` joins them."""
    module: Any = ast.parse(f"def outer({', '.join([*like.co_freevars, *extra])}): pass")
    module.body[0].body = [tree]
    code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", dont_inherit=True)
    return _inner(_inner(code, "outer"), tree.name)


def _outline(code: CodeType) -> list[Any]:
    """What two compilations of one source share. How a method is looked up also depends on the module's imports."""
    steps = []
    for step in dis.get_instructions(code):
        value = None if step.opcode in dis.hasjrel + dis.hasjabs else step.argval
        if isinstance(value, CodeType):
            value = _outline(value)
        if step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP") and "<locals>" not in str(value):
            steps.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), value))
    return steps


def read(function: Any) -> ast.FunctionDef:
    """A fresh tree of the function under any decorators."""
    inner = inspect.unwrap(function)
    try:
        lines, first = inspect.getsourcelines(inner)
        indented = lines[0][0].isspace()
        module: Any = ast.parse("".join(["if True:\n", *lines] if indented else lines))
    except (OSError, TypeError, SyntaxError):
        raise Refused("the source of its forward is not available") from None
    tree = ast.increment_lineno(module.body[0].body[0] if indented else module.body[0], first - 1 - indented)
    if not isinstance(tree, ast.FunctionDef) or _outline(_compile(tree, inner.__code__, {})) != _outline(
        inner.__code__
    ):
        raise Refused("the source of its forward differs from the code that runs")
    return tree


def _copy(function: Any, code: CodeType, cells: Mapping[str, CellType]) -> Any:
    known = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)) | dict(cells)
    closure = tuple(known[name] for name in code.co_freevars)
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    for name in ("__kwdefaults__", "__annotations__", "__doc__", "__module__", "__qualname__"):
        setattr(copy, name, getattr(function, name))
    copy.__dict__.update(function.__dict__)
    return copy


def rebuild(function: Any, tree: ast.FunctionDef, helpers: Mapping[str, Any]) -> Any:
    """`function` with the body of `tree`, which may use the names in `helpers`."""
    if not isinstance(function, FunctionType):
        raise Refused("its forward is not a plain function")
    if (inner := getattr(function, "__wrapped__", None)) is None:
        cells = {name: CellType(helper) for name, helper in helpers.items()}
        return _copy(function, _compile(tree, function.__code__, helpers), cells)
    held = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    if not (names := [name for name, cell in held if cell != CellType() and cell.cell_contents is inner]):
        raise Refused("its forward has a decorator that cannot be applied again")
    rebuilt = rebuild(inner, tree, helpers)
    wrapper = _copy(function, function.__code__, dict.fromkeys(names, CellType(rebuilt)))
    wrapper.__wrapped__ = rebuilt
    return wrapper
