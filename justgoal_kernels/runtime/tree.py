"""Kernels on disk: `<tree>/<op>/<arch>/<name>.py`, an optional `.cu`, and the evidence in `.json`."""

import functools
import linecache
import os
import sys
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal

from typing_extensions import NotRequired, TypedDict

from . import records
from .definition import OPS
from .errors import KernelError, UsageError
from .files import GENERATED, read_text
from .fingerprint import source_hash
from .records import NOT_EMPTY, Count, NonNegative, Positive
from .shapes import Shape, inputs_of

EVIDENCE_FORMAT = 1

# Of one case, in microseconds.
Timing = TypedDict(
    "Timing",
    {
        "class": str,
        "us": Positive,
        "torch": Positive,
        "compile": NotRequired[Positive],
        "incumbent": NotRequired[Positive],
        "noise": NotRequired[NonNegative],
    },
)
Classes = Annotated[list[str], NOT_EMPTY]
Resources = list[tuple[str, Count, Count, Count]]  # each GPU function's name, registers, spilled and shared bytes


class Hashes(TypedDict):
    source: str


class Machine(TypedDict):
    capability: int
    gpu: NotRequired[str]
    triton: NotRequired[str]


class Evidence(TypedDict):
    """What is read of it. docs/kernels.md describes every key."""

    gate: int
    spec: Literal["forward", "backward"]
    classes: Classes
    hashes: Hashes
    machine: Machine
    times: dict[str, Timing]
    origin: NotRequired[dict[str, str | None]]
    compiled: NotRequired[dict[str, Resources]]
    shape: NotRequired[Shape]
    signatures: NotRequired[list[str]]


def read_sources(path: Path) -> tuple[str, str | None]:
    cuda = path.with_suffix(".cu")
    return read_text(path), read_text(cuda) if cuda.exists() else None


def import_kernel(path: Path) -> ModuleType:
    """Runs the file as it is now: bytecode is not cached, and the module's name is its own."""
    module = ModuleType(f"justgoal_kernel_{uuid.uuid4().hex}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    linecache.checkcache(str(path))  # Triton reads a function's source through it
    exec(compile(read_text(path), path, "exec"), module.__dict__)
    return module


@dataclass(frozen=True, eq=False)
class Kernel:
    path: Path
    evidence: Evidence

    @property
    def arch(self) -> str:
        return self.path.parent.name

    @property
    def label(self) -> str:
        label = self.path.with_suffix("")
        return str(label.relative_to(GENERATED) if label.is_relative_to(GENERATED) else label)

    @property
    def hash(self) -> str:
        return self.evidence["hashes"]["source"]

    @property
    def shape(self) -> Any:
        """The one recorded `Shape` that it was admitted for, or None for a general kernel."""
        return self.evidence.get("shape")

    @property
    def key(self) -> str:
        """What `jg verify` files its results under. One source may serve several recorded shapes."""
        return f"{self.hash} {self.evidence['classes'][0]}" if self.shape else self.hash

    def serves(self, spec: str, shape_class: str) -> bool:
        return self.evidence["spec"] == spec and shape_class in self.evidence["classes"]

    @functools.cached_property
    def module(self) -> ModuleType:
        if source_hash(*read_sources(self.path)) != self.hash:
            raise KernelError("its source has changed since it passed the gate")
        return import_kernel(self.path)


def read_kernel(path: Path) -> Kernel:
    where = path.with_suffix(".json")
    evidence, op = records.read(where, Evidence, EVIDENCE_FORMAT), OPS.get(path.parents[1].name)
    try:
        if op and evidence["spec"] not in op.specs:
            raise UsageError(f"{op.name} has no {evidence['spec']}")
        if "shape" in evidence:
            inputs_of(evidence["shape"])
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return Kernel(path, evidence)


def read_tree(tree: Path, op: str) -> list[Kernel]:
    """The op's kernels of every architecture, those for one shape first.

    One without readable evidence is left out, with a warning.
    """
    kernels = []
    for path in sorted((tree / op).glob("*/*.py")):
        try:
            kernels.append(read_kernel(path))
        except UsageError as error:
            warnings.warn(f"ignoring the kernel {path}: {error}", stacklevel=2)
    return sorted(kernels, key=lambda kernel: not kernel.shape)


def trees() -> list[Path]:
    """The user's trees, then the shipped one."""
    found = []
    for name in filter(None, os.environ.get("JG_KERNEL_PATH", "").split(os.pathsep)):
        path = Path(name).expanduser().resolve()
        if not path.is_dir():
            raise UsageError(f"JG_KERNEL_PATH names {name}, which is not a folder")
        found.append(path)
    return list(dict.fromkeys([*found, GENERATED]))


def installed(op: str, arch: str | None = None) -> list[Kernel]:
    """The op's kernels; given an architecture, those that run on it, in order of preference."""
    found: list[Kernel] = []
    wanted = dict.fromkeys((arch, "portable"))
    for tree in trees():
        kernels = read_tree(tree, op)
        found += [k for each in wanted for k in kernels if k.arch == each] if arch else kernels
    return found
