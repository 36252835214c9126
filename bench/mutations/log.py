"""The JSON lines of a run, which the same command continues after an interruption."""

import json
import secrets
from pathlib import Path
from typing import Any, TypedDict

from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.stored import records
from justgoal_kernels.runtime.stored.files import read_text, write_atomically

FORMAT = 1
Record = dict[str, Any]


class _Line(TypedDict):
    type: str


class Log:
    """`run` is all that must stay the same. Without a `seed`, it is that of the file, or a fresh one."""

    def __init__(self, path: Path, run: Record, seed: int | None) -> None:
        text = read_text(path) if path.exists() else ""
        *lines, cut = text.split("\n")
        if cut and not lines:
            raise UsageError(f"{path} holds something else; remove it, or name another file")
        self._path = path
        self._records: list[Record] = [dict(records.parse(line, path, _Line, FORMAT)) for line in lines if line.strip()]
        before = self._records[0] if self._records else {}
        self.seed = seed or int(before.get("seed", 1 + secrets.randbelow(2**30)))
        run = {"type": "run", **run, "seed": self.seed}
        if before and (other := [key for key, value in run.items() if before.get(key) != value]):
            raise UsageError(f"{path} is of a run that differs in {', '.join(other)}; remove it, or name another file")
        write_atomically(path, text.removesuffix(cut).encode())
        if not before:
            self.write(run)

    def of_type(self, name: str) -> list[Record]:
        return [record for record in self._records if record["type"] == name]

    def write(self, record: Record) -> None:
        self._records.append(record)
        with self._path.open("a") as file:
            print(json.dumps({"format": FORMAT, **record}), file=file)
