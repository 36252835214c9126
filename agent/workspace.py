"""A workspace: goal.json, BRIEF.md, include/ and the candidates/ that an agent writes."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from justgoal_kernels.gate import recorded
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.runtime import records
from justgoal_kernels.runtime.definition import Op, find_op
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.files import make_folder, write_atomically, write_record
from justgoal_kernels.runtime.shapes import Shape
from justgoal_kernels.runtime.target import TARGETS
from justgoal_kernels.runtime.tree import read_sources
from justgoal_kernels.runtime.workload import checked_shape

from . import brief, sweep

GOAL_FORMAT = 1
ARCHS = ("portable", *TARGETS)


class Goal(NamedTuple):
    op: Op
    arch: str
    classes: tuple[str, ...]
    shape: Shape | None = None  # a recorded shape, which the only class then names

    @property
    def specs(self) -> list[str]:
        return recorded.specs_of(self.shape) if self.shape else list(self.op.specs)


class _StoredGoal(NamedTuple):
    op: str
    arch: str
    classes: list[str] | None
    shape: Any = None


class Variant(NamedTuple):
    """A candidate, as the constants that were put into a source file."""

    candidate: Candidate
    template: str
    constants: dict[str, Any]


def _checked_classes(classes: Any, known: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(classes, list | tuple) or not classes or not all(name in known for name in classes):
        raise UsageError(f"the shape classes must be a list drawn from {', '.join(known)}, not {classes!r}")
    return tuple(name for name in known if name in classes)


def make_goal(op_name: str, arch: str, classes: Any, shape: Any = None) -> Goal:
    op = find_op(op_name)
    if arch not in ARCHS:
        raise UsageError(f"unknown architecture {arch!r}; the choices are {', '.join(ARCHS)}")
    if shape is not None:
        shape = checked_shape(shape)
        if reason := recorded.obstacle(shape) if shape["op"] == op.name else f"it is a call of {shape['op']}":
            raise UsageError(f"the shape can be no goal for {op.name}: {reason}")
        return Goal(op, arch, (recorded.name_of(shape),), shape)
    return Goal(op, arch, _checked_classes(classes or list(op.classes), list(op.classes)))


def read_goal(folder: Path) -> Goal:
    path = folder / "goal.json"
    if not path.is_file():
        raise UsageError(f"{folder} is no workspace, since it has no goal.json; make one with `jg-agent goal OP`")
    record = records.read(path, _StoredGoal, GOAL_FORMAT)
    try:
        return make_goal(*record)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def write_goal(folder: Path, goal: Goal) -> None:
    record = {"format": GOAL_FORMAT, "op": goal.op.name, "arch": goal.arch, "classes": goal.classes}
    write_record(folder / "goal.json", record | ({"shape": goal.shape} if goal.shape else {}))


def create(folder: Path, goal: Goal) -> None:
    """Writes the workspace, or brings its brief up to date. Candidates are left as they are."""
    before = read_goal(folder) if (folder / "goal.json").exists() else goal
    if (before.op, before.arch, before.shape) != (goal.op, goal.arch, goal.shape):
        raise UsageError(f"{folder} is the workspace of another goal; choose another folder with --out")
    make_folder(folder / "candidates")
    write_goal(folder, goal)
    write_atomically(folder / "BRIEF.md", brief.brief(*goal).encode())
    for name, text in brief.includes().items():
        write_atomically(folder / "include" / name, text.encode())


def _variants(path: Path, sweeps: Mapping[str, list[Any]], origin: dict[str, Any]) -> Iterator[Variant]:
    goal = read_goal(path.resolve().parents[1])
    if (spec := next((name for name in goal.specs if path.name.startswith(name)), None)) is None:
        raise UsageError(f"a candidate's name must start with {' or '.join(goal.specs)}")
    template, cuda = read_sources(path)
    try:
        template, directives = sweep.take_directives(template)
        overrides = {name: values for name, values in sweeps.items() if name in sweep.constants_in(template)}
    except (SyntaxError, RecursionError, MemoryError):  # the gate rejects it, and the ledger keeps it
        directives, overrides = {}, {}
    for constants in sweep.combinations(directives.get("SWEEP", {}), overrides):
        classes = _checked_classes(constants.pop("CLASSES", directives.get("CLASSES", goal.classes)), goal.classes)
        name = " ".join([path.stem, *(f"{key}={value!r}".replace(" ", "") for key, value in constants.items())])
        source = sweep.apply(template, constants)
        candidate = Candidate(name, goal.op.name, spec, goal.arch, classes, source, cuda, origin, goal.shape)
        yield Variant(candidate, template, constants)


def read_variants(paths: Sequence[Path], sweeps: Mapping[str, list[Any]], origin: dict[str, Any]) -> list[Variant]:
    """The candidates in these workspaces and files, with their sweeps expanded."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path} does not exist")
        if path.is_dir():
            read_goal(path)
            if not (found := sorted((path / "candidates").glob("*.py"))):
                raise UsageError(f"{path / 'candidates'} holds no .py file")
            files += found
        else:
            files.append(path.with_suffix(".py"))
    variants: list[Variant] = []
    for path in dict.fromkeys(files):
        try:
            variants += _variants(path, sweeps, origin)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
    if unused := [name for name in sweeps if not any(name in variant.constants for variant in variants)]:
        raise UsageError(f"--sweep names {', '.join(unused)}, which is a top-level constant of no candidate")
    return variants
