"""`jg-agent promote`: moves the winners of a ledger into a kernel tree. It needs no GPU."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from justgoal_kernels.gate import recorded
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.evidence import staleness
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.specs.definition import find_op
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.tree import Kernel, locked_tree, require_migrated

from ..release.tasks import contested
from ..workspaces.workspace import ARCHS
from . import install, ledger
from .evaluate import MIN_GAIN, beats_incumbent, incumbent_of

_MISPLACED = "a kernel for one shape belongs in a tree of your own; pass --tree DIR"


def _time(verdict: ledger.Record, shape_class: str) -> float:
    return float(math.prod(case["us"] for case in verdict["times"].values() if case["class"] == shape_class))


def _newcomer(tree: Path, candidate: Candidate, verdict: ledger.Record, shape_class: str) -> Kernel | None:
    """The kernel that it would now replace or hide, if it was not timed against that one.

    A verdict's `rivals` are the working kernels that it had to beat, also those of other folders.
    """
    replaced = incumbent_of(tree, candidate, shape_class)
    if replaced and not replaced.has_hash(verdict["incumbents"].get(shape_class)):
        return replaced
    if not (beaten := verdict.get("rivals", {}).get(shape_class)):
        return None
    card_arch = f"sm{verdict['machine']['capability']}" if candidate.arch == "portable" else candidate.arch
    names = {shape_class, recorded.general_class(candidate.shape) if candidate.shape else shape_class}
    kernels = contested(tree, candidate.op, candidate.arch, card_arch)
    kernels = [kernel for kernel in kernels if any(kernel.serves(candidate.spec, name) for name in names)]
    if any(kernel.has_hash(beaten) for kernel in kernels):
        return None
    return next((kernel for kernel in kernels if kernel.path != (replaced and replaced.path)), None)


def _outruns(verdict: ledger.Record, kernel: Kernel, shape_class: str) -> bool | None:
    """Whether it beats a kernel that was timed in another run. None if the two runs cannot be compared.

    Their times were not interleaved. So the gain must show both as measured and relative to torch's time in each
    run, and must exceed the noise of both.
    """
    machine: Mapping[str, Any] = kernel.evidence["machine"]
    cases = {case: times for case, times in verdict["times"].items() if times["class"] == shape_class}
    same_setup = all(verdict["machine"].get(key) == machine.get(key) for key in ("gpu", "torch", "triton"))
    if not (same_setup and cases and cases.keys() <= kernel.evidence["times"].keys()):
        return None
    pairs = []
    for case, ours in cases.items():
        theirs = kernel.evidence["times"][case]
        incumbent = theirs["us"] * min(1, ours["torch"] / theirs["torch"])
        noise = max(ours.get("noise", 0), MIN_GAIN) + max(theirs.get("noise", 0), MIN_GAIN)
        pairs.append({"us": ours["us"], "incumbent": incumbent, "noise": noise})
    return beats_incumbent(pairs) and all(pair["us"] <= pair["incumbent"] for pair in pairs)


class _History:
    """The ledger's passed verdicts. `named` says whether those to promote come from files that the user named."""

    def __init__(self, records: Sequence[ledger.Record], named: bool) -> None:
        self._passed, self._named = [record for record in records if record.get("status") == "passed"], named

    def settles(self, verdict: ledger.Record, kernel: Kernel, shape_class: str) -> bool:
        """Whether the kernel keeps the class against this verdict, whatever their times."""
        own = verdict["hashes"]["source"]
        lost = any(shape_class in each["wins"] and each["incumbents"].get(shape_class) == own for each in self._passed)
        # The tree's own ledger also has the kernels of long ago, which may have been replaced for other reasons.
        before = itertools.takewhile(lambda each: each["id"] != verdict["id"], self._passed)
        is_news = self._named or any(kernel.has_hash(each["hashes"]["source"]) for each in before)
        return kernel.has_hash(own) or lost or not is_news


def _claim(tree: Path, candidate: Candidate, verdict: ledger.Record, history: _History) -> tuple[list[str], str | None]:
    """The classes that it may take, and why it cannot have one that it won."""
    classes, obstacle = [], None
    for name in candidate.classes:
        opposed = name in verdict.get("rivals", {}) or incumbent_of(tree, candidate, name)
        if opposed and name not in verdict["wins"]:
            continue
        if (newcomer := _newcomer(tree, candidate, verdict, name)) is None:
            classes.append(name)
        elif not history.settles(verdict, newcomer, name):
            if (faster := _outruns(verdict, newcomer, name)) is None:
                obstacle = f"it was not timed against {newcomer.label}, nor on the same setup; evaluate it again"
            elif faster:
                classes.append(name)
    if candidate.shape and tree.resolve() == GENERATED and classes:
        return [], _MISPLACED
    if (classes or obstacle) and (reason := staleness(candidate, verdict)):
        return [], reason if classes else None
    return classes, obstacle


class Promotion(NamedTuple):
    promoted: list[str]
    skipped: list[str]  # winners that could not be installed, with the reason

    @property
    def lines(self) -> list[str]:
        nothing = "nothing to promote: no verdict both passed the gate and beat the kernel that is there now"
        return [*self.skipped, *self.promoted] or [nothing]


def withdraw(tree: Path, files: Sequence[Path], reason: str) -> list[ledger.Record]:
    """Merges the files into the tree's ledger, and bars their passed verdicts from promotion. Returns those."""
    given = [record for file in files for record in ledger.read(file)]
    if not (passed := [record for record in given if record.get("status") == "passed"]):
        raise UsageError("there is nothing to withdraw, since no verdict in these files has passed")
    ledger.append(tree / ledger.NAME, [*given, *(ledger.withdrawal_record(each, reason) for each in passed)])
    return passed


def promote(tree: Path, files: Sequence[Path]) -> Promotion:
    """Merges the files into the tree's ledger, and installs the fastest winner of each class."""
    path, result = tree / ledger.NAME, Promotion([], [])
    given = [record for file in files or [path] for record in ledger.read(file)]
    ledger.append(path, given)
    with locked_tree(tree):
        require_migrated(tree)
        records = ledger.read(path)
        history = _History(records, named=bool(files))
        withdrawn = {record["verdict"]: record["reason"] for record in records if record["kind"] == "withdrawal"}
        contenders: dict[tuple[str, ...], list[tuple[Candidate, ledger.Record]]] = {}
        for verdict in given:
            if verdict.get("status") != "passed":
                continue
            if verdict["id"] in withdrawn:
                if files:
                    reason = withdrawn[verdict["id"]]
                    result.skipped.append(f"skipped {ledger.label(verdict)}: it was withdrawn: {reason}")
                continue
            if verdict["arch"] not in ARCHS or verdict["spec"] not in find_op(verdict["op"]).specs:
                raise UsageError(f"the verdict on {verdict['name']} names an unknown architecture or direction")
            candidate = ledger.candidate_of(verdict, records)
            classes, obstacle = _claim(tree, candidate, verdict, history)
            if obstacle:
                result.skipped.append(f"skipped {ledger.label(verdict)}: {obstacle}")
            for name in classes:
                slot = (candidate.op, candidate.spec, candidate.arch, name)
                contenders.setdefault(slot, []).append((candidate, verdict))
        winners: dict[Candidate, tuple[ledger.Record, list[str]]] = {}
        for (*_, name), each in contenders.items():
            candidate, verdict = min(each, key=lambda pair: _time(pair[1], name))
            winners.setdefault(candidate, (verdict, []))[1].append(name)
        for candidate, (verdict, classes) in winners.items():
            try:
                place = install.install(tree, candidate, verdict, classes, records)
                result.promoted.append(f"promoted {candidate.name} to {place} for {', '.join(classes)}")
            except install.UnjudgedChange as error:
                result.skipped.append(f"skipped {ledger.label(verdict)}: {error}")
    return result
