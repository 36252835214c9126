"""What a run of the gate showed a kernel to do, as hashes that need no GPU.

While they stay the same, the gate would run the same code with the same arguments, and judge it by the same rule.
"""

import functools
import inspect
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton

from ..runtime.compilers import cache, cubin
from ..runtime.compilers.cuda_backend import nvrtc_version
from ..runtime.dispatch.dispatcher import DISPATCHERS
from ..runtime.errors import KernelError
from ..runtime.plans.plan import Product, Program
from ..runtime.plans.target import PORTABLE_ARCHS, TARGETS, Target
from ..runtime.specs.cases import Case
from ..runtime.specs.definition import OPS
from ..runtime.stored.fingerprint import digest
from ..runtime.stored.sources import import_kernel
from ..runtime.stored.tree import Behaviour
from . import Rejection, recorded
from .candidate import Candidate
from .compiling import traced
from .meaning import meaning
from .parity import Oracle
from .samples import DISTRIBUTIONS, Sample, cases_of

_Call = tuple[Case, Target]
_MEANINGS = {"reference": "its reference", "cases": "its op's cases", "bounds": "the parity rule"}


def toolchain() -> dict[str, str]:
    return {"torch": str(torch.__version__), "triton": triton.__version__, "nvrtc": nvrtc_version()}


def meanings(candidate: Candidate) -> dict[str, str]:
    op, spec = candidate.definition
    specs = [
        (
            each.inputs,
            each.outputs,
            each.allocate,
            each.reference,
            each.work,
            each.updates,
            each.products,
            each.tie_aware,
        )
        for each in (op.forward, spec)  # a backward is given the outputs of the forward's reference
    ]
    cases = recorded.cases_for if candidate.shape else [case for case in op.cases if case.kind != "common"]
    # The registries lead to every op, and only a kernel for one shape has recorded cases.
    opaque = [OPS, DISPATCHERS, *([] if candidate.shape else [recorded.example, recorded.laid_out])]
    return {
        "reference": meaning(specs, op.results),
        "cases": meaning(cases, op.example, Sample, DISTRIBUTIONS, opaque=opaque),
        "bounds": meaning(Oracle),
    }


def _calls(candidate: Candidate, shape_class: str, card: Target, seed: int) -> tuple[list[_Call], list[_Call]]:
    """What the gate runs, which is every case on the card, and what it only compiles, for each other claimed GPU."""
    op = candidate.definition[0]
    kinds = ("timed", "parity", "invalid")
    timed, parity, invalid = (cases_of(op, kind, [shape_class], seed, candidate.shape) for kind in kinds)
    others = [TARGETS[arch] for arch in PORTABLE_ARCHS if candidate.arch == "portable" and arch != card.arch]
    run = [(case, card) for case, _ in timed + parity + invalid]
    return run, [(case, each) for case, _ in timed[:1] for each in others]


@functools.cache
def _cubin_reader_hash() -> str:
    return digest([inspect.getsource(cubin)])


def _code_hash(program: Program, name: str, source_hash: str) -> str:
    """Kept in the compile cache. Triton's key can miss a change, so the kernel's files count too."""
    key = cache.key_of("code", program.key, name, source_hash, _cubin_reader_hash(), toolchain())
    return str(cache.fetch(key, lambda: cache.Binary(b"", {"hash": digest(program.code())})).header["hash"])


def _without_defaults(fields: Mapping[str, Any]) -> dict[str, Any]:
    """So that a field which plans gain later changes only those that use it."""
    return {name: value for name, value in fields.items() if value}


def _hashes(kernel: ModuleType, candidate: Candidate, calls: Sequence[_Call], seed: int) -> dict[str, str]:
    plans, binaries = [], []
    for case, target in calls:
        trace, steps = traced(kernel, Sample(candidate.op, candidate.spec, case, seed), target), list[Any]()
        for step in trace.steps:
            if isinstance(step, Product):
                steps.append(step)
                continue
            # What a compiler puts in the header follows from the code.
            header = {"name": "", "threads": 0, "shared": 0, "maps": itertools.repeat((None, None))}
            launch = step.step(cache.Binary(b"", header))
            steps.append(_without_defaults({**launch, "binary": None, "name": None}))
            binaries.append(_code_hash(step, launch["name"], candidate.hashes["source"]))
        plans.append(json.dumps(_without_defaults({**trace.outline(), "steps": steps}), sort_keys=True))
    return {"plans": digest(plans), "binaries": digest(binaries)}


def class_hashes(path: Path, candidate: Candidate, shape_class: str, card: Target, seed: int) -> dict[str, str]:
    """Of a class's `plans` and `binaries` on the card, and of both `elsewhere`.

    It imports the kernel, so it is for a compile process.
    """
    run, compiled = _calls(candidate, shape_class, card, seed)
    try:
        kernel = import_kernel(path)
        found = _hashes(kernel, candidate, run, seed)
        if compiled:
            found["elsewhere"] = digest(_hashes(kernel, candidate, compiled, seed).values())
    except KernelError as error:
        raise Rejection(str(error)[:1500]) from error
    return found


def behaviour_of(candidate: Candidate, card: Target, seed: int, classes: Mapping[str, Any]) -> dict[str, Any]:
    """A `Behaviour`. `classes` has the `class_hashes` of each class."""
    setting = {"toolchain": toolchain(), "card": list(card[:3]), "seed": seed}
    return setting | meanings(candidate) | {"classes": dict(classes)}


def meaning_change(candidate: Candidate, before: Behaviour) -> str | None:
    """Why the behaviour on record cannot speak for the kernel, whatever it compiles to."""
    if before["toolchain"] != toolchain():
        named = ", ".join(f"{name} {version}" for name, version in before["toolchain"].items())
        return f"its evidence is from {named}, and only those can repeat its binaries"
    changed = [_MEANINGS[name] for name, value in meanings(candidate).items() if before.get(name) != value]
    return f"{' and '.join(changed)} changed in meaning" if changed else None


def _changed(now: Behaviour, before: Behaviour, shape_class: str, kinds: Sequence[str]) -> list[str]:
    hashes, old = now["classes"][shape_class], before["classes"].get(shape_class, {})
    return [kind for kind in kinds if hashes.get(kind) != old.get(kind)]


def code_change(now: Behaviour, before: Behaviour) -> str | None:
    """On the card that the gate ran on."""
    for name in now["classes"]:
        if changed := _changed(now, before, name, ("plans", "binaries")):
            return f"its {' and '.join(changed)} changed for the class {name}"
    return None


def changed_elsewhere(now: Behaviour, before: Behaviour) -> bool:
    """Whether its code or plans differ on a GPU that the gate only compiled for."""
    return any(_changed(now, before, name, ("elsewhere",)) for name in now["classes"])
