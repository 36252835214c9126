"""The on-disk cache of compiled kernels, for both back ends.

An entry is one file, written by rename: a SHA-256 digest, then the deflated JSON header and cubin. An entry that does
not match its digest counts as absent. The lock only saves ranks from compiling the same kernel at once.
"""

import contextlib
import functools
import hashlib
import json
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import LockError
from ..stored.files import PREBUILT, cache_dir, locked, read_text, write_atomically
from ..stored.fingerprint import file_hash
from . import notice

FORMAT = 1


class Binary(NamedTuple):
    cubin: bytes
    header: dict[str, Any]


_unsaved: dict[str, Binary] = {}


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr((FORMAT, parts)).encode()).hexdigest()[:32]


def backend_hash(file: str) -> str:
    """For a back end's keys. It sets the compiler's options, so an edit of it must not find the old binaries."""
    return file_hash(".py", read_text(Path(file)))


def entry(key: str, root: Path | None = None) -> Path:
    return (root or cache_dir()) / "binaries" / key


@functools.lru_cache(maxsize=128)
def _read(path: str, *version: int) -> Binary | None:
    """Remembered while the file is the same, since each new sequence length asks for every binary again."""
    data = Path(path).read_bytes()
    if hashlib.sha256(data[32:]).digest() != data[:32]:
        return None
    header, _, cubin = zlib.decompress(data[32:]).partition(b"\n")
    return Binary(cubin, json.loads(header))


def load(key: str) -> Binary | None:
    for path in (entry(key, PREBUILT), entry(key)):
        with contextlib.suppress(OSError):
            status = path.stat()
            if binary := _read(str(path), status.st_ino, status.st_size, status.st_ctime_ns):
                return binary
    return _unsaved.get(key)


def store(key: str, binary: Binary) -> None:
    body = zlib.compress(json.dumps(binary.header).encode() + b"\n" + binary.cubin)
    try:
        write_atomically(entry(key), hashlib.sha256(body).digest() + body)
    except OSError as error:
        if not _unsaved:
            warnings.warn(
                f"cannot write the compile cache in {cache_dir()} ({error.strerror}), so every run compiles again; "
                "set JG_CACHE_DIR to a writable folder",
                stacklevel=2,
            )
        _unsaved[key] = binary


def fetch(key: str, build: Callable[[], Binary]) -> Binary:
    """The cached binary, built first if it is absent or damaged."""
    if binary := load(key):
        return binary
    notice.report_miss()  # before the lock, since a rank that waits for another's build pauses too
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(LockError):
            stack.enter_context(locked(cache_dir() / "locks" / key))
        if not (binary := load(key)):
            binary = build()
            store(key, binary)
    return binary
