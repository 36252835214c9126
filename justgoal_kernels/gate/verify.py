"""`jg verify`: the gate, for the installed kernels, on the card at hand."""

import contextlib
from collections.abc import Sequence

from ..runtime import dispatch
from ..runtime.definition import Op
from ..runtime.files import locked, write_record
from ..runtime.selection import VERIFIED_FORMAT, verified, verified_path
from ..runtime.target import Target
from ..runtime.tree import Kernel, installed
from .candidate import Candidate
from .evidence import evidence_of
from .stages import Gate, Trial, alive, require_gpu


def verify(ops: Sequence[Op], timing: bool = True, refresh: bool = False, jobs: int | None = None) -> bool:
    """Whether all passed. Dispatch on this kind of card then follows the results.

    `refresh` runs all five stages and rewrites each kernel's evidence.
    """
    card = require_gpu()
    trials = {kernel: Trial(Candidate.of(kernel)) for op in ops for kernel in installed(op.name, card.arch)}
    every = list(trials.values())
    with contextlib.closing(Gate(card, jobs)) as gate:
        gate.static(every)
        for kernel, trial in trials.items():
            if trial.failure is None and trial.candidate.hashes["source"] != kernel.hash:
                trial.failure = ("static", "its source has changed; take it through `jg-agent evaluate`")
        if refresh:
            gate.admit(every)
        else:
            gate.compile(every, ("timed", "parity") if timing else ("parity",))
            gate.parity(every)
            if timing:
                gate.time(every, rivals=("torch",))
        machine = gate.machine() or {}
    for kernel, trial in trials.items():
        print(_summary(kernel, trial))
        if refresh and trial.failure is None:
            evidence = evidence_of(trial.candidate, trial.candidate.classes, machine, trial.findings)
            write_record(kernel.path.with_suffix(".json"), evidence)
    _remember(card, trials)
    print(f"{len(alive(every))} of {len(every)} kernels passed on {card.name}; results are in {verified_path(card)}")
    return len(alive(every)) == len(every)


def _summary(kernel: Kernel, trial: Trial) -> str:
    if trial.failure:
        return f"FAILED  {kernel.label}, in {trial.failure[0]}: {trial.failure[1]}"
    errors = trial.findings["errors"].values()
    skipped = sum(isinstance(each, str) for each in errors)
    text = f"ok      {kernel.label}: {len(errors) - skipped} cases" + f", {skipped} too large to run" * bool(skipped)
    if ratios := [each["torch"] / each["us"] for each in trial.findings.get("times", {}).values()]:
        text += f", {min(ratios):.2f}x to {max(ratios):.2f}x torch's speed"
    return text


def _remember(card: Target, trials: dict[Kernel, Trial]) -> None:
    path = verified_path(card)
    with locked(path):
        dispatch.reload()
        results = dict(verified(card))
        for kernel, trial in trials.items():
            if trial.failure and trial.failure[0] == "static":
                continue  # a fault of these files, which says nothing about the admitted source on this card
            times = trial.findings.get("times") or results.get(kernel.key, {}).get("times")
            results[kernel.key] = {"failure": trial.failure and trial.failure[1][:200], "times": times}
        write_record(path, {"format": VERIFIED_FORMAT, "kernels": results})
    dispatch.reload()
