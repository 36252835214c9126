"""`jg migrate`: kernel trees, workspaces and runs. All else that release 0.1.0 stored is read as it is."""

import contextlib
import itertools
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

from typing_extensions import NotRequired, TypedDict

from ..runtime.errors import UsageError
from ..runtime.specs.definition import OPS
from ..runtime.stored import records, swap
from ..runtime.stored.files import PACKAGE, read_bytes, record_text, write_atomically, write_record, writing
from ..runtime.stored.sources import read_entry_point
from ..runtime.stored.tree import EVIDENCE_FORMAT, Evidence, locked_tree, old_evidence
from .sources import old_hash, upgraded

_OLD_FORMAT = 1


class _Goal(TypedDict):
    op: str
    arch: str


class _Rival(TypedDict):
    python: str
    cuda: str | None
    files: NotRequired[Mapping[str, str]]


class _Slot(TypedDict):
    rival: NotRequired[_Rival | None]


class _Task(TypedDict):
    slots: dict[str, _Slot]


class _Run(TypedDict):
    finished: bool
    tasks: NotRequired[dict[str, _Task]]


def _keep_copies(folder: Path, files: Iterable[Path]) -> Path:
    """In a new hidden folder, where nothing looks for kernels."""
    copies = next(path for n in itertools.count(1) if not (path := folder / f".before-migration-{n}").exists())
    for file in files:
        if file.exists():
            write_atomically(copies / file.relative_to(folder), read_bytes(file))
    return copies


def _migrated_kernel(tree: Path, where: Path) -> dict[str, str]:
    evidence: dict[str, Any] = dict(records.read(where, Evidence, _OLD_FORMAT))
    path, admitted = where.with_suffix(".py"), evidence["hashes"]["source"]
    source, hashes = upgraded(*(texts := read_entry_point(path))), {"source": admitted}
    with contextlib.suppress(SyntaxError, TokenError):
        if old_hash(*texts) == admitted:  # a source that was edited after the gate must not become an admitted one
            hashes = {"source": source.hash}
    evidence |= {"format": EVIDENCE_FORMAT, "hashes": hashes, "admitted": admitted}
    return source.named(str(path.relative_to(tree))) | {str(where.relative_to(tree)): record_text(evidence)}


def _migrate_tree(tree: Path) -> Iterator[str]:
    with locked_tree(tree):
        changes: dict[str, str] = {}
        for where in (old := old_evidence(tree)):
            changes |= _migrated_kernel(tree, where)
        if changes:
            copies = _keep_copies(tree, [tree / name for name in changes])
            swap.apply(tree, changes)
            yield f"migrated {len(old)} kernels in {tree}; the old files are in {copies}"
            yield "They run as before. To give them evidence of the new kind, run `jg verify --refresh` on a GPU."


def _migrate_workspace(folder: Path) -> Iterator[str]:
    """goal.json is written last, so a migration that was killed is done again."""
    goal, candidates = records.read(folder / "goal.json", _Goal, _OLD_FORMAT), folder / "candidates"
    if "from_scratch" in goal:
        return
    changes: dict[Path, str] = {}
    if any(path.is_symlink() for path in [candidates, *candidates.rglob("*")]):  # a model could have made one
        raise UsageError(f"{candidates} is or holds a link; replace it with a copy, and migrate again")
    for path in sorted(candidates.glob("*.py")):
        source = upgraded(*read_entry_point(path))
        changes |= {candidates / name: text for name, text in source.named(path.name).items()}
    copies = _keep_copies(folder, [folder / "goal.json", *changes])
    for path, text in changes.items():
        write_atomically(path, text.encode())
    write_record(folder / "goal.json", {**goal, "from_scratch": False})
    yield f"migrated the workspace {folder}; the old files are in {copies}"


def _migrate_run(folder: Path) -> Iterator[str]:
    """The kernels to beat are stored in the run. Resuming gives each goal a new copy of the library."""
    run = records.read(folder / "run.json", _Run, _OLD_FORMAT)
    rivals = [slot.get("rival") for task in run.get("tasks", {}).values() for slot in task["slots"].values()]
    old = [rival for rival in rivals if rival and "files" not in rival]
    libraries = [path.parents[1] for path in folder.glob(f"goals/*/library/{PACKAGE.name}/triton_lib")]
    if run["finished"] or not (old or libraries):
        return
    copies = _keep_copies(folder, [folder / "run.json"])
    for library in libraries:
        with writing(library):
            (copies / library.parent.relative_to(folder)).mkdir(parents=True)
            library.rename(copies / library.relative_to(folder))
    for rival in old:
        rival["python"], rival["cuda"], rival["files"] = upgraded(rival["python"], rival["cuda"])
    write_record(folder / "run.json", run)
    yield f"migrated the run {folder}; the old files are in {copies}"


def migrate(path: Path) -> Iterator[str]:
    """Migrates every tree, workspace and unfinished run at or below the path. Yields what it did."""
    path = path.expanduser().resolve()
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    for tree in path.parents[:3]:
        if path.relative_to(tree).parts[0] in OPS and old_evidence(tree):
            raise UsageError(f"{path} is part of a kernel tree; run `jg migrate {shlex.quote(str(tree))}`")
    for name, folders, files in os.walk(path):
        folders[:] = sorted(each for each in folders if not each.startswith("."))
        if "goal.json" in files and "candidates" in folders:
            folders.clear()
            yield from _migrate_workspace(Path(name))
        elif "run.json" in files and Path(name).name.startswith(("regenerate-", "compare-")):
            yield from _migrate_run(Path(name))
        elif OPS.keys() & folders and (old_evidence(Path(name)) or swap.is_unfinished(Path(name))):
            yield from _migrate_tree(Path(name))
