"""`jg verify`: the gate, for the installed kernels, on the card at hand."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..runtime.dispatch import dispatcher
from ..runtime.dispatch.selection import VERIFIED_FORMAT, verified, verified_path
from ..runtime.errors import UsageError
from ..runtime.plans.target import Target, triton_version
from ..runtime.specs.definition import Op
from ..runtime.stored.files import locked, write_record
from ..runtime.stored.tree import Kernel, installed, trees
from . import Rejection
from .candidate import Candidate
from .evidence import evidence_of, has_new_primitives
from .fitting import FittingGate, ran_out_of_memory
from .stages import Gate, Trial, require_gpu

_NEW_PRIMITIVES = "its primitives or the launch helpers have changed; run `jg-agent renew`, or else `rejudge`"


def verify(ops: Sequence[Op], timing: bool = True, refresh: bool = False, jobs: int | None = None) -> bool:
    """Whether all passed. Dispatch on this kind of card then follows the results.

    `refresh` runs all five stages, on every case at its full size, and rewrites each kernel's evidence.
    """
    card = require_gpu()
    trials = {kernel: Trial(Candidate.of(kernel)) for op in ops for kernel in installed(op.name, card.arch)}
    every = list(trials.values())
    with contextlib.closing((Gate if refresh else FittingGate)(card, jobs)) as gate:
        try:
            machine = gate.machine() or {}
        except Rejection as rejection:
            raise UsageError(f"cannot start work on {card.name}: {rejection}") from None
        gate.static(every)
        for kernel, trial in trials.items():
            if trial.failure is None and trial.candidate.hashes["source"] != kernel.hash:
                trial.failure = ("static", "one of its files has changed; run `jg-agent renew`, or else `evaluate`")
            if trial.failure is None and refresh and has_new_primitives(kernel, trial.candidate):
                trial.failure = ("static", _NEW_PRIMITIVES)
        if refresh:
            gate.admit(every)
        else:
            gate.compile(every, ("timed", "parity") if timing else ("parity",))
            gate.parity(every)
            if timing:
                gate.time(every, baselines=("torch",))
    for kernel, trial in trials.items():
        print(_summary(kernel, trial))
        if refresh and trial.failure is None:
            evidence = evidence_of(trial.candidate, trial.candidate.classes, machine, trial.findings)
            write_record(kernel.path.with_suffix(".json"), evidence | kernel.lineage)
    unreadable = _unreadable(ops, card, trials)
    for path in unreadable:
        print(f"FAILED  {path}: its evidence cannot be read")
    _remember(card, trials)
    passed, total = sum(not (t.failure or _is_unchecked(t)) for t in every), len(every) + len(unreadable)
    print(f"{passed} of {total} kernels passed on {card.name}; results are in {verified_path(card)}")
    return passed == total


def _unreadable(ops: Sequence[Op], card: Target, kernels: Iterable[Kernel]) -> list[Path]:
    folders = [tree / op.name / arch for tree in trees() for op in ops for arch in (card.arch, "portable")]
    entries = {path.with_suffix(".py") for folder in folders for path in folder.glob("*.json")}
    return sorted(entries - {kernel.path for kernel in kernels})


def _checked_cases(trial: Trial) -> int:
    return sum(not isinstance(each, str) for each in trial.findings.get("errors", {}).values())


def _is_unchecked(trial: Trial) -> bool:
    return ran_out_of_memory(trial) if trial.failure else _checked_cases(trial) == 0


def _summary(kernel: Kernel, trial: Trial) -> str:
    if _is_unchecked(trial):
        return f"skipped {kernel.label}: there is too little free memory to check it"
    if trial.failure:
        return f"FAILED  {kernel.label}, in {trial.failure[0]}: {trial.failure[1]}"
    text = f"ok      {kernel.label}: {_checked_cases(trial)} cases"
    if ratios := [each["torch"] / each["us"] for each in trial.findings.get("times", {}).values()]:
        text += f", {min(ratios):.2f}x to {max(ratios):.2f}x torch's speed"
    left_out = [name for name, errors in trial.findings["errors"].items() if isinstance(errors, str)]
    if left_out := [*left_out, *trial.findings.get("too large", ())]:
        text += f"; too large for this card: {'; '.join(left_out)}"
    if smaller := [name for name in trial.findings.get("halved", ()) if name in trial.findings.get("times", ())]:
        text += f"; timed instead: {'; '.join(smaller)}"
    return text


def _remember(card: Target, trials: dict[Kernel, Trial]) -> None:
    path = verified_path(card)
    with locked(path):
        dispatcher.reload()
        results = dict(verified(card))
        for kernel, trial in trials.items():
            if _is_unchecked(trial) or (trial.failure and trial.failure[0] == "static"):
                continue  # neither says anything about the admitted source on this card
            times = trial.findings.get("times") or results.get(kernel.key, {}).get("times")
            failure = trial.failure and trial.failure[1][:200]
            results[kernel.key] = {"failure": failure, "times": times, "triton": triton_version()}
        write_record(path, {"format": VERIFIED_FORMAT, "kernels": results})
    dispatcher.reload()
