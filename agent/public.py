"""The copy of this library that a model may see: no shipped kernel, and no held-out case.

It lets the model compile, run and profile its candidates. Each op's `cases=` is cut from the source, with all that
only it used, and the timed cases take its place.
"""

import ast
import dataclasses
import functools
import pickle
from collections.abc import Mapping
from pathlib import Path

from justgoal_kernels.runtime.definition import OPS
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.files import CSRC, PACKAGE, ROOT, read_text, writing

_LOADER = """\
import pathlib, pickle

CASES = pickle.loads(pathlib.Path(__file__).with_suffix(".pickle").read_bytes())
"""


def _bound(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]


def _uses(modules: Mapping[str, ast.Module]) -> dict[str, set[str]]:
    """For each module, the names that it reads, and those that other modules take from one of its name."""
    taken: dict[str, set[str]] = {}
    read: dict[str, set[str]] = {name: set() for name in modules}
    for name, module in modules.items():
        for node in ast.walk(module):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                read[name].add(node.id)
            elif isinstance(node, ast.ImportFrom):
                taken.setdefault((node.module or "").rpartition(".")[2], set()).update(a.name for a in node.names)
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                taken.setdefault(node.value.id, set()).add(node.attr)
    return {name: read[name] | taken.get(Path(name).stem, set()) for name in modules}


def _replace_cases(module: ast.Module) -> None:
    calls = [node for node in ast.walk(module) if isinstance(node, ast.Call) and ast.unparse(node.func) == "Op"]
    for call in calls:
        keywords = {keyword.arg: keyword for keyword in call.keywords}
        if "name" in keywords and "cases" in keywords:
            keywords["cases"].value = ast.Subscript(ast.Name("_PUBLIC", ast.Load()), keywords["name"].value, ast.Load())
    if calls:
        loader = ast.parse(f"from {PACKAGE.name}.public_cases import CASES as _PUBLIC").body
        heads = (isinstance(node, ast.Expr) or getattr(node, "module", "") == "__future__" for node in module.body)
        start = list(heads).index(False)
        module.body[start:start] = loader


def redact(sources: Mapping[str, str]) -> dict[str, str]:
    """The modules of ops/ without their cases. Comments go too, since they may describe one."""
    modules = {name: ast.parse(source) for name, source in sources.items()}
    before = _uses(modules)
    for module in modules.values():
        _replace_cases(module)
    while (after := _uses(modules)) != before:
        for name, module in modules.items():
            dead = before[name] - after[name]
            for node in list(module.body):
                if isinstance(node, ast.ImportFrom):
                    node.names = [alias for alias in node.names if (alias.asname or alias.name) not in dead]
                    unused = not node.names
                else:
                    unused = bool(_bound(node)) and dead.issuperset(_bound(node))
                if unused:
                    module.body.remove(node)
        before = after
    for name, module in modules.items():
        for part in ast.walk(module):
            if isinstance(part, ast.Constant) and part.value == "parity":
                raise UsageError(
                    f"line {part.lineno} of {name} would show a model a held-out case; "
                    "build cases only in code that nothing but `Op(name=..., cases=...)` uses"
                )
    return {name: ast.unparse(module) + "\n" for name, module in modules.items()}


def _public_cases() -> bytes:
    """The timed cases also stand in for the held-out ones, so that every stage of the gate has some to run."""
    cases = {}
    for name, op in OPS.items():
        timed = [case for case in op.cases if case.kind == "timed"]
        cases[name] = timed + [dataclasses.replace(case, name=f"{case.name} again", kind="parity") for case in timed]
    return pickle.dumps(cases)


@functools.cache
def _sources() -> dict[str, str]:
    files = {str(path.relative_to(PACKAGE)): path for path in PACKAGE.rglob("*.py")}
    files |= {str(path.relative_to(ROOT)): path for path in [*(ROOT / "agent").rglob("*.py"), *CSRC.glob("*.cuh")]}
    texts = {name: read_text(path) for name, path in files.items() if not name.startswith("generated/")}
    texts |= redact({name: text for name, text in texts.items() if name.startswith("ops/")})
    return texts | {"public_cases.py": _LOADER}


def write_library(folder: Path) -> None:
    """Writes `folder/justgoal_kernels`, laid out like the wheel, with an empty generated/."""
    package = folder / PACKAGE.name
    with writing(package):
        for name, text in _sources().items():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            (package / name).write_text(text, encoding="utf-8")
        (package / "public_cases.pickle").write_bytes(_public_cases())
        (package / "generated").mkdir(exist_ok=True)
