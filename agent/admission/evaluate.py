"""`jg-agent evaluate`: screens every candidate, and takes the fastest of each class through the whole gate."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from justgoal_kernels.gate import VERSION, held
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.samples import cases_of
from justgoal_kernels.gate.stages import Gate, Trial, alive, require_gpu
from justgoal_kernels.runtime.errors import lacks_memory
from justgoal_kernels.runtime.plans.target import Target
from justgoal_kernels.runtime.stored.tree import Kernel, read_tree

from ..forecast import triage
from ..release.tasks import contested_for
from ..workspaces.workspace import Variant
from . import ledger, overlay

MIN_GAIN = 0.01
ATTEMPTS = 3  # finalists per class, each tried when the one before it is rejected
FindIncumbent = Callable[[Candidate, str], Candidate | None]  # the kernel that a candidate must beat in a shape class
Pick = triage.Triage | triage.Choice


def incumbent_of(tree: Path, candidate: Candidate, shape_class: str) -> Kernel | None:
    kernels = read_tree(tree, candidate.op)
    return next((k for k in kernels if k.arch == candidate.arch and k.serves(candidate.spec, shape_class)), None)


def _incumbent(tree: Path, card_arch: str, candidate: Candidate, shape_class: str) -> Candidate | None:
    if shape := candidate.shape:  # it has no reason to exist unless it beats the general kernel
        kernels = contested_for(shape, candidate.spec, tree, candidate.arch, card_arch)
        return Candidate.of(kernels[0]).confined(shape, shape_class) if kernels else None
    hidden = replace(candidate, arch="portable")  # the first kernel for an architecture takes that one's calls
    kernel = incumbent_of(tree, candidate, shape_class) or incumbent_of(tree, hidden, shape_class)
    return Candidate.of(kernel) if kernel else None


def _gains(times: Sequence[Mapping[str, float]], margins_needed: int) -> bool:
    """Whether the mean gain exceeds so many times the noise, with no case clearly slower."""
    if any("incumbent" not in case for case in times):
        return True
    margins = [max(case["noise"], MIN_GAIN) for case in times]
    gains = [case["incumbent"] / case["us"] for case in times]
    slower = any(gain < 1 - 2 * margin for gain, margin in zip(gains, margins, strict=True))
    return not slower and statistics.geometric_mean(gains) > 1 + margins_needed * statistics.fmean(margins)


def beats_incumbent(times: Sequence[Mapping[str, float]]) -> bool:
    """A mean gain above the noise, with no case clearly slower. With no working incumbent, correct is enough."""
    return _gains(times, 1)


def _class_times(trial: Trial, shape_class: str) -> list[Mapping[str, float]]:
    return [each for each in trial.findings["times"].values() if each["class"] == shape_class]


def _keeps_its_plans(trial: Trial, shape_class: str) -> bool:
    """Whether the class's timed cases run just what the incumbent's do. Any difference in time is then chance."""
    cases = [name for name, each in trial.findings["times"].items() if each["class"] == shape_class]
    before = trial.incumbents[shape_class].plans
    return all(name in before and before[name] == trial.plans.get(name) for name in cases)


def _is_no_slower(trial: Trial, shape_class: str) -> bool:
    return _gains(_class_times(trial, shape_class), -1) or _keeps_its_plans(trial, shape_class)


def _held_faults(trial: Trial) -> dict[str, str]:
    """By timed case."""
    return {case: fault for case, times in trial.findings.get("times", {}).items() if (fault := held.fault(times))}


def _require_held_limit(trial: Trial, excused: Collection[str] = ()) -> None:
    for case, fault in _held_faults(trial).items():
        if case not in excused:
            trial.failure = trial.failure or ("timing", f"{case}: {fault}")


def admit_if_no_slower(gate: Gate, trials: Sequence[Trial]) -> None:
    """The whole gate, for kernels that an edit elsewhere has changed. Each one's incumbent is its former self.

    It may break the limit on held SMs where that did too.
    """
    gate.admit(trials)
    for trial in alive(trials):
        for shape_class in trial.candidate.classes:
            if not _is_no_slower(trial, shape_class):
                trial.failure = "timing", f"it gets slower on the class {shape_class}"
        if _held_faults(trial):
            former = next(iter(trial.incumbents.values()))
            gate.time([former], baselines=(), held=True)
            _require_held_limit(trial, excused=_held_faults(former))


def _judge_dependents(gate: Gate, variant: Variant, trial: Trial, base: overlay.Base) -> None:
    """The other kernels whose files a winner changes must pass the whole gate, and be no slower than they are now."""
    others = {}
    for name, (before, after) in overlay.dependents(base, variant.candidate, variant.offered).items():
        others[name] = Trial(after, incumbents=dict.fromkeys(after.classes, Trial(before)))
    if others:
        admit_if_no_slower(gate, list(others.values()))
    for name, other in others.items():
        if other.failure:
            shared = [file for file, text in other.candidate.files.items() if base.files.get(file) != text]
            stage, reason = other.failure
            trial.failure = "dependents", f"{name} also uses {', '.join(shared)}, and then fails in {stage}\n{reason}"
            return
    trial.dependents = others


def _finalists(trials: Sequence[Trial]) -> list[Trial]:
    """The fastest survivor of each class, unless it has been through the gate already."""
    best: dict[tuple[str, ...], tuple[float, Trial]] = {}
    for trial in alive(trials):
        candidate = trial.candidate
        for name in candidate.classes:
            cases = cases_of(candidate.definition[0], "timed", [name], shape=candidate.shape)
            score = math.prod(trial.findings["screen"][case.name] for case, _ in cases)
            slot = (candidate.op, candidate.spec, candidate.arch, name)
            if slot not in best or score < best[slot][0]:
                best[slot] = score, trial
    return list({trial: None for _, trial in best.values() if "times" not in trial.findings})


def _admit_fastest(
    gate: Gate,
    trials: Sequence[Trial],
    find_incumbent: FindIncumbent,
    variants: Mapping[Trial, Variant],
    base: overlay.Base,
) -> None:
    incumbents: dict[tuple[str, ...], Trial] = {}
    for _ in range(ATTEMPTS):
        if not (finalists := _finalists(trials)):
            return
        for trial in finalists:
            for name in trial.candidate.classes:
                if incumbent := find_incumbent(trial.candidate, name):
                    trial.incumbents[name] = incumbents.setdefault(
                        (incumbent.name, *incumbent.classes), Trial(incumbent)
                    )
        gate.admit(finalists)
        for trial in finalists:
            _require_held_limit(trial)
        for trial in alive(finalists):
            if any(_wins(trial, name) for name in trial.candidate.classes):
                _judge_dependents(gate, variants[trial], trial, base)


def _dependent_record(trial: Trial, sources: list[ledger.Record]) -> ledger.Record:
    """Adds its source to `sources`."""
    sources += ledger.source_records(trial.candidate.source)
    before = next(iter(trial.incumbents.values())).candidate.hashes["source"]
    record = {"before": before, "source": sources[-1]["id"], "gate": VERSION, "hashes": trial.candidate.hashes}
    return record | trial.findings


def _wins(trial: Trial, shape_class: str) -> bool:
    """A maintainer's fix of a fault that no case shows has only to be no slower."""
    if trial.candidate.origin.get("fix"):
        return _is_no_slower(trial, shape_class)
    return beats_incumbent(_class_times(trial, shape_class))


def _recheck_incumbents(gate: Gate, trials: Sequence[Trial], tree: Path) -> None:
    """An incumbent that has kept a class on speed must also pass the parity cases that were added after it."""
    passed: dict[Trial, Any] = {}
    for trial in alive(trials):
        for name, incumbent in trial.incumbents.items():
            kernel = incumbent_of(tree, incumbent.candidate, name)
            if kernel and not _wins(trial, name):
                passed[incumbent] = kernel.evidence.get("errors", {})
    gate.check_new_cases(passed)


def _fault(incumbent: Trial) -> str | None:
    """Why an incumbent is wrong, and so need not be beaten. A full or a busy card says nothing about that."""
    stage, reason = incumbent.failure or ("", "")
    return reason if stage == "parity" and not lacks_memory(reason) and "timed out" not in reason else None


def _verdict(variant: Variant, trial: Trial, machine: dict[str, Any] | None, finished: bool) -> list[ledger.Record]:
    candidate, findings = trial.candidate, trial.findings
    sources = ledger.source_records(candidate.source._replace(python=variant.template))
    verdict: dict[str, Any] = {
        **{key: getattr(candidate, key) for key in ("name", "op", "spec", "arch", "classes", "origin")},
        "source": sources[-1]["id"],
        "constants": {name: repr(value) for name, value in variant.constants.items()},
        "gate": VERSION,
        "machine": machine,
        **({"shape": candidate.shape} if candidate.shape else {}),
    }
    if trial.failure:
        verdict |= {"status": "rejected", "stage": trial.failure[0], "reason": trial.failure[1]}
    elif finished and "times" in findings:
        wrong = {name: fault for name, each in trial.incumbents.items() if (fault := _fault(each))}
        wins = [name for name in candidate.classes if name in wrong or _wins(trial, name)]
        verdict |= {"wrong_incumbents": wrong} if wrong else {}
        incumbents = {name: each.candidate.hashes["source"] for name, each in trial.incumbents.items()}
        verdict |= {"status": "passed", "wins": wins, "incumbents": incumbents, "hashes": candidate.hashes}
        hidden = [n for n, each in trial.incumbents.items() if candidate.shape or each.candidate.arch != candidate.arch]
        verdict |= {"rivals": {name: incumbents[name] for name in hidden}} if hidden else {}
        if trial.dependents:
            verdict["dependents"] = {name: _dependent_record(each, sources) for name, each in trial.dependents.items()}
    else:
        verdict["status"] = "screened" if "screen" in findings else "compiled" if "compiled" in findings else "unrun"
    kept = {key: value for key, value in findings.items() if key != "errors" or verdict["status"] == "passed"}
    return [*sources, ledger.verdict_record(verdict | kept)]


def _compile_chosen(gate: Gate, trials: Sequence[Trial], pick: Pick | None, card: Target | None) -> Sequence[Trial]:
    """The ones to measure. No other is compiled, unless the forecasts need that."""
    machine = card and {"gpu": card.name, "capability": card.capability}  # the GPU's worker is still starting
    if pick is None or pick.after_compiling:
        gate.compile(trials, ("timed",))
        return trials if pick is None else pick(alive(trials), machine)
    chosen, pending = list[Trial](), pick(alive(trials), machine)
    while pending:
        gate.compile(pending, ("timed",))
        chosen += pending
        pending = triage.replacements(pending, alive(trials))
    return chosen


def evaluate(
    variants: Sequence[Variant],
    tree: Path | FindIncumbent,
    path: Path,
    depth: str,
    jobs: int | None,
    timeout: float,
    base: overlay.Base,
    pick: Pick | None = None,
) -> list[ledger.Record]:
    """Appends a verdict for each variant to the ledger at `path`, also when interrupted, and returns the verdicts.

    `tree` holds the kernels to beat, or is a function that names them. `depth` is "compile", "screen" or "admit".
    `base` is what the variants were laid over.
    """
    card = None if depth == "compile" else require_gpu()
    ledger.append(path, [])  # a ledger that cannot be written should fail before the work, not after it
    trials = [Trial(variant.candidate) for variant in variants]
    machine, finished = None, False
    try:
        with contextlib.closing(Gate(card, jobs, timeout)) as gate:
            gate.static(trials)
            chosen = _compile_chosen(gate, trials, pick, card)
            machine = gate.machine()
            if card:
                gate.screen(chosen)
            if card and depth == "admit":
                find_incumbent = functools.partial(_incumbent, tree, card.arch) if isinstance(tree, Path) else tree
                variant_of = dict(zip(trials, variants, strict=True))
                _admit_fastest(gate, chosen, find_incumbent, variant_of, base)
                if isinstance(tree, Path):
                    _recheck_incumbents(gate, chosen, tree)
                for trial in alive(chosen):  # those that win only because an incumbent has proved wrong
                    if any(map(_fault, trial.incumbents.values())) and not trial.dependents:
                        _judge_dependents(gate, variant_of[trial], trial, base)
        finished = True
    finally:
        pairs = [_verdict(variant, trial, machine, finished) for variant, trial in zip(variants, trials, strict=True)]
        ledger.append(path, [record for pair in pairs for record in pair])
    return [records[-1] for records in pairs]


def describe(verdict: ledger.Record) -> str:
    head = f"{verdict['status']:9}{ledger.label(verdict)}"
    head += triage.describe(verdict.get("forecast"))
    if verdict["status"] == "rejected":
        return f"{head}: {verdict['stage']}: {verdict['reason']}"
    if verdict["status"] == "passed":
        lines = [f"{head}: wins {', '.join(verdict['wins']) or 'no class'}"]
        faults = dict.fromkeys(verdict.get("wrong_incumbents", {}).values())
        lines += [f"    the incumbent is wrong on {fault}" for fault in faults]
        for case, times in verdict["times"].items():
            others = ", ".join(
                f"{name} {times[name]:.1f}" for name in ("incumbent", "torch", "compile") if name in times
            )
            slowdown = f"; {times['held']:.2f}x as long with SMs held" if "held" in times else ""
            lines.append(f"    {case}: {times['us']:.1f} us; {others}{slowdown}")
        if dependents := verdict.get("dependents"):
            lines.append(f"    it changes {', '.join(dependents)}, which pass and are no slower")
        return "\n".join(lines)
    if verdict["status"] == "unrun":
        return head
    functions = [function for case in verdict.get("compiled", {}).values() for function in case]
    registers, spilled, shared = (max((each[index] for each in functions), default=0) for index in (1, 2, 3))
    times = "".join(f"; {case}: {us:.1f} us" for case, us in verdict.get("screen", {}).items())
    return f"{head}: {registers} registers, {spilled} B spilled, {shared} B shared{times}"
