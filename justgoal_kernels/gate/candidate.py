"""A kernel's source with the claim that it makes, and the hashes that tie evidence to it."""

import ast
import functools
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..runtime.specs.definition import OPS, Op, Spec
from ..runtime.stored.files import PACKAGE, read_text
from ..runtime.stored.fingerprint import digest, file_hash
from ..runtime.stored.shapes import Shape
from ..runtime.stored.sources import Source, read_source
from ..runtime.stored.tree import Kernel

# Files of the package: those that turn a kernel's Python into plans and binaries, and those that draw and judge cases.
_LAUNCH = (
    "launch.py",
    "runtime/compilers/cuda_backend.py",
    "runtime/gemm.py",
    "runtime/plans/plan.py",
    "runtime/plans/target.py",
    "runtime/plans/trace.py",
    "runtime/compilers/triton_backend.py",
)
_PARITY = (
    "gate/parity.py",
    "gate/recorded.py",
    "gate/samples.py",
    "runtime/specs/cases.py",
    "runtime/specs/definition.py",
)


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    op: str
    spec: str
    arch: str
    classes: tuple[str, ...]
    python: str
    cuda: str | None = None
    origin: dict[str, Any] = field(default_factory=dict)
    shape: Shape | None = None  # the one recorded shape that it is for, which its only class then names
    files: Mapping[str, str] = field(default_factory=dict)  # all others that it reaches, by their names in a tree

    @classmethod
    def claim_of(cls, kernel: Kernel) -> "Candidate":
        """Without its source."""
        evidence, op = kernel.evidence, kernel.op
        claim = (op, evidence["spec"], kernel.arch, tuple(evidence["classes"]))
        return cls(kernel.label, *claim, "", None, evidence.get("origin", {}), kernel.shape)

    @classmethod
    def of(cls, kernel: Kernel) -> "Candidate":
        return cls.claim_of(kernel).with_source(read_source(kernel.path))

    def confined(self, shape: Shape, name: str) -> "Candidate":
        """The same source, with a claim to this shape alone."""
        return replace(self, classes=(name,), shape=shape)

    def with_source(self, source: Source) -> "Candidate":
        return replace(self, python=source.python, cuda=source.cuda, files=source.files)

    @property
    def definition(self) -> tuple[Op, Spec]:
        return OPS[self.op], OPS[self.op].specs[self.spec]

    @property
    def source(self) -> Source:
        return Source(self.python, self.cuda, self.files)

    @property
    def entry_point(self) -> str:
        """Its name in a tree that holds no other kernel."""
        return f"{self.op}/{self.arch}/{self.spec}.py"

    @property
    def has_cuda(self) -> bool:
        return any(name.endswith(".cu") for name in self.source.named(self.entry_point))

    @functools.cached_property
    def hashes(self) -> dict[str, str]:
        """Of whole files, so that they miss nothing. behaviour.py tells which edits are harmless."""
        primitives = [file_hash(".cuh", text) for text in self.source.primitives.values()]
        return {
            "source": self.source.hash,
            "launch": digest([_files_hash(tuple(PACKAGE / name for name in _LAUNCH)), *primitives]),
            "op": _op_hash(self.definition[0]),
            "parity": _files_hash(tuple(PACKAGE / name for name in _PARITY)),
        }

    @property
    def library_files(self) -> dict[str, str]:
        """The texts that its `launch` hash covers."""
        primitives = {f"csrc/{name}": text for name, text in self.source.primitives.items()}
        return {name: read_text(PACKAGE / name) for name in _LAUNCH} | primitives

    def write(self, folder: Path) -> Path:
        """Makes the folder a tree of this kernel alone, and returns its entry point."""
        for name, text in self.source.named(self.entry_point).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        return folder / self.entry_point


@functools.cache
def _files_hash(paths: tuple[Path, ...]) -> str:
    return digest(file_hash(".py", read_text(path)) for path in paths)


@functools.cache
def _imported_ops_files(path: Path) -> list[Path]:
    found = []
    for node in ast.walk(ast.parse(read_text(path))):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            modules = [module, module / "__init__", *(module / alias.name for alias in node.names)]
            found += [each.with_suffix(".py") for each in modules]
    return [each for each in found if each.is_relative_to(PACKAGE / "ops") and each.is_file()]


def _with_imports(paths: Iterable[Path]) -> set[Path]:
    found, pending = set(), list(paths)
    while pending:
        if (path := pending.pop()) not in found:
            found.add(path)
            pending += _imported_ops_files(path)
    return found


@functools.cache
def _op_hash(op: Op) -> str:
    """Of the files that define the op, with all that they import from ops/: the references, constants and cases."""
    functions = [*op.functions.values(), op.example, op.classify, *(spec.reference for spec in op.specs.values())]
    paths = [Path(inspect.getfile(inspect.unwrap(function))).resolve() for function in functions]
    paths += (PACKAGE / "ops" / "cases").glob(f"{op.name}.py")
    return _files_hash(tuple(sorted(_with_imports(paths))))
