"""The state of the kernels that are there now: by their evidence, or by taking them through the gate again."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.evidence import evidence_of, has_new_primitives, staleness
from justgoal_kernels.runtime.errors import KernelError, UsageError
from justgoal_kernels.runtime.specs.definition import Op
from justgoal_kernels.runtime.stored.files import write_record
from justgoal_kernels.runtime.stored.tree import Kernel, locked_tree, read_tree

from ..admission.judge import Judge
from .executors import Executor
from .tasks import Standing, contested


def standing_of(kernel: Kernel) -> Standing:
    times = kernel.evidence["times"]
    try:
        candidate = Candidate.of(kernel)
        if candidate.hashes["source"] != kernel.hash:
            return Standing("stale", "its source changed after the gate ran", times, runs=False)
        reason = staleness(candidate, kernel.evidence)
    except (UsageError, KernelError, SyntaxError, TokenError) as error:
        return Standing("broken", str(error), times, runs=False)
    return Standing("stale" if reason else "ok", reason or "", times, runs=True)


def on_record(tree: Path, arch: str, card_arch: str, chosen: Sequence[tuple[Op, str]]) -> dict[Kernel, Standing]:
    """Needs no GPU."""
    return {
        kernel: standing_of(kernel)
        for op in dict.fromkeys(op for op, _ in chosen)
        for kernel in contested(tree, op.name, arch, card_arch)
        if any((op, name) in chosen for name in kernel.evidence["classes"])
    }


def _refresh(kernel: Kernel, evidence: dict[str, object]) -> bool:
    with locked_tree(kernel.tree):
        now = read_tree(kernel.tree, kernel.op)  # another run may have replaced it meanwhile
        if unchanged := any(each.path == kernel.path and each.evidence == kernel.evidence for each in now):
            write_record(kernel.path.with_suffix(".json"), evidence | kernel.lineage)
    return unchanged


def verified(
    standings: dict[Kernel, Standing],
    chosen: Sequence[tuple[Op, str]],
    judge: Judge,
    executor: Executor,
    home: Path,
    refresh: Path | None,
) -> dict[Kernel, Standing]:
    """The standings after the whole gate. In the tree `refresh`, a stale kernel that passes gets new evidence."""
    stale = [k for k, standing in standings.items() if standing.state == "stale" and k.tree == refresh]
    stale = [k for k in stale if standings[k].runs and not has_new_primitives(k, Candidate.of(k))]
    by_op: dict[str, dict[Kernel, Candidate]] = {}
    for kernel in (kernel for kernel, standing in standings.items() if standing.runs):
        candidate = Candidate.of(kernel)
        # New evidence must speak for all of a kernel's classes.
        classes = tuple(n for n in candidate.classes if kernel in stale or (candidate.definition[0], n) in chosen)
        by_op.setdefault(candidate.op, {})[kernel] = dataclasses.replace(candidate, classes=classes)
    groups, found = list(by_op.values()), dict(standings)
    for index, answer in executor.map([functools.partial(judge.verify, list(each.values()), home) for each in groups]):
        for (kernel, candidate), trial in zip(groups[index].items(), answer["trials"], strict=True):
            if trial["failure"]:
                found[kernel] = Standing("broken", ": ".join(trial["failure"]), {}, runs=False)
                continue
            found[kernel] = standing = standings[kernel]._replace(times=trial["findings"]["times"])
            evidence = evidence_of(candidate, candidate.classes, answer["machine"], trial["findings"])
            if kernel in stale and _refresh(kernel, evidence):
                found[kernel] = standing._replace(state="ok", reason=f"evidence refreshed: {standing.reason}")
    return found
