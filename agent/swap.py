"""Changes a folder of a kernel tree in one step, so that a killed writer leaves the old kernels or the new ones."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from justgoal_kernels.runtime.files import writing

# Both lie directly in the tree, where nothing looks for kernels.
_DRAFT, _ASIDE = ".draft", ".aside."
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _exchange(first: Path, second: Path) -> bool:
    """False where the system or the file system cannot, as on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0


def recover(tree: Path) -> None:
    """Clears up after a killed writer. Hold the tree's lock."""
    for aside in tree.glob(f"{_ASIDE}*"):
        folder = tree.joinpath(*aside.name.removeprefix(_ASIDE).split("."))
        if folder.exists():
            shutil.rmtree(aside)
        else:
            aside.rename(folder)
    if (tree / _DRAFT).exists():
        shutil.rmtree(tree / _DRAFT)


@contextlib.contextmanager
def drafting(tree: Path, op: str, arch: str) -> Iterator[Path]:
    """A copy of the folder, which takes its place when the block ends. Hold the tree's lock."""
    folder, draft = tree / op / arch, tree / _DRAFT
    with writing(folder):
        recover(tree)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copytree(folder, draft, symlinks=True)
            yield draft
            if not _exchange(draft, folder):
                folder.rename(tree / f"{_ASIDE}{op}.{arch}")
                draft.rename(folder)
        finally:
            recover(tree)
