"""Evidence: the JSON file beside each kernel that says how it passed the gate."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..runtime.errors import KernelError, UsageError
from ..runtime.plans.trace import meta_inputs
from ..runtime.specs.definition import OPS
from ..runtime.stored.files import GENERATED
from ..runtime.stored.shapes import signature
from ..runtime.stored.sources import SUFFIXES, is_entry_point
from ..runtime.stored.tree import EVIDENCE_FORMAT, Kernel, read_kernel
from . import VERSION, recorded
from .candidate import Candidate
from .samples import Sample

_FINDINGS = ("sanitizer", "times", "errors", "compiled", "behaviour")
_HASHED = {
    "source": "its source",
    "launch": "the launch helpers or primitives",
    "op": "its op's definition",
    "parity": "the code that draws and judges cases",
}


def _confinement(candidate: Candidate) -> dict[str, Any]:
    """For a kernel of one shape: that shape, and the calls that the gate ran, to which selection keeps it."""
    if not candidate.shape:
        return {}
    cases = recorded.cases_for(candidate.shape, candidate.classes[0])
    calls = [meta_inputs(Sample(candidate.op, candidate.spec, case, 0).inputs("meta")) for case in cases]
    return {"shape": candidate.shape, "signatures": sorted({signature(*candidate.definition, args) for args in calls})}


def evidence_of(
    candidate: Candidate, classes: Sequence[str], machine: Mapping[str, Any], findings: Mapping[str, Any]
) -> dict[str, Any]:
    return {
        "format": EVIDENCE_FORMAT,
        "gate": VERSION,
        "spec": candidate.spec,
        "classes": list(classes),
        **_confinement(candidate),
        "hashes": candidate.hashes,
        "origin": candidate.origin,
        "machine": dict(machine),
        **{section: findings[section] for section in _FINDINGS},
    }


def staleness(candidate: Candidate, record: Mapping[str, Any]) -> str | None:
    """Why evidence or a verdict no longer speaks for this source, if it does not."""
    if record["gate"] != VERSION:
        return f"it passed version {record['gate']} of the gate, which is now at {VERSION}"
    if candidate.hashes.keys() - record["hashes"].keys():
        return "it passed the gate of release 0.1.0, which did not record all that it depends on"
    changed = [_HASHED[name] for name, value in candidate.hashes.items() if record["hashes"][name] != value]
    return f"{' and '.join(changed)} changed after the gate ran" if changed else None


def has_new_primitives(kernel: Kernel, candidate: Candidate) -> bool:
    """Whether a shipped kernel's primitives or launch helpers were edited, so that its incumbent must be timed too.

    For a user's own kernels they change with an upgrade, which leaves no choice between the old and the new.
    """
    return (
        kernel.path.is_relative_to(GENERATED) and kernel.evidence["hashes"].get("launch") != candidate.hashes["launch"]
    )


def _is_helper(tree: Path, file: Path) -> bool:
    """A source that is no entry point. The evidence of the kernels that reach it covers it."""
    name = str(file.relative_to(tree))
    return file.suffix in SUFFIXES and not is_entry_point(name) and not file.with_suffix(".json").exists()


def problems(tree: Path) -> list[str]:
    """Every file in the tree that lacks fresh evidence."""
    found = []
    files = [file for file in tree.glob("[!.]*/*/*") if file.is_file() and not _is_helper(tree, file)]
    for path in sorted({file.with_suffix(".py") for file in files}):
        try:
            if path.parents[1].name not in OPS:
                raise UsageError("it is in the folder of no op")
            kernel = read_kernel(path)
            problem = staleness(Candidate.of(kernel), kernel.evidence)
        except (UsageError, KernelError, SyntaxError) as error:
            problem = str(error)
        if problem:
            found.append(f"{path.relative_to(tree)}: {problem}")
    return found
