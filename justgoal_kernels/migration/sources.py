"""Kernels of release 0.1.0 took code from the library's triton_lib and csrc/. Here they get it as files of their tree.

release_0_1.zip holds those two folders as they were released.
"""

import ast
import functools
import re
import zipfile
from pathlib import Path

from ..runtime.stored.fingerprint import cuda_tokens, digest, python_tokens
from ..runtime.stored.sources import SHARED, TREE_PACKAGE, Source

FOLDER = f"{SHARED}/release_0_1"
_MODULE = f"{TREE_PACKAGE}.{FOLDER.replace('/', '.')}"
_INCLUDE = re.compile(r'^(\s*#\s*include\s*)[<"](\w+\.cuh)[>"]', re.MULTILINE)


def _with_new_includes(cuda: str) -> str:
    return _INCLUDE.sub(rf'\1"{FOLDER}/\2"', cuda)


@functools.cache
def _snapshot() -> dict[str, str]:
    """By their names in a tree."""
    with zipfile.ZipFile(Path(__file__).with_name("release_0_1.zip")) as archive:
        texts = {f"{FOLDER}/{name}": archive.read(name).decode() for name in archive.namelist()}
    return {
        name: re.sub(r"(?m)^from \.", f"from {_MODULE}.", text) if name.endswith(".py") else _with_new_includes(text)
        for name, text in texts.items()
    }


@functools.cache
def _modules() -> dict[str, str]:
    """The module that defines each of triton_lib's names."""
    imports = [
        node for node in ast.parse(_snapshot()[f"{FOLDER}/__init__.py"]).body if isinstance(node, ast.ImportFrom)
    ]
    return {alias.name: str(node.module) for node in imports for alias in node.names}


def _with_new_imports(python: str) -> str:
    """What does not parse, or imports a name that there never was, stays as it is for the gate to refuse."""
    try:
        nodes = [node for node in ast.walk(ast.parse(python)) if isinstance(node, ast.ImportFrom)]
    except (SyntaxError, ValueError):
        return python
    lines = python.encode().split(b"\n")  # the parser counts columns in bytes
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if node.module != "justgoal_kernels.triton_lib" or any(alias.name not in _modules() for alias in node.names):
            continue
        by_module: dict[str, list[str]] = {}
        for alias in node.names:
            by_module.setdefault(_modules()[alias.name], []).append(ast.unparse(alias))
        imports = [f"from {module} import {', '.join(names)}".encode() for module, names in by_module.items()]
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        separator = b"; " if before.strip() else b"\n" + before
        lines[first : last + 1] = (before + separator.join(imports) + after).split(b"\n")
    return b"\n".join(lines).decode()


def upgraded(python: str, cuda: str | None) -> Source:
    return Source.resolve(_with_new_imports(python), cuda and _with_new_includes(cuda), _snapshot().get)


def old_hash(python: str, cuda: str | None) -> str:
    """What that release's evidence has under `source`."""
    return digest(python_tokens(python) + cuda_tokens(cuda or ""))
