"""The ledger: every verdict, losers too, as JSON lines that are only ever appended.

A `source` line holds a file's text once. A `verdict` line names its source and the constants that were put into it.
A `comparison` line holds a result of `jg-agent compare`.
"""

import json
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.files import locked, parse_record, read_text
from justgoal_kernels.runtime.fingerprint import digest
from justgoal_kernels.runtime.workload import checked_shape

from . import sweep

FORMAT = 1
NAME = "ledger.jsonl"
Record = dict[str, Any]
_KEYS = {
    "source": ("python", "cuda"),
    "verdict": ("name", "op", "spec", "arch", "classes", "source", "constants", "origin", "status"),
    "comparison": ("date", "model", "answered", "variant", "ratio", "interval"),
}


def _record(kind: str, content: Record) -> Record:
    return {"format": FORMAT, "kind": kind, "id": digest([json.dumps(content, sort_keys=True)]), **content}


def source_record(python: str, cuda: str | None) -> Record:
    return _record("source", {"python": python, "cuda": cuda})


def verdict_record(content: Record) -> Record:
    return _record("verdict", content)


def comparison_record(content: Record) -> Record:
    return _record("comparison", content)


def read(path: Path) -> list[Record]:
    """A line that a killed writer cut short is skipped, with a warning."""
    records = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        where = f"line {number} of {path}"
        try:
            record = parse_record(line, where, FORMAT, "kind", "id") if line.strip() else None
        except UsageError as error:
            if not (isinstance(error.__cause__, json.JSONDecodeError) and '{"format":'.startswith(line[:10])):
                raise
            warnings.warn(f"skipping {where}, which is cut short", stacklevel=2)
            continue
        if record:
            if missing := [key for key in _KEYS.get(record["kind"], ()) if key not in record]:
                raise UsageError(f"{where} lacks {', '.join(missing)}")
            records.append(record)
    return records


def append(path: Path, records: Iterable[Record]) -> None:
    """Adds the records that the ledger does not have yet."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab+") as file, locked(path):
        known = {record["id"] for record in read(path)}
        new = {record["id"]: record for record in records if record["id"] not in known}
        file.seek(max(file.seek(0, 2) - 1, 0))
        separator = b"" if file.read(1) in (b"", b"\n") else b"\n"
        lines = [json.dumps(record, separators=(",", ":")).encode() + b"\n" for record in new.values()]
        file.write(separator + b"".join(lines))
        file.flush()


def candidate_of(verdict: Record, records: Sequence[Record]) -> Candidate:
    source = next((record for record in records if record["id"] == verdict["source"]), None)
    if source is None:
        raise UsageError(f"the ledger lacks the source of {verdict['name']}")
    constants = {name: sweep.parse_option(f"{name}={text}")[1][0] for name, text in verdict["constants"].items()}
    shape = checked_shape(verdict["shape"]) if "shape" in verdict else None
    claim = (verdict["name"], verdict["op"], verdict["spec"], verdict["arch"], tuple(verdict["classes"]))
    return Candidate(*claim, sweep.apply(source["python"], constants), source["cuda"], verdict["origin"], shape)
