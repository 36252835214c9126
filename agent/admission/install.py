"""Lays a winner's files over a tree, with new evidence for every kernel that they change."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.evidence import evidence_of, staleness
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored import swap
from justgoal_kernels.runtime.stored.files import record_text
from justgoal_kernels.runtime.stored.fingerprint import file_hash
from justgoal_kernels.runtime.stored.sources import Source, files_in, is_entry_point, reached
from justgoal_kernels.runtime.stored.tree import Kernel, read_tree

from . import ledger


class UnjudgedChange(Exception):
    """The winner would change another kernel into one that the gate has not passed."""


def _beside(name: str, suffix: str) -> str:
    return name.removesuffix(".py") + suffix


def _free_name(candidate: Candidate, verdict: ledger.Record, first_class: str, files: Mapping[str, str]) -> str:
    spec = candidate.spec
    stems = (spec, f"{spec}_{first_class.replace('-', '_')}", f"{spec}_{verdict['id'][:8]}")
    names = [f"{candidate.op}/{candidate.arch}/{stem}.py" for stem in stems[bool(candidate.shape) :]]
    return next(name for name in names if name not in files)


def _dependent_evidence(kernel: Kernel, source: Source, verdict: ledger.Record) -> str:
    candidate, found = Candidate.claim_of(kernel).with_source(source), verdict.get("dependents", {}).get(kernel.name)
    judged = found and kernel.has_hash(found["before"]) and not staleness(candidate, found)
    if not judged or not set(candidate.classes) <= found["behaviour"]["classes"].keys():
        raise UnjudgedChange(
            f"it changes a file that {kernel.label} uses, and that kernel was not judged with it as both are now; "
            "evaluate it again, claiming only the classes that it wins"
        )
    return record_text(evidence_of(candidate, candidate.classes, verdict["machine"], found))


def _reached(files: Mapping[str, str]) -> set[str]:
    """By any entry point, also one whose evidence cannot be read."""
    return set(reached(filter(is_entry_point, files), files.get))


def _is_news(file: str, text: str, before: Mapping[str, str]) -> bool:
    """A shared file keeps the comments that it has gained since the candidate was judged."""
    if file not in before or is_entry_point(file) or before[file] == text:
        return before.get(file) != text
    suffix = PurePosixPath(file).suffix
    return file_hash(suffix, before[file]) != file_hash(suffix, text)


def install(
    tree: Path, candidate: Candidate, verdict: ledger.Record, classes: Sequence[str], records: Sequence[ledger.Record]
) -> Path:
    """Takes these classes from the kernels that had them, and deletes what no kernel uses any more."""
    before, texts = files_in(tree), ledger.by_id(records)
    kernels = [kernel for op in OPS for kernel in read_tree(tree, op) if kernel.name in before]
    sources = {kernel.name: Source.at(kernel.name, before) for kernel in kernels}
    after, evidence, kept = dict(before), dict[str, str | None](), []
    for kernel in kernels:
        claim = Candidate.claim_of(kernel)
        contested = (claim.op, claim.spec, claim.arch) == (candidate.op, candidate.spec, candidate.arch)
        if not (left := [name for name in claim.classes if not (contested and name in classes)]):
            evidence[_beside(kernel.name, ".json")] = None
            del after[kernel.name]
            after.pop(_beside(kernel.name, ".cu"), None)
            continue
        kept.append(Kernel(kernel.path, {**kernel.evidence, "classes": left}))
        if len(left) < len(claim.classes):
            evidence[_beside(kernel.name, ".json")] = record_text(kept[-1].evidence)
        if dependent := verdict.get("dependents", {}).get(kernel.name):
            if kernel.has_hash(dependent["before"]):
                after |= ledger.source_of(dependent["source"], texts, kernel.name).named(kernel.name)

    name = _free_name(candidate, verdict, classes[0], after)
    after.pop(_beside(name, ".cu"), None)
    after |= candidate.source.named(name)
    if Source.at(name, after).hash != candidate.hashes["source"]:
        raise UnjudgedChange("the tree has a .cu file beside one of its files, which it was not judged with")
    evidence[_beside(name, ".json")] = record_text(evidence_of(candidate, classes, verdict["machine"], verdict))
    for kernel in kept:
        source = Source.at(kernel.name, after)
        if source != sources[kernel.name] and source.hash != sources[kernel.name].hash:
            evidence[_beside(kernel.name, ".json")] = _dependent_evidence(kernel, source, verdict)

    unused = _reached(before) - _reached(after)
    changed = {file: text for file, text in after.items() if _is_news(file, text, before)}
    swap.apply(tree, {**changed, **dict.fromkeys(unused | (before.keys() - after.keys())), **evidence})
    return tree / name
