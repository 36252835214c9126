"""Kernels on disk: the entry point `<tree>/<op>/<arch>/<name>.py`, and its evidence in `.json`."""

import contextlib
import functools
import json
import os
import shlex
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal

from typing_extensions import NotRequired, TypedDict

from ..errors import KernelError, UsageError
from ..specs.definition import OPS
from . import records, swap
from .files import GENERATED, locked, read_bytes
from .records import NOT_EMPTY, Count, NonNegative, Positive
from .shapes import Shape, inputs_of
from .sources import import_kernel, is_entry_point, read_source

EVIDENCE_FORMAT = 2
LEDGER = "ledger.jsonl"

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
        "held": NotRequired[Positive],  # the time while some SMs are held, over the time alone
        "own_us": NotRequired[Positive],  # `us` and `held` without the cuBLAS steps
        "own_held": NotRequired[Positive],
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


class Behaviour(TypedDict):
    """gate/behaviour.py makes it."""

    toolchain: dict[str, str]
    card: tuple[int, int, int]  # a `Target` without its name
    seed: int
    reference: str
    cases: str
    bounds: str
    classes: dict[str, dict[str, str]]


class Evidence(TypedDict):
    """What is read of it. docs/gate.md describes every key."""

    gate: int
    spec: Literal["forward", "backward"]
    classes: Classes
    hashes: Hashes
    machine: Machine
    times: dict[str, Timing]
    behaviour: NotRequired[Behaviour]
    admitted: NotRequired[str]
    recompiled: NotRequired[str]
    origin: NotRequired[dict[str, str | None]]
    compiled: NotRequired[dict[str, Resources]]
    shape: NotRequired[Shape]
    signatures: NotRequired[list[str]]


@dataclass(frozen=True, eq=False)
class Kernel:
    path: Path
    evidence: Evidence

    @property
    def tree(self) -> Path:
        return self.path.parents[2]

    @property
    def op(self) -> str:
        return self.path.parents[1].name

    @property
    def arch(self) -> str:
        return self.path.parent.name

    @property
    def label(self) -> str:
        label = self.path.with_suffix("")
        return str(label.relative_to(GENERATED) if label.is_relative_to(GENERATED) else label)

    @property
    def name(self) -> str:
        """Of its entry point, in its tree."""
        return str(self.path.relative_to(self.tree))

    @property
    def hash(self) -> str:
        return self.evidence["hashes"]["source"]

    @property
    def admitted(self) -> str:
        """The hash under which it passed the gate. It stays through edits that keep the evidence."""
        return self.evidence.get("admitted", self.hash)

    @property
    def lineage(self) -> dict[str, Any]:
        """What new evidence for the same code must keep, so that its `key` stays."""
        return {key: value for key, value in self.evidence.items() if key == "recompiled"} | {"admitted": self.admitted}

    def has_hash(self, source: str | None) -> bool:
        return source in (self.hash, self.admitted)

    @property
    def shape(self) -> Any:
        """The one recorded `Shape` that it was admitted for, or None for a general kernel."""
        return self.evidence.get("shape")

    @property
    def key(self) -> str:
        """What `jg verify` files its results under. One source may serve several recorded shapes."""
        code = self.evidence.get("recompiled", self.admitted)
        return f"{code} {self.evidence['classes'][0]}" if self.shape else code

    def serves(self, spec: str, shape_class: str) -> bool:
        return self.evidence["spec"] == spec and shape_class in self.evidence["classes"]

    @functools.cached_property
    def module(self) -> ModuleType:
        if read_source(self.path).hash != self.hash:
            raise KernelError("its source has changed since it passed the gate")
        return import_kernel(self.path)


def _is_old(where: Path) -> bool:
    try:
        record = json.loads(read_bytes(where))
    except (UsageError, ValueError, RecursionError):
        return False
    return isinstance(record, dict) and record.get("format") == 1


def old_evidence(tree: Path) -> list[Path]:
    """The tree's evidence files of release 0.1.0."""
    return [where for op in OPS for where in sorted((tree / op).glob("*/*.json")) if _is_old(where)]


def _migration_needed(tree: Path) -> UsageError:
    return UsageError(f"{tree} holds kernels of release 0.1.0; run `jg migrate {shlex.quote(str(tree))}`")


def require_migrated(tree: Path) -> None:
    if old_evidence(tree):
        raise _migration_needed(tree)


@contextlib.contextmanager
def locked_tree(tree: Path) -> Iterator[None]:
    """For writers. It first completes the work of one that was killed."""
    with locked(tree / LEDGER):
        swap.recover(tree)
        yield


def kernel_paths(tree: Path, op: str) -> list[Path]:
    """The op's entry points. Its other files are what those import."""
    paths = sorted((tree / op).glob("*/*.py"))
    return [p for p in paths if is_entry_point(str(p.relative_to(tree))) or p.with_suffix(".json").exists()]


def read_kernel(path: Path) -> Kernel:
    where, op = path.with_suffix(".json"), OPS.get(path.parents[1].name)
    try:
        evidence = records.read(where, Evidence, EVIDENCE_FORMAT)
    except UsageError:
        if _is_old(where):
            raise _migration_needed(path.parents[2]) from None
        raise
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
    for path in kernel_paths(tree, op):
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
