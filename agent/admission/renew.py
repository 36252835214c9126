"""`jg-agent renew`: keeps a kernel's evidence through an edit that changes nothing that runs. It needs no GPU."""

import contextlib
import datetime
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from justgoal_kernels.gate import VERSION, behaviour
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.evidence import staleness
from justgoal_kernels.gate.stages import Gate, Trial, alive
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.plans.target import Target
from justgoal_kernels.runtime.specs.definition import Op
from justgoal_kernels.runtime.stored.files import write_record
from justgoal_kernels.runtime.stored.fingerprint import digest
from justgoal_kernels.runtime.stored.tree import Kernel, kernel_paths, locked_tree, read_kernel

from . import ledger


def _obstacle(kernel: Kernel, candidate: Candidate) -> str | None:
    if kernel.evidence["gate"] != VERSION:
        return staleness(candidate, kernel.evidence)
    if "behaviour" not in kernel.evidence:
        return "its evidence does not record its binaries and plans"
    return behaviour.meaning_change(candidate, kernel.evidence["behaviour"])


def _recompiled(kernel: Kernel, trial: Trial) -> dict[str, Any]:
    """The entries that a change for other architectures renews. Results of `jg verify` then no longer count."""
    before = kernel.evidence["behaviour"]
    card = f"{Target(*before['card']).arch} "
    others = {key: usage for key, usage in trial.findings["compiled"].items() if not key.startswith(card)}
    classes = before["classes"] | trial.findings["behaviour"]["classes"]
    return {
        "compiled": kernel.evidence.get("compiled", {}) | others,
        "behaviour": {**before, "classes": classes},
        "recompiled": digest(trial.candidate.hashes.values()),
    }


def _record(tree: Path, kernel: Kernel, trial: Trial) -> str | None:
    """Returns why it could not."""
    candidate, changes = trial.candidate, _recompiled(kernel, trial) if "compiled" in trial.findings else {}
    if candidate.hashes["source"] != kernel.hash or changes:
        sources = ledger.source_records(candidate.source)
        content = {"date": datetime.date.today().isoformat(), "kernel": kernel.name, "admitted": kernel.admitted}
        renewal = {**content, "source": sources[-1]["id"], "hashes": candidate.hashes, "recompiled": bool(changes)}
        ledger.append(tree / ledger.NAME, [*sources, ledger.renewal_record(renewal)])
    with locked_tree(tree):
        if read_kernel(kernel.path).evidence != kernel.evidence:
            return "its evidence changed meanwhile"
        evidence = {**kernel.evidence, "hashes": candidate.hashes, **kernel.lineage, **changes}
        write_record(kernel.path.with_suffix(".json"), evidence)
    return None


def _examine(gate: Gate, trials: Mapping[Kernel, Trial]) -> None:
    gate.static(list(trials.values()))
    settings, changed_elsewhere = {}, []
    for kernel, trial in trials.items():
        if trial.failure is None and (reason := _obstacle(kernel, trial.candidate)):
            trial.failure = "behaviour", reason
        elif trial.failure is None:
            before = kernel.evidence["behaviour"]
            settings[trial] = Target(*before["card"]), before["seed"]
    gate.observe(settings)
    for kernel, trial in trials.items():
        if trial.failure:
            continue
        now, before = trial.findings["behaviour"], kernel.evidence["behaviour"]
        if reason := behaviour.code_change(now, before):
            trial.failure = "behaviour", reason
        elif behaviour.changed_elsewhere(now, before):
            changed_elsewhere.append(trial)
    gate.compile(changed_elsewhere, every_arch=True)  # for those, evidence says only that the kernel compiles


def _line(kernel: Kernel, trial: Trial) -> str:
    if trial.failure:
        return f"stale    {kernel.label}: {trial.failure[1]}"
    if "compiled" in trial.findings:
        return f"renewed  {kernel.label}: it changed only for other architectures, and compiles for them"
    return f"renewed  {kernel.label}"


def renew(tree: Path, ops: Sequence[Op], jobs: int | None) -> bool:
    """Whether all evidence of these ops is now fresh."""
    if not tree.is_dir():
        raise UsageError(f"--tree names {tree}, which is not a folder")
    kernels = [read_kernel(path) for op in ops for path in kernel_paths(tree, op.name)]
    trials = {kernel: Trial(Candidate.of(kernel)) for kernel in kernels}
    trials = {kernel: trial for kernel, trial in trials.items() if staleness(trial.candidate, kernel.evidence)}
    with contextlib.closing(Gate(None, jobs)) as gate:
        _examine(gate, trials)
    for kernel, trial in trials.items():
        if trial.failure is None and (reason := _record(tree, kernel, trial)):
            trial.failure = "behaviour", reason
        print(_line(kernel, trial))
    renewed = len(alive(list(trials.values())))
    print(f"{len(kernels) - len(trials)} were fresh, {renewed} are renewed, and {len(trials) - renewed} stay stale")
    return renewed == len(trials)
