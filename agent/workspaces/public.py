"""The copy of this library that a model may see: no shipped kernel, and no held-out case.

It lets the model compile, run and profile its candidates. A module that has only the timed cases stands for ops/cases/.
"""

import dataclasses
import functools
import pickle
from pathlib import Path

from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.files import CSRC, PACKAGE, ROOT, read_text, writing

_HIDDEN = ("generated/", "ops/cases/")
_LOADER = """\
import pathlib, pickle

def cases_in(module):
    return lambda: pickle.loads(pathlib.Path(__file__).with_suffix(".pickle").read_bytes())[module]
"""


def _public_cases() -> bytes:
    """The timed cases also stand in for the held-out ones, so that every stage of the gate has some to run."""
    cases = {}
    for name, op in OPS.items():
        timed = [case for case in op.cases if case.kind == "timed"]
        cases[name] = timed + [dataclasses.replace(case, name=f"{case.name} again", kind="parity") for case in timed]
    return pickle.dumps(cases)


@functools.cache
def _sources() -> dict[str, str]:
    files = {str(path.relative_to(PACKAGE)): path for path in [*PACKAGE.rglob("*.py"), *PACKAGE.glob("gate/*.cu")]}
    files |= {str(path.relative_to(ROOT)): path for path in [*(ROOT / "agent").rglob("*.py"), *CSRC.glob("*.cuh")]}
    return {name: read_text(path) for name, path in files.items() if not name.startswith(_HIDDEN)} | {
        "ops/cases.py": _LOADER
    }


def write_library(folder: Path) -> None:
    """Writes `folder/justgoal_kernels`, laid out like the wheel, with an empty generated/."""
    package = folder / PACKAGE.name
    with writing(package):
        for name, text in _sources().items():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            (package / name).write_text(text, encoding="utf-8")
        (package / "ops" / "cases.pickle").write_bytes(_public_cases())
        (package / "generated").mkdir(exist_ok=True)
