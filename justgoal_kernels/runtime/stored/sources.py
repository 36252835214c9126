"""A kernel's source: its entry point, and every file of its tree that it imports or includes, directly or not.

A file is named from the tree's root, always as `<op>/<arch>/<file>` or `_shared/<topic>/<file>`:

    from generated._shared.gemm.hopper import HopperGemm
    #include "_shared/gemm/mainloop.cuh"
    #include "tma.cuh"  // a primitive, from csrc/
"""

import ast
import builtins
import functools
import linecache
import re
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any, NamedTuple

from ..errors import KernelError
from .files import CSRC, read_text
from .fingerprint import digest, file_hash, without_comments

TREE_PACKAGE = "generated"  # what kernels call their own tree, wherever it lies
SHARED = "_shared"
SUFFIXES = (".py", ".cu", ".cuh")
Find = Callable[[str], str | None]  # a file's text by its name, if there is one

_NAME = re.compile(r"\w+/\w+/\w+\.(py|cu|cuh)", re.ASCII)
_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)


def is_source_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def is_entry_point(name: str) -> bool:
    """Promotion renames and deletes these files, so no other may import or include one."""
    path = PurePosixPath(name)
    return path.parts[0] != SHARED and path.suffix != ".cuh" and path.name.startswith(("forward", "backward"))


def file_of(module: str) -> str | None:
    """The name of the file that holds a module of the tree. None for any other module."""
    package, _, rest = module.partition(".")
    return rest.replace(".", "/") + ".py" if package == TREE_PACKAGE else None


@functools.lru_cache(maxsize=512)
def references(suffix: str, text: str) -> list[str]:
    """What a file imports from its tree, or includes. A file that does not parse has none, and fails later."""
    if suffix != ".py":
        return _INCLUDE.findall(without_comments(text))
    try:
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom) and not node.level]
    except (SyntaxError, ValueError):
        return []
    return [name for node in nodes if (name := file_of(node.module or ""))]


def reached(names: Iterable[str], find: Find) -> dict[str, str]:
    """These files and all that they reach. Those that are not found are left out."""
    found: dict[str, str] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in found and (text := find(name)) is not None:
            found[name], suffix = text, PurePosixPath(name).suffix
            pending += references(suffix, text)
            if suffix == ".py":
                pending.append(name.removesuffix(".py") + ".cu")
    return dict(sorted(found.items()))


def in_tree(tree: Path) -> Find:
    return lambda name: read_text(tree / name) if is_source_name(name) and (tree / name).is_file() else None


def files_in(tree: Path) -> dict[str, str]:
    """The text of all its source files."""
    paths = {str(path.relative_to(tree)): path for path in sorted(tree.glob("*/*/*"))}
    return {name: read_text(path) for name, path in paths.items() if is_source_name(name) and path.is_file()}


def primitive(name: str) -> str | None:
    return read_text(CSRC / name) if re.fullmatch(r"\w+\.cuh", name) and (CSRC / name).is_file() else None


class Source(NamedTuple):
    python: str
    cuda: str | None
    files: Mapping[str, str]  # the others, by name

    @classmethod
    def resolve(cls, python: str, cuda: str | None, find: Find) -> "Source":
        names = [*references(".py", python), *references(".cu", cuda or "")]
        return cls(python, cuda, reached(names, lambda name: find(name) if is_source_name(name) else None))

    @classmethod
    def at(cls, entry_point: str, files: Mapping[str, str]) -> "Source":
        return cls.resolve(files[entry_point], files.get(entry_point.removesuffix(".py") + ".cu"), files.get)

    @property
    def hash(self) -> str:
        """The entry point's own name does not count, since promotion chooses it."""
        others = [f"{name} {file_hash(PurePosixPath(name).suffix, text)}" for name, text in sorted(self.files.items())]
        return digest([file_hash(".py", self.python), file_hash(".cu", self.cuda or ""), *others])

    @property
    def primitives(self) -> dict[str, str]:
        texts = [self.cuda or "", *(text for name, text in self.files.items() if not name.endswith(".py"))]
        return reached((name for text in texts for name in references(".cu", text)), primitive)

    def named(self, entry_point: str) -> dict[str, str]:
        """All its files, given the name of its own `.py`."""
        cuda = {} if self.cuda is None else {entry_point.removesuffix(".py") + ".cu": self.cuda}
        return {entry_point: self.python, **cuda, **self.files}


def read_entry_point(path: Path) -> tuple[str, str | None]:
    cuda = path.with_suffix(".cu")
    return read_text(path), read_text(cuda) if cuda.exists() else None


def read_source(path: Path) -> Source:
    return Source.resolve(*read_entry_point(path), in_tree(path.absolute().parents[2]))


def headers_of(path: Path, text: str) -> dict[str, str]:
    """All that a `.cu` file of a tree includes, directly or not."""
    own = in_tree(path.absolute().parents[2])

    def find(name: str) -> str:
        if (header := own(name) if is_source_name(name) else primitive(name)) is None:
            raise KernelError(f"{path.name} includes {name}, which is neither a primitive nor a file of its tree")
        return header

    return reached(references(".cu", text), find)


def _run(path: Path, importer: Callable[..., Any]) -> ModuleType:
    module = ModuleType(f"justgoal_kernel_{uuid.uuid4().hex}")
    module.__file__ = str(path)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": importer}
    sys.modules[module.__name__] = module
    linecache.checkcache(str(path))  # Triton reads a function's source through it
    exec(compile(read_text(path), path, "exec"), vars(module))
    return module


def import_kernel(path: Path) -> ModuleType:
    """Runs the files as they are now. Each kernel has modules of its own, so trees and versions never mix."""
    tree = path.absolute().parents[2]

    @functools.cache
    def load(name: str) -> ModuleType:
        return _run(tree / name, importer)

    def importer(module: str, *args: Any, **kwargs: Any) -> ModuleType:
        return load(name) if (name := file_of(module)) else builtins.__import__(module, *args, **kwargs)

    return _run(path, importer)
