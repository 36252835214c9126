"""Hashes of source code that ignore comments, docstrings and layout, and agree across Python versions."""

import ast
import functools
import hashlib
import io
import re
import tokenize
from collections.abc import Iterable

_CUDA_TOKEN = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"|\w+|[-+&|<>=!]+|\S', re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#.*", re.MULTILINE)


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


def without_comments(cuda: str) -> str:
    return _CUDA_TOKEN.sub(lambda token: " " if token[0].startswith(("//", "/*")) else token[0], cuda)


@functools.lru_cache(maxsize=512)
def file_hash(suffix: str, text: str) -> str:
    if suffix == ".py":
        try:
            return digest(python_tokens(text))
        except (SyntaxError, ValueError, tokenize.TokenError):  # it has no tokens, and fails where it is run
            return digest([text])
    # In a directive, spaces and the end of the line have a meaning.
    directives = _DIRECTIVE.findall(without_comments(text).replace("\\\n", " "))
    return digest([*cuda_tokens(text), *(" ".join(line.split()) for line in directives)])
