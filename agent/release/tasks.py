"""What a run will work on: one task for each op and shape class, the most pressing first."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from justgoal_kernels.gate import recorded
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.specs.definition import Op
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.shapes import Shape
from justgoal_kernels.runtime.stored.tree import Kernel, Timing, read_tree

from ..workspaces import workspace

STATES = ("broken", "stale", "missing", "challenge")  # in order of urgency
Times = dict[str, Timing]  # by case


class Standing(NamedTuple):
    """What is known of a kernel that is there now."""

    state: str  # "ok", "stale" or "broken"
    reason: str
    times: Times
    runs: bool  # whether calls can go to it


@dataclasses.dataclass(frozen=True)
class Slot:
    """One spec of a task."""

    replaces: str | None = None  # the hash of the kernel that a winner replaces
    incumbent: Candidate | None = None  # the working kernel that a winner replaces or hides, and so must beat
    times: Times = dataclasses.field(default_factory=dict)  # the incumbent's
    start: bool = True  # whether the model is given the incumbent's source, unless it starts from scratch


@dataclasses.dataclass(frozen=True)
class Task:
    """A goal with the bar that it must clear. It holds sources, not paths, so a worker needs no kernel tree."""

    name: str
    op: str
    arch: str
    shape_class: str
    slots: Mapping[str, Slot]
    state: str = "missing"
    reason: str = ""
    shape: Shape | None = None  # a recorded shape, which `shape_class` then names
    from_scratch: bool = False

    @property
    def goal(self) -> workspace.Goal:
        return workspace.make_goal(self.op, self.arch, [self.shape_class], self.shape, self.from_scratch)

    @property
    def gap(self) -> float | None:
        """Today's time over that of torch's best, eager or compiled, with all specs added up."""
        times = [slot.times for slot in self.slots.values()]
        ratios = [
            sum(each[case]["us"] for each in times)
            / sum(min(each[case]["torch"], each[case].get("compile", math.inf)) for each in times)
            for case in times[0]
            if all(case in each for each in times)
        ]
        return statistics.geometric_mean(ratios) if ratios else None


def chosen_classes(ops: Sequence[Op], classes: Sequence[str]) -> list[tuple[Op, str]]:
    known = dict.fromkeys(name for op in ops for name in op.classes)
    if unknown := [name for name in classes if name not in known]:
        raise UsageError(f"unknown shape class {unknown[0]!r}; these ops have {', '.join(known)}")
    return [(op, name) for op in ops for name in op.classes if not classes or name in classes]


def contested(tree: Path, op: str, arch: str, card_arch: str) -> list[Kernel]:
    """The kernels that one in `tree/op/arch` would replace or hide on this card, in the order that calls try them."""
    folders = list(dict.fromkeys((t, a) for t in (tree, GENERATED) for a in (card_arch, "portable")))
    return [k for t, a in folders[folders.index((tree, arch)) :] for k in read_tree(t, op) if k.arch == a]


def contested_for(shape: Shape, spec: str, tree: Path, arch: str, card_arch: str) -> list[Kernel]:
    """Of those, the ones that could serve a recorded shape: its own, and the general ones of its class."""
    classes = recorded.name_of(shape), recorded.general_class(shape)
    return [k for k in contested(tree, shape["op"], arch, card_arch) if any(k.serves(spec, name) for name in classes)]


def _task(tree: Path, op: Op, arch: str, shape_class: str, standings: Mapping[Kernel, Standing]) -> Task:
    slots, faults = {}, []
    for spec in op.specs:
        kernels = [k for k in standings if k.op == op.name and k.serves(spec, shape_class)]
        own = next((k for k in kernels if k.arch == arch), None)
        incumbent = next((k for k in kernels if standings[k].runs), None)
        if own is None:
            faults.append(("missing", f"{spec} is left to {incumbent.label}" if incumbent else f"no {spec} kernel"))
        elif standings[own].state != "ok":
            faults.append((standings[own].state, f"{own.label}: {standings[own].reason}"))
        replaces = own.hash if own and own.tree == tree else None
        times = standings[incumbent].times if incumbent else {}
        times = {case: each for case, each in times.items() if each["class"] == shape_class}
        source = dataclasses.replace(Candidate.of(incumbent), classes=(shape_class,)) if incumbent else None
        slots[spec] = Slot(replaces, source, times)
    state = min((state for state, _ in faults), key=STATES.index, default="challenge")
    reason = "; ".join(reason for _, reason in faults)
    return Task(f"{op.name}-{shape_class}", op.name, arch, shape_class, slots, state, reason)


def tasks_for(
    tree: Path, arch: str, chosen: Sequence[tuple[Op, str]], standings: Mapping[Kernel, Standing]
) -> list[Task]:
    """`standings` has the contested kernels, in their order."""
    found = [_task(tree, op, arch, name, standings) for op, name in chosen]
    return sorted(found, key=lambda task: (STATES.index(task.state), -(task.gap or float("inf"))))
