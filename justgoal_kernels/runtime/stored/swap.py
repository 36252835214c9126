"""Changes a kernel tree so that a killed writer loses nothing. Hold the tree's lock for all of this.

Each folder changes in one step. A change to several is first written to a journal, which the next writer completes.
"""

import ctypes
import os
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, NamedTuple

from . import records
from .files import write_atomically, write_record, writing

FORMAT = 1
Changes = Mapping[str, str | None]  # each file's new text, or None to delete it, by its name in the tree

# All lie directly in the tree, where nothing looks for kernels.
_DRAFT, _ASIDE, _JOURNAL = ".draft", ".aside.", ".journal.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _stays_inside(changes: Changes) -> bool:
    return all(len(parts := name.split("/")) == 3 and not {"", ".", ".."} & set(parts) for name in changes)


class _Journal(NamedTuple):
    changes: Annotated[Changes, records.Rule("files of the tree", _stays_inside)]


def _exchange(first: Path, second: Path) -> bool:
    """False where the system or the file system cannot, as on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0


def _clear_drafts(tree: Path) -> None:
    for aside in tree.glob(f"{_ASIDE}*"):
        folder = tree.joinpath(*aside.name.removeprefix(_ASIDE).split("."))
        if folder.exists():
            shutil.rmtree(aside)
        else:
            aside.rename(folder)
    if (tree / _DRAFT).exists():
        shutil.rmtree(tree / _DRAFT)


def _change_folder(tree: Path, name: PurePosixPath, changes: Changes) -> None:
    folder, draft = tree / name, tree / _DRAFT
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copytree(folder, draft, symlinks=True)
            for file, text in changes.items():
                if text is None:
                    (draft / file).unlink(missing_ok=True)
                else:
                    write_atomically(draft / file, text.encode())
            if not _exchange(draft, folder):
                folder.rename(tree / f"{_ASIDE}{'.'.join(name.parts)}")
                draft.rename(folder)
        finally:
            _clear_drafts(tree)


def _by_folder(changes: Changes) -> dict[PurePosixPath, dict[str, str | None]]:
    """Shared folders come first, so that a new kernel finds its files."""
    folders: dict[PurePosixPath, dict[str, str | None]] = {}
    for name in sorted(changes):
        folders.setdefault(PurePosixPath(name).parent, {})[PurePosixPath(name).name] = changes[name]
    return folders


def is_unfinished(tree: Path) -> bool:
    return (tree / _JOURNAL).exists() or any(tree.glob(f"{_ASIDE}*"))


def recover(tree: Path) -> None:
    """Clears up after a killed writer, and completes its change."""
    with writing(tree):
        _clear_drafts(tree)
        if (journal := tree / _JOURNAL).exists():
            for folder, changes in _by_folder(records.read(journal, _Journal, FORMAT).changes).items():
                _change_folder(tree, folder, changes)
            journal.unlink()
        for draft in tree.glob(f".{_JOURNAL}.*"):
            draft.unlink()


def apply(tree: Path, changes: Changes) -> None:
    if len(folders := _by_folder(changes)) == 1:
        _change_folder(tree, *folders.popitem())
    else:
        write_record(tree / _JOURNAL, {"format": FORMAT, "changes": dict(changes)})
        recover(tree)
