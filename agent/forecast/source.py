"""A kernel's code as a forecaster sees it: without comments and docstrings, which could state the answer."""

import ast
import contextlib
import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from justgoal_kernels.runtime.stored.fingerprint import digest
from justgoal_kernels.runtime.stored.sources import Source

_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\')|//(?:\\\n|[^\n])*|/\*.*?\*/', re.DOTALL)


class Code(NamedTuple):
    python: str  # without the constants, so that a sweep's candidates share it
    cuda: str
    constants: dict[str, str]  # the top-level literals

    @property
    def structure(self) -> str:
        return _structure(self.python, self.cuda)

    @property
    def key(self) -> str:
        return digest([self.structure, repr(sorted(self.constants.items()))])

    @property
    def lines(self) -> list[str]:
        return [*self.python.splitlines(), *self.cuda.splitlines()]

    @property
    def numbers(self) -> dict[str, float]:
        """The constants that are numbers, and the numbers in those that are tuples."""
        return dict(pair for name, text in self.constants.items() for pair in _numbers(name, text))


class _WithoutProse(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node


@functools.cache
def _structure(python: str, cuda: str) -> str:
    """Python versions unparse brackets and quotes differently, so those do not count."""
    return digest([re.sub(r"""[()'"]""", "", python), "".join(cuda.split())])


@functools.cache
def _numbers(name: str, text: str) -> list[tuple[str, float]]:
    value = ast.literal_eval(text)
    named = {f"{name}[{i}]": each for i, each in enumerate(value)} if isinstance(value, tuple) else {name: value}
    return [(key, float(each)) for key, each in named.items() if isinstance(each, int | float) and abs(each) < 2**63]


def _without_blank_lines(text: str) -> str:
    return "\n".join(line.rstrip() for line in text.splitlines() if line.strip())


@functools.lru_cache(maxsize=1024)
def _stripped(python: str, cuda: str) -> Code:
    module, constants = _WithoutProse().visit(ast.parse(python)), {}
    for node in list(module.body):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            with contextlib.suppress(ValueError, TypeError, SyntaxError):
                ast.literal_eval(text := ast.unparse(node.value) if node.value else "")
                constants[ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = text
                module.body.remove(node)
    texts = ast.unparse(module), _STRING_OR_COMMENT.sub(lambda match: match[1] or " ", cuda)
    python, cuda = map(_without_blank_lines, texts)
    return Code(python, cuda, constants)


@functools.lru_cache(maxsize=256)
def _stripped_file(name: str, text: str) -> tuple[str, str]:
    if name.endswith(".py"):
        return _without_blank_lines(ast.unparse(_WithoutProse().visit(ast.parse(text)))), ""
    return "", _stripped("", text).cuda


def code_of(source: Source, swept: Mapping[str, str] | None = None) -> Code:
    """Its other files follow its entry point. `swept` holds the constants that a sweep put in, as the ledger does."""
    code = _stripped(source.python, source.cuda or "")
    parts = [code[:2], *(_stripped_file(name, text) for name, text in source.files.items())]
    python, cuda = ("\n".join(filter(None, texts)) for texts in zip(*parts, strict=True))
    return Code(python, cuda, code.constants | dict(swept or {}))
