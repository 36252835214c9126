"""Evidence: the JSON file beside each kernel that says how it passed the gate."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..runtime.definition import OPS
from ..runtime.errors import KernelError, UsageError
from ..runtime.shapes import signature
from ..runtime.trace import stand_ins
from ..runtime.tree import EVIDENCE_FORMAT, read_kernel
from . import VERSION, recorded
from .candidate import Candidate
from .samples import Sample

_FINDINGS = ("sanitizer", "times", "errors", "compiled")


def _confinement(candidate: Candidate) -> dict[str, Any]:
    """For a kernel of one shape: that shape, and the calls that the gate ran, to which selection keeps it."""
    if not candidate.shape:
        return {}
    cases = recorded.cases_for(candidate.shape, candidate.classes[0])
    calls = [stand_ins(Sample(candidate.op, candidate.spec, case, 0).inputs("meta")) for case in cases]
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
    changed = [name for name, value in candidate.hashes.items() if record["hashes"].get(name) != value]
    return f"its {' and '.join(changed)} changed after the gate ran" if changed else None


def problems(tree: Path) -> list[str]:
    """Every file in the tree that lacks fresh evidence."""
    found = []
    for path in sorted({file.with_suffix(".py") for file in tree.glob("*/*/*") if file.is_file()}):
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
