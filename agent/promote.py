"""`jg-agent promote`: moves the winners of a ledger into a kernel tree. It needs no GPU."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from justgoal_kernels.gate import recorded
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.evidence import evidence_of, staleness
from justgoal_kernels.runtime.definition import find_op
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.files import GENERATED, locked, write_atomically, write_record
from justgoal_kernels.runtime.tree import read_tree

from . import ledger, swap
from .evaluate import incumbent_of
from .workspace import ARCHS

_MISPLACED = "a kernel for one shape belongs in a tree of your own; pass --tree DIR"


def _time(verdict: ledger.Record, shape_class: str) -> float:
    return float(math.prod(case["us"] for case in verdict["times"].values() if case["class"] == shape_class))


def _install(tree: Path, candidate: Candidate, verdict: ledger.Record, classes: Sequence[str]) -> Path:
    """Takes these classes from the kernels that had them. One that is left with none is deleted."""
    spec = candidate.spec
    with swap.drafting(tree, candidate.op, candidate.arch) as draft:
        for kernel in read_tree(tree, candidate.op):
            if kernel.arch == candidate.arch and any(kernel.serves(spec, name) for name in classes):
                path = draft / kernel.path.name
                if left := [name for name in kernel.evidence["classes"] if name not in classes]:
                    write_record(path.with_suffix(".json"), kernel.evidence | {"classes": left})
                else:
                    for suffix in (".py", ".cu", ".json"):
                        path.with_suffix(suffix).unlink(missing_ok=True)
        names = (spec, f"{spec}_{classes[0].replace('-', '_')}", f"{spec}_{verdict['id'][:8]}")
        path = next(
            draft / f"{name}.py" for name in names[bool(candidate.shape) :] if not (draft / f"{name}.py").exists()
        )
        write_record(path.with_suffix(".json"), evidence_of(candidate, classes, verdict["machine"], verdict))
        if candidate.cuda is not None:
            write_atomically(path.with_suffix(".cu"), candidate.cuda.encode())
        write_atomically(path, candidate.python.encode())
    return tree / candidate.op / candidate.arch / path.name


def _is_open(tree: Path, candidate: Candidate, verdict: ledger.Record, shape_class: str) -> bool:
    """Whether it won the class from a kernel that still holds it, or nothing holds it.

    A verdict's `rivals` are kernels of other folders that it would hide. It must have beaten those too.
    """
    won = shape_class in verdict["wins"]
    if rival := verdict.get("rivals", {}).get(shape_class):
        kernels = [kernel for each in (tree, GENERATED) for kernel in read_tree(each, candidate.op)]
        names = {shape_class, recorded.general_class(candidate.shape) if candidate.shape else shape_class}
        if not (won and any(k.hash == rival and k.serves(candidate.spec, name) for k in kernels for name in names)):
            return False
    holder = incumbent_of(tree, candidate, shape_class)
    return holder is None or (won and holder.hash == verdict["incumbents"].get(shape_class))


def promote(tree: Path, files: Sequence[Path]) -> Iterator[str]:
    """Merges the files into the tree's ledger, and installs the fastest winner of each class. Yields what it did."""
    path = tree / ledger.NAME
    given = [record for file in files or [path] for record in ledger.read(file)]
    ledger.append(path, given)
    with locked(path):
        swap.recover(tree)
        records = ledger.read(path)
        contenders: dict[tuple[str, ...], list[tuple[Candidate, ledger.Record]]] = {}
        for verdict in given:
            if verdict.get("status") != "passed":
                continue
            if verdict["arch"] not in ARCHS or verdict["spec"] not in find_op(verdict["op"]).specs:
                raise UsageError(f"the verdict on {verdict['name']} names an unknown architecture or direction")
            candidate = ledger.candidate_of(verdict, records)
            classes = [name for name in candidate.classes if _is_open(tree, candidate, verdict, name)]
            misplaced = _MISPLACED if candidate.shape and tree.resolve() == GENERATED else None
            if classes and (reason := misplaced or staleness(candidate, verdict)):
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
