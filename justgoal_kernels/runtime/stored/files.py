"""Where the library's files are, and how to write one that other processes read."""

import contextlib
import dataclasses
import errno
import json
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..errors import LockError, UsageError, WriteError

PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds generated/, csrc/ and agent/ inside the package; a checkout holds them beside it.
ROOT = PACKAGE if (PACKAGE / "csrc").is_dir() else PACKAGE.parent
GENERATED = ROOT / "generated"
CSRC = ROOT / "csrc"
PREBUILT = PACKAGE / "prebuilt"


def cache_dir() -> Path:
    if chosen := os.environ.get("JG_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "justgoal_kernels"


@contextlib.contextmanager
def writing(path: Path, failure: type[WriteError] = WriteError) -> Iterator[None]:
    """Names `path` in the block's errors: those of a full disk name no file, and others name a temporary one."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        cause = error.strerror or str(error)
        if error.errno in (errno.EROFS, errno.EACCES) and path.is_relative_to(GENERATED):
            cause += "; keep your kernels in a tree of your own, with --tree DIR and JG_KERNEL_PATH=DIR"
        raise failure(error.errno, cause, str(path)) from error


def make_folder(path: Path) -> None:
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part, also after a power cut."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path, busy: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds the exclusive lock for `path`, which is a hidden file beside it. A killed holder releases it.

    `busy` is called before waiting for another holder, and may raise instead.
    """
    import filelock  # it loads asyncio, and a process with a warm cache takes no lock

    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    with writing(path, LockError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = lock.acquire(timeout=0)
        except filelock.Timeout:
            busy()
            held = lock.acquire()
    with held:
        yield


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: {error}") from error


def read_bytes(path: Path) -> bytes:
    with _reading(path):
        return path.read_bytes()


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark, and with any line ending."""
    with _reading(path):
        return path.read_text(encoding="utf-8-sig")


def record_text(record: Any) -> str:
    """JSON with one line per entry of the first two levels, so that diffs stay short."""

    def render(value: Any, depth: int) -> str:
        if depth == 2 or not isinstance(value, dict) or not value:
            return json.dumps(value, default=dataclasses.asdict)
        indent = "  " * depth
        lines = [f"{indent}  {json.dumps(key)}: {render(item, depth + 1)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    return render(record, 0) + "\n"


def write_record(path: Path, record: Any) -> None:
    write_atomically(path, record_text(record).encode())
