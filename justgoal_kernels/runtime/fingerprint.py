"""Hashes of source code that ignore comments, docstrings and layout, and agree across Python versions."""

import ast
import functools
import hashlib
import io
import re
import tokenize
from collections.abc import Iterable
from pathlib import Path

from .errors import KernelError
from .files import CSRC, read_text

_CUDA_TOKEN = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"|\w+|[-+&|<>=!]+|\S', re.DOTALL)
_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)


def digest(tokens: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(tokens).encode()).hexdigest()[:16]


def python_tokens(source: str) -> list[str]:
    docstrings = {
        line
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    }
    lines = source.splitlines(keepends=True)
    tokens: list[str] = []
    opened: list[tuple[int, int]] = []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        kind = tokenize.tok_name[token.type]
        # Python 3.12 splits f-strings into many tokens; earlier versions give one.
        if kind == "FSTRING_START":
            opened.append(token.start)
        elif kind == "FSTRING_END":
            (first, start), (last, end) = opened.pop(), token.end
            if not opened:
                tokens.append(("".join(lines[first - 1 : last - 1]) + lines[last - 1][:end])[start:])
        elif kind in ("STRING", "NEWLINE") and token.start[0] in docstrings:
            continue
        elif not opened and kind not in ("COMMENT", "NL", "ENDMARKER"):
            tokens.append(kind if kind in ("NEWLINE", "INDENT", "DEDENT") else token.string)
    return tokens


def cuda_tokens(source: str) -> list[str]:
    return [token for token in _CUDA_TOKEN.findall(source) if not token.startswith(("//", "/*"))]


def source_hash(python: str, cuda: str | None) -> str:
    return digest(python_tokens(python) + cuda_tokens(cuda or ""))


def headers_of(cuda: str) -> dict[str, str]:
    """The text of every csrc/ header that this source includes, directly or not."""
    found: dict[str, str] = {}
    pending = _INCLUDE.findall(cuda)
    while pending:
        name = pending.pop()
        if name not in found:
            if name != Path(name).name or not (CSRC / name).is_file():
                raise KernelError(f"includes {name}, but only the headers in csrc/ are available")
            found[name] = read_text(CSRC / name)
            pending += _INCLUDE.findall(found[name])
    return dict(sorted(found.items()))


@functools.lru_cache(maxsize=64)
def _top_level(source: str) -> tuple[dict[str, ast.stmt], dict[str, tuple[str, str]]]:
    """A module's own definitions, and the module and name of what it imports from its own folder."""
    own: dict[str, ast.stmt] = {}
    imported: dict[str, tuple[str, str]] = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            own[node.name] = node
        elif isinstance(node, ast.Assign):
            own.update({target.id: node for target in node.targets if isinstance(target, ast.Name)})
        elif isinstance(node, ast.ImportFrom) and node.level == 1 and node.module:
            imported.update({alias.asname or alias.name: (node.module, alias.name) for alias in node.names})
    return own, imported


def definitions(path: Path, names: Iterable[str]) -> list[str]:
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
