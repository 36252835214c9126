"""Where the library's files are, and how to write one that other processes read."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import UsageError

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds generated/, csrc/ and agent/ inside the package; a checkout holds them beside it.
ROOT = PACKAGE if (PACKAGE / "csrc").is_dir() else PACKAGE.parent
GENERATED = ROOT / "generated"
CSRC = ROOT / "csrc"
PREBUILT = PACKAGE / "prebuilt"


def cache_dir() -> Path:
    if chosen := os.environ.get("JG_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "justgoal_kernels"


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds an exclusive lock on `path`, where the file system offers one. A killed holder releases it."""
    import fcntl

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
        yield


def read_text(path: Path) -> str:
    """Text as editors save it: UTF-8 or UTF-16, with or without a byte-order mark, with any line ending."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: {error}") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_record(text: str, where: object, version: int, *keys: str) -> Any:
    """A JSON object in the given format version, with the given keys."""
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(record, dict):
        raise UsageError(f"{where} should hold a JSON object")
    if record.get("format") != version:
        raise UsageError(f"{where} has format {record.get('format')!r}; this release reads format {version}")
    if missing := [key for key in keys if key not in record]:
        raise UsageError(f"{where} lacks {', '.join(missing)}")
    return record


def write_record(path: Path, record: Any) -> None:
    """Writes JSON with one line per entry of the first two levels, so that diffs stay short."""

    def render(value: Any, depth: int) -> str:
        if depth == 2 or not isinstance(value, dict) or not value:
            return json.dumps(value)
        indent = "  " * depth
        lines = [f"{indent}  {json.dumps(key)}: {render(item, depth + 1)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    write_atomically(path, (render(record, 0) + "\n").encode())
