"""A run's folder. Its name follows from the command, which is how the same command finds it again."""

import contextlib
import fcntl
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import triton

from justgoal_kernels import __version__
from justgoal_kernels.gate import VERSION
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.files import parse_record, read_text, write_record
from justgoal_kernels.runtime.fingerprint import digest

FORMAT = 1
NAME = "run.json"


def versions() -> dict[str, str]:
    named = {"justgoal_kernels": __version__, "gate": VERSION, "torch": torch.__version__, "Triton": triton.__version__}
    return {name: str(value) for name, value in named.items()}


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder, self.goals, path = folder, folder / "goals", folder / NAME
        self.record: dict[str, Any] = {"format": FORMAT, "finished": False}
        if path.exists():
            self.record = parse_record(read_text(path), path, FORMAT, "finished")

    def save(self, **entries: Any) -> None:
        self.record |= entries
        write_record(self.folder / NAME, self.record)


@contextlib.contextmanager
def opened(work: Path, kind: str, identity: Mapping[str, Any], restart: bool) -> Iterator[Run]:
    """The unfinished run of this identity, or else a new one. Timings from other versions are no use, so they count."""
    stem = f"{kind}-{digest([json.dumps([identity, versions()], sort_keys=True)])[:8]}"
    work.mkdir(parents=True, exist_ok=True)
    with (work / f".{stem}.lock").open("a") as lock:
        numbers = [path.name.removeprefix(f"{stem}-") for path in work.glob(f"{stem}-*")]
        last = max(map(int, filter(str.isdecimal, numbers)), default=0)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"the same command is running already, in {work / f'{stem}-{last or 1}'}") from None
        if last and not restart and not (run := Run(work / f"{stem}-{last}")).record["finished"]:
            print(f"resuming {run.folder}", flush=True)
        else:
            (run := Run(work / f"{stem}-{last + 1}")).save(identity=identity, versions=versions())
            print(f"working in {run.folder}", flush=True)
        try:
            yield run
        finally:
            if not run.record["finished"]:
                print("the run is unfinished; the same command resumes it", flush=True)
