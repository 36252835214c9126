"""A kernel's source with the claim that it makes, and the hashes that tie evidence to it."""

import ast
import functools
import inspect
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..runtime.definition import OPS, Op, Spec
from ..runtime.files import PACKAGE
from ..runtime.fingerprint import cuda_tokens, definitions, digest, headers_of, python_tokens, source_hash
from ..runtime.shapes import Shape
from ..runtime.tree import Kernel, read_sources

TRITON_LIB = "justgoal_kernels.triton_lib"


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

    @classmethod
    def of(cls, kernel: Kernel) -> "Candidate":
        evidence, op = kernel.evidence, kernel.path.parents[1].name
        claim = (op, evidence["spec"], kernel.arch, tuple(evidence["classes"]))
        return cls(kernel.label, *claim, *read_sources(kernel.path), evidence.get("origin", {}), kernel.shape)

    def confined(self, shape: Shape, name: str) -> "Candidate":
        """The same source, with a claim to this shape alone."""
        return replace(self, classes=(name,), shape=shape)

    @property
    def definition(self) -> tuple[Op, Spec]:
        return OPS[self.op], OPS[self.op].specs[self.spec]

    @functools.cached_property
    def hashes(self) -> dict[str, str]:
        return {
            "source": source_hash(self.python, self.cuda),
            "helpers": self._helpers_hash(),
            "reference": reference_hash(self.definition[1]),
        }

    def _helpers_hash(self) -> str:
        imports = [node for node in ast.walk(ast.parse(self.python)) if isinstance(node, ast.ImportFrom)]
        names = [alias.name for node in imports if node.module == TRITON_LIB for alias in node.names]
        python = "".join(definitions(PACKAGE / "triton_lib" / "__init__.py", names))
        return digest(python_tokens(python) + cuda_tokens("\n".join(headers_of(self.cuda or "").values())))

    def write(self, folder: Path) -> Path:
        path = folder / "kernel.py"
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(self.python, encoding="utf-8")
        if self.cuda is not None:
            path.with_suffix(".cu").write_text(self.cuda, encoding="utf-8")
        return path


def reference_source(*specs: Spec) -> list[str]:
    """The references with their inputs, and all that they use from their own folder."""
    names = [name for spec in specs for name in (spec.inputs.__name__, spec.reference.__name__)]
    return definitions(Path(inspect.getfile(specs[0].reference)), names)


@functools.cache
def reference_hash(spec: Spec) -> str:
    return digest(python_tokens("".join(reference_source(spec))))
