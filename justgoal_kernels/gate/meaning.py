"""A hash of what Python objects compute, which stays the same when this package's functions move or are renamed.

A function counts by its syntax tree, in which every outer name stands for the hash of its present value. So a constant
or a helper counts wherever and however it was defined. What belongs to another library counts by its name.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import linecache
import symtable
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..runtime.errors import KernelError
from ..runtime.stored.files import PACKAGE
from ..runtime.stored.fingerprint import digest

_LITERALS = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice, torch.dtype)
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "kind")


def _is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] == PACKAGE.name


@functools.cache
def _nodes(file: str) -> list[ast.AST]:
    return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))


def _first_line(node: Any) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _bound_names(definition: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(definition):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, _DEFINITIONS) and node is not definition:
            names.add(node.name)
    return names


@functools.cache
def _outer_names(definition: ast.AST) -> set[str]:
    """Those that some scope of the definition reads from outside it, even if another scope binds them."""
    names, pending = set(), [symtable.symtable(ast.unparse(definition), "", "exec")]
    while pending:
        table = pending.pop()
        read = [symbol for symbol in table.get_symbols() if symbol.is_referenced()]
        names |= {symbol.get_name() for symbol in read if symbol.is_global() or table.get_type() == "class"}
        pending += table.get_children()
    return names


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


class _Hasher:
    def __init__(self, opaque: Sequence[Any]) -> None:
        # By identity, with the object, which keeps its identity from being reused.
        self._known: dict[int, tuple[Any, str]] = {id(each): (each, "opaque") for each in opaque}
        self._depth = 0

    def of(self, value: Any) -> str:
        if isinstance(value, _LITERALS):
            return repr(value)
        if id(value) not in self._known:
            self._depth += 1
            self._known[id(value)] = value, f"cycle to depth {self._depth}"
            self._known[id(value)] = value, digest(self._parts(value))
            self._depth -= 1
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> list[str]:
        if isinstance(value, tuple | list):
            return ["sequence", self.of(type(value)), *map(self.of, value)]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self.of, value))]
        if isinstance(value, Mapping):
            return ["mapping", *(self.of(each) for pair in value.items() for each in pair)]
        if isinstance(value, functools.partial):
            return ["partial", *map(self.of, (value.func, value.args, value.keywords))]
        if isinstance(value, ModuleType):
            if not _is_ours(value.__name__):
                return ["foreign", value.__name__]
            return [self.of({name: each for name, each in vars(value).items() if not name.startswith("__")})]
        if isinstance(value, type) and _is_ours(value.__module__):
            return list(self._class(value))
        if isinstance(function := inspect.unwrap(value), FunctionType) and _is_ours(function.__module__):
            return list(self._function(function))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return ["record", self.of(type(value)), self.of(fields)]
        if callable(value) and hasattr(value, "__name__") and not inspect.ismethod(value):
            return ["foreign", str(value.__module__).partition(".")[0], value.__name__]
        raise KernelError(f"a reference or a case uses a {type(value).__name__}, whose meaning cannot be hashed")

    def _class(self, kind: type) -> Iterator[str]:
        scope = vars(sys.modules[kind.__module__])
        classes = [node for node in _nodes(scope["__file__"]) if isinstance(node, ast.ClassDef)]
        yield from self._definitions(kind, [node for node in classes if node.name == kind.__name__], scope)

    def _function(self, function: FunctionType) -> Iterator[str]:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
        yield from map(self.of, (function.__defaults__, function.__kwdefaults__))
        functions = [node for node in _nodes(code.co_filename) if isinstance(node, ast.FunctionDef | ast.Lambda)]
        yield from self._definitions(function, [f for f in functions if _first_line(f) == code.co_firstlineno], scope)

    def _definitions(self, value: Any, nodes: Sequence[ast.AST], scope: Mapping[str, Any]) -> Iterator[str]:
        if not nodes:
            raise KernelError(f"the source of {value.__qualname__} cannot be found, so its meaning cannot be hashed")
        for node in nodes:
            yield from self._definition(node, scope)

    def _definition(self, definition: ast.AST, scope: Mapping[str, Any]) -> Iterator[str]:
        bound = _bound_names(definition)

        def outer_module(node: ast.AST) -> ModuleType | None:
            value = scope.get(node.id) if isinstance(node, ast.Name) and node.id not in bound else None
            return value if isinstance(value, ModuleType) and _is_ours(value.__name__) else None

        def tokens(node: Any) -> Iterator[str]:
            if isinstance(node, list):
                yield digest(token for each in node if not _is_docstring(each) for token in tokens(each))
            elif not isinstance(node, ast.AST):
                yield repr(node)
            elif isinstance(node, ast.Name):
                if node.id in bound or node.id not in scope:
                    yield f"name {node.id}"
                if node.id in scope and node.id in _outer_names(definition):
                    yield self.of(scope[node.id])
            elif isinstance(node, ast.Attribute) and (module := outer_module(node.value)):
                yield self.of(getattr(module, node.attr))
            elif isinstance(node, ast.ImportFrom) and (node.level or _is_ours(node.module)):
                source = importlib.import_module("." * node.level + (node.module or ""), scope["__package__"])
                for alias in node.names:
                    yield from (alias.asname or alias.name, self.of(getattr(source, alias.name)))
            else:
                yield type(node).__name__
                # Python versions differ only in fields that are empty.
                for field, value in ast.iter_fields(node):
                    is_own_name = node is definition and field == "name"
                    if field not in _IGNORED_FIELDS and not is_own_name and value is not None and value != []:
                        yield from (field, digest(tokens(value)))

        return tokens(definition)


def meaning(*values: Any, opaque: Sequence[Any] = ()) -> str:
    """The objects in `opaque` are not looked into."""
    return _Hasher(opaque).of(values)
