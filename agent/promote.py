"""`jg-agent promote`: moves the winners of a ledger into a kernel tree. It needs no GPU."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.evidence import evidence_of, staleness
from justgoal_kernels.runtime.definition import find_op
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.files import locked, write_atomically, write_record
from justgoal_kernels.runtime.tree import read_tree

from . import ledger
from .evaluate import incumbent_of
from .workspace import ARCHS


def _time(verdict: ledger.Record, shape_class: str) -> float:
    return float(math.prod(case["us"] for case in verdict["times"].values() if case["class"] == shape_class))


def _retire(tree: Path, candidate: Candidate, classes: Sequence[str]) -> None:
    """Takes these classes from the kernels that had them. One that is left with none is deleted."""
    for kernel in read_tree(tree, candidate.op):
        if kernel.arch == candidate.arch and any(kernel.serves(candidate.spec, name) for name in classes):
            if left := [name for name in kernel.evidence["classes"] if name not in classes]:
                write_record(kernel.path.with_suffix(".json"), kernel.evidence | {"classes": left})
            else:
                for suffix in (".py", ".cu", ".json"):
                    kernel.path.with_suffix(suffix).unlink(missing_ok=True)


def _install(tree: Path, candidate: Candidate, verdict: ledger.Record, classes: Sequence[str]) -> Path:
    evidence = evidence_of(candidate, classes, verdict["machine"], verdict)
    _retire(tree, candidate, classes)
    folder, spec = tree / candidate.op / candidate.arch, candidate.spec
    names = (spec, f"{spec}_{classes[0].replace('-', '_')}", f"{spec}_{verdict['id'][:8]}")
    path = next(folder / f"{name}.py" for name in names if not (folder / f"{name}.py").exists())
    # A kernel exists once its .py does, so that file comes last.
    write_record(path.with_suffix(".json"), evidence)
    if candidate.cuda is not None:
        write_atomically(path.with_suffix(".cu"), candidate.cuda.encode())
    write_atomically(path, candidate.python.encode())
    return path


def _open_classes(tree: Path, candidate: Candidate, verdict: ledger.Record) -> list[str]:
    """The classes that it won from a kernel that still holds them, or that nothing holds."""
    holders = {name: incumbent_of(tree, candidate, name) for name in candidate.classes}
    return [
        name
        for name, holder in holders.items()
        if holder is None or (name in verdict["wins"] and holder.hash == verdict["incumbents"].get(name))
    ]


def promote(tree: Path, files: Sequence[Path]) -> Iterator[str]:
    """Merges the files into the tree's ledger, and installs the fastest winner of each class. Yields what it did."""
    path = tree / ledger.NAME
    given = [record for file in files or [path] for record in ledger.read(file)]
    ledger.append(path, given)
    with locked(path):
        records = ledger.read(path)
        contenders: dict[tuple[str, ...], list[tuple[Candidate, ledger.Record]]] = {}
        for verdict in given:
            if verdict.get("status") != "passed":
                continue
            if verdict["arch"] not in ARCHS or verdict["spec"] not in find_op(verdict["op"]).specs:
                raise UsageError(f"the verdict on {verdict['name']} names an unknown architecture or direction")
            candidate = ledger.candidate_of(verdict, records)
            if (classes := _open_classes(tree, candidate, verdict)) and (reason := staleness(candidate, verdict)):
                yield f"skipped {candidate.op}/{candidate.arch}/{candidate.name}: {reason}"
                continue
            for name in classes:
                slot = (candidate.op, candidate.spec, candidate.arch, name)
                contenders.setdefault(slot, []).append((candidate, verdict))
        winners: dict[Candidate, tuple[ledger.Record, list[str]]] = {}
        for (*_, name), each in contenders.items():
            candidate, verdict = min(each, key=lambda pair: _time(pair[1], name))
            winners.setdefault(candidate, (verdict, []))[1].append(name)
        for candidate, (verdict, classes) in winners.items():
            yield f"promoted {candidate.name} to {_install(tree, candidate, verdict, classes)} for {', '.join(classes)}"
    if not winners:
        yield "nothing to promote: no verdict both passed the gate and beat the kernel that is there now"
