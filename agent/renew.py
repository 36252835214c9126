"""`jg-agent renew`: keeps a kernel's evidence through an edit that changes nothing that runs. It needs no GPU."""

import contextlib
import datetime
from collections.abc import Sequence
from pathlib import Path

from justgoal_kernels.gate import VERSION, behaviour
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.evidence import staleness
from justgoal_kernels.gate.stages import Gate, Trial, alive
from justgoal_kernels.runtime.definition import Op
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.files import write_record
from justgoal_kernels.runtime.target import Target
from justgoal_kernels.runtime.tree import Kernel, kernel_paths, locked_tree, read_kernel

from . import ledger


def _obstacle(kernel: Kernel, candidate: Candidate) -> str | None:
    if kernel.evidence["gate"] != VERSION:
        return staleness(candidate, kernel.evidence)
    if "behaviour" not in kernel.evidence:
        return "its evidence does not record its binaries and plans"
    return behaviour.meaning_change(candidate, kernel.evidence["behaviour"])


def _record(tree: Path, kernel: Kernel, candidate: Candidate) -> str | None:
    """Returns why it could not."""
    if candidate.hashes["source"] != kernel.hash:
        sources = ledger.source_records(candidate.source)
        content = {"date": datetime.date.today().isoformat(), "kernel": kernel.name, "admitted": kernel.admitted}
        renewal = ledger.renewal_record(content | {"source": sources[-1]["id"], "hashes": candidate.hashes})
        ledger.append(tree / ledger.NAME, [*sources, renewal])
    with locked_tree(tree):
        if read_kernel(kernel.path).evidence != kernel.evidence:
            return "its evidence changed meanwhile"
        evidence = {**kernel.evidence, "hashes": candidate.hashes, "admitted": kernel.admitted}
        write_record(kernel.path.with_suffix(".json"), evidence)
    return None


def renew(tree: Path, ops: Sequence[Op], jobs: int | None) -> bool:
    """Whether all evidence of these ops is now fresh."""
    if not tree.is_dir():
        raise UsageError(f"--tree names {tree}, which is not a folder")
    kernels = [read_kernel(path) for op in ops for path in kernel_paths(tree, op.name)]
    trials = {kernel: Trial(Candidate.of(kernel)) for kernel in kernels}
    trials = {kernel: trial for kernel, trial in trials.items() if staleness(trial.candidate, kernel.evidence)}
    with contextlib.closing(Gate(None, jobs)) as gate:
        gate.static(list(trials.values()))
        settings = {}
        for kernel, trial in trials.items():
            if trial.failure is None and (reason := _obstacle(kernel, trial.candidate)):
                trial.failure = "behaviour", reason
            elif trial.failure is None:
                before = kernel.evidence["behaviour"]
                settings[trial] = Target(*before["card"]), before["seed"]
        gate.observe(settings)
    for kernel, trial in trials.items():
        if trial.failure is None:
            reason = behaviour.code_change(trial.findings["behaviour"], kernel.evidence["behaviour"])
            if reason := reason or _record(tree, kernel, trial.candidate):
                trial.failure = "behaviour", reason
        print(f"stale    {kernel.label}: {trial.failure[1]}" if trial.failure else f"renewed  {kernel.label}")
    renewed = len(alive(list(trials.values())))
    print(f"{len(kernels) - len(trials)} were fresh, {renewed} are renewed, and {len(trials) - renewed} stay stale")
    return renewed == len(trials)
