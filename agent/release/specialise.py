"""Goals for a recorded workload: one for each shape, the largest share of the time first."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from justgoal_kernels.console import log
from justgoal_kernels.gate import recorded
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.specs.definition import OPS, Op
from justgoal_kernels.runtime.stored import workload
from justgoal_kernels.runtime.stored.workload import Call

from ..admission.judge import Judge
from ..workspaces import brief
from ..workspaces.workspace import shape_obstacle
from . import report, survey
from .executors import Executor
from .tasks import Slot, Task, contested_for

MAX_TIMED = 64  # shapes; the rest keep their estimates
# For estimates: about what good kernels reach on an H100, and the least that a launch takes.
_FLOPS_PER_US, _BYTES_PER_US, _LAUNCH_US = 600e6, 2.8e6, 3.0


def _attention_flops(a: Any) -> float:
    """The op's own count reads the values of a whole mask."""
    keys = a.key.shape[-2] if a.cu_seq_k is None else a.max_k
    seen = min(keys, sum(keys / 2 if limit < 0 else limit + 0.5 for limit in (a.left, a.right)))
    return float(2 * a.query.numel() // a.query.shape[-1] * seen * (a.query.shape[-1] + a.value.shape[-1]))


def _estimate_us(sample: Sample) -> float:
    args = sample.inputs("meta")
    if sample.op == "attention":
        flops, moved = _attention_flops(args) * (2.5 if sample.spec == "backward" else 1), 0
    else:
        flops, moved = sample.definition[1].work(args)
    return max(flops / _FLOPS_PER_US, moved / _BYTES_PER_US, _LAUNCH_US)


class Ranked(NamedTuple):
    task: Task
    call: Call

    def _each_us(self, spec: str) -> float:
        if times := self.task.slots[spec].times.get(self.task.shape_class):
            return float(min(times["us"], times["torch"]))
        case = recorded.cases_for(self.call.shape, self.task.shape_class)[0]
        return _estimate_us(Sample(self.task.op, spec, case, 0))

    @property
    def us(self) -> float:
        """Of all its calls."""
        counts = {"forward": self.call.count, "backward": self.call.backward}
        return sum(counts[spec] * self._each_us(spec) for spec in self.task.slots)


def read_calls(path: Path, ops: Sequence[Op]) -> list[Call]:
    """The calls of these ops that can have a kernel. Says why the others cannot."""
    calls = []
    for call in workload.read(path.expanduser()):
        if OPS[call.shape["op"]] not in ops:
            continue
        if reason := shape_obstacle(call.shape):
            log.warning("left out %d calls of %s: %s", call.count, call.shape["op"], reason)
        else:
            calls.append(call)
    if not calls:
        raise UsageError(f"{path} holds no call of {', '.join(op.name for op in ops)} that a kernel could serve")
    return calls


def _task(call: Call, tree: Path, arch: str, card_arch: str) -> Task:
    shape, name, slots = call.shape, recorded.name_of(call.shape), {}
    for spec in recorded.specs_of(shape):
        kernels = contested_for(shape, spec, tree, arch, card_arch)
        own = next((k for k in kernels if k.serves(spec, name) and k.tree == tree and k.arch == arch), None)
        incumbent = next((k for k in kernels if survey.standing_of(k).runs), None)
        source = Candidate.of(incumbent).confined(shape, name) if incumbent else None
        slots[spec] = Slot(own.hash if own else None, source)
    state = "challenge" if all(slot.replaces for slot in slots.values()) else "missing"
    return Task(f"{shape['op']}-{name}", shape["op"], arch, name, slots, state, shape=shape)


def _largest_first(goals: Sequence[Ranked]) -> list[Ranked]:
    return sorted(goals, key=lambda goal: -goal.us)


def estimated(calls: Sequence[Call], tree: Path, arch: str, card_arch: str) -> list[Ranked]:
    """Needs no GPU."""
    return _largest_first([Ranked(_task(call, tree, arch, card_arch), call) for call in calls])


def measured(goals: Sequence[Ranked], judge: Judge, executor: Executor, home: Path) -> list[Ranked]:
    """Times the kernels that serve these shapes now. One that fails on its shape is no longer the one to beat."""
    by_op: dict[str, list[tuple[int, str, Candidate]]] = {}
    for index, (task, _) in enumerate(goals[:MAX_TIMED]):
        for spec, slot in task.slots.items():
            if slot.incumbent:
                by_op.setdefault(task.op, []).append((index, spec, slot.incumbent))
    groups, slots = list(by_op.values()), [dict(goal.task.slots) for goal in goals]
    jobs = [functools.partial(judge.verify, [incumbent for *_, incumbent in each], home, "time") for each in groups]
    for number, answer in executor.map(jobs):
        for (index, spec, incumbent), trial in zip(groups[number], answer["trials"], strict=True):
            if trial["failure"]:
                log.warning("%s fails on %s: %s", incumbent.name, goals[index].task.name, ": ".join(trial["failure"]))
                slots[index][spec] = Slot(slots[index][spec].replaces)
            else:
                slots[index][spec] = dataclasses.replace(slots[index][spec], times=trial["findings"]["times"])
    pairs = zip(goals, slots, strict=True)
    return _largest_first([goal._replace(task=dataclasses.replace(goal.task, slots=each)) for goal, each in pairs])


def tasks(goals: Sequence[Ranked], top: int) -> list[Task]:
    """The first goals, each with its share of the time of them all."""
    total, found = sum(goal.us for goal in goals), []
    for goal in goals[:top]:
        basis = "measured" if all(slot.times for slot in goal.task.slots.values()) else "estimated"
        case = recorded.cases_for(goal.call.shape, goal.task.shape_class)[0]
        inputs = brief.describe_case(OPS[goal.task.op], case)
        reason = f"{goal.us / total:.1%} of the time ({basis}), in {goal.call.count} calls: {inputs}"
        found.append(dataclasses.replace(goal.task, reason=reason))
    return found


def choose(goals: Sequence[Ranked], wanted: str | None) -> Task:
    """The goal that `wanted` names, or else the first."""
    found = [goal.task for goal in goals if wanted in (None, goal.task.name, goal.task.shape_class)]
    if not found:
        raise UsageError(f"--shape names {wanted}, which is none of these:\n{report.task_table(tasks(goals, 20))}")
    return found[0]
