"""The ledger: every verdict, losers too, as JSON lines that are only ever appended.

A `source` line holds an entry point's text, and names a `file` line for each other file that it reaches. A `verdict`
line names its source and the constants that were put into it. A `renewal` line names the source that took over a
kernel's evidence. A `rejudgement` line holds a kernel's result after an edit of the primitives or launch helpers, and
names their `file` lines. A `comparison` line holds a result of `jg-agent compare`. A `withdrawal` line names a passed
verdict whose kernel has proved wrong since.
"""

import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typing_extensions import NotRequired, TypedDict

from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.migration.sources import upgraded
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.stored.files import locked, read_text, writing
from justgoal_kernels.runtime.stored.fingerprint import digest
from justgoal_kernels.runtime.stored.records import NOT_EMPTY, NonNegative, Positive, Rule, check, parse
from justgoal_kernels.runtime.stored.shapes import Shape
from justgoal_kernels.runtime.stored.sources import Source
from justgoal_kernels.runtime.stored.tree import LEDGER, Behaviour, Classes, Hashes, Machine, Resources, Timing
from justgoal_kernels.runtime.stored.workload import checked_shape

from . import sweep

FORMAT = 1
NAME = LEDGER
Record = dict[str, Any]
Constants = dict[str, Annotated[str, Rule("a Python literal", sweep.is_literal)]]


class _Line(TypedDict):
    kind: str
    id: str


class _Source(TypedDict):
    python: str
    cuda: str | None
    files: NotRequired[dict[str, str]]  # the ids of `file` lines, by name. Release 0.1.0 wrote none.


class _File(TypedDict):
    text: str


class _Renewal(TypedDict):
    kernel: str
    admitted: str
    source: str
    hashes: Hashes


class _Rejudgement(TypedDict):
    kernel: str
    before: Hashes
    hashes: Hashes
    source: str
    library: dict[str, str]  # the ids of `file` lines, by name
    times: dict[str, Timing]
    failure: str | None


class _Withdrawal(TypedDict):
    verdict: str
    reason: str


class _Verdict(TypedDict):
    name: str
    op: str
    spec: str
    arch: str
    classes: Classes
    source: str
    constants: dict[str, str]
    origin: dict[str, str | None]
    status: Literal["rejected", "unrun", "compiled", "screened", "passed"]
    machine: NotRequired[Machine | None]
    shape: NotRequired[Shape]
    compiled: NotRequired[dict[str, Resources]]
    screen: NotRequired[dict[str, Positive]]
    seconds: NotRequired[NonNegative]


class _Rejected(TypedDict):
    stage: str
    reason: str


class _Screened(TypedDict):
    machine: Machine
    compiled: Any
    constants: Constants


class _Dependent(TypedDict):
    """Another kernel that a candidate changes, and what the gate found out about its new form."""

    before: str
    source: str
    gate: int
    hashes: Hashes
    times: dict[str, Timing]
    errors: dict[str, Any]
    sanitizer: dict[str, str]
    compiled: dict[str, Resources]
    behaviour: Behaviour


class _Passed(_Screened):
    gate: int
    hashes: Hashes
    times: Annotated[dict[str, Timing], NOT_EMPTY]
    errors: dict[str, Any]
    sanitizer: dict[str, str]
    wins: list[str]
    incumbents: dict[str, str]
    rivals: NotRequired[dict[str, str]]  # the incumbents that it had to beat, also those that it would only hide
    behaviour: NotRequired[Behaviour]
    dependents: NotRequired[dict[str, _Dependent]]


class _Comparison(TypedDict):
    date: str
    model: str | None
    answered: list[str]
    variant: list[str]
    ratio: Positive
    interval: tuple[NonNegative, NonNegative]


_BY_KIND = {
    "source": _Source,
    "file": _File,
    "renewal": _Renewal,
    "rejudgement": _Rejudgement,
    "verdict": _Verdict,
    "comparison": _Comparison,
    "withdrawal": _Withdrawal,
}
_BY_STATUS = {"rejected": _Rejected, "screened": _Screened, "passed": _Passed}  # what a verdict has besides


def _record(kind: str, content: Record) -> Record:
    return {"format": FORMAT, "kind": kind, "id": digest([json.dumps(content, sort_keys=True)]), **content}


def file_records(files: Mapping[str, str]) -> dict[str, Record]:
    return {name: _record("file", {"text": text}) for name, text in files.items()}


def source_records(source: Source) -> list[Record]:
    """The last one stands for the whole."""
    files = file_records(source.files)
    ids = {name: record["id"] for name, record in files.items()}
    return [*files.values(), _record("source", {"python": source.python, "cuda": source.cuda, "files": ids})]


def label(verdict: Record) -> str:
    return f"{verdict['op']}/{verdict['arch']}/{verdict['name']}"


def renewal_record(content: Record) -> Record:
    return _record("renewal", content)


def rejudgement_record(content: Record) -> Record:
    return _record("rejudgement", content)


def verdict_record(content: Record) -> Record:
    return _record("verdict", content)


def comparison_record(content: Record) -> Record:
    return _record("comparison", content)


def withdrawal_record(verdict: Record, reason: str) -> Record:
    return _record("withdrawal", {"verdict": verdict["id"], "reason": reason})


def _parse(line: str, where: str) -> Record:
    """The record stays as it was written, since its id is a hash of that."""
    record: Record = dict(parse(line, where, _Line, FORMAT))
    try:
        check(record, _BY_KIND.get(record["kind"], Any))
        content: Record = {key: record[key] for key in ("python", "cuda", "files", "text") if key in record}
        if record["kind"] in ("source", "file") and record["id"] != _record(record["kind"], content)["id"]:
            raise UsageError("the source was changed after it was recorded")
        if record["kind"] == "verdict":
            check(record, _BY_STATUS.get(record["status"], Any))
            if "shape" in record:
                checked_shape(record["shape"])
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return record


def read(path: Path) -> list[Record]:
    """A line that a killed writer cut short, or that a power cut left as zeros, is skipped with a warning."""
    records = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        where = f"line {number} of {path}"
        try:
            if line.strip():
                records.append(_parse(line.removeprefix("\ufeff"), where))  # `cat` leaves each file's byte-order mark
        except UsageError as error:
            begins_as_record = '{"format":'.startswith(line.partition("\0")[0][:10])
            if not (isinstance(error.__cause__, json.JSONDecodeError) and begins_as_record):
                raise
            warnings.warn(f"skipping {where}, which is cut short", stacklevel=2)
    return records


def append(path: Path, records: Iterable[Record]) -> None:
    """Adds the records that the ledger does not have yet."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
        with locked(path), path.open("ab+") as file:
            known = {record["id"] for record in read(path)}
            new = {record["id"]: record for record in records if record["id"] not in known}
            file.seek(max(file.seek(0, 2) - 1, 0))
            separator = b"" if file.read(1) in (b"", b"\n") else b"\n"
            lines = [json.dumps(record, separators=(",", ":")).encode() + b"\n" for record in new.values()]
            file.write(separator + b"".join(lines))
            file.flush()
            os.fsync(file.fileno())


def by_id(records: Iterable[Record]) -> dict[str, Record]:
    return {record["id"]: record for record in records if record["kind"] in ("source", "file")}


def source_of(id: str, texts: Mapping[str, Record], kernel: str) -> Source:
    """`texts` come from `by_id`. `kernel` is for the error."""
    record = texts.get(id, {})
    files = {name: texts.get(each, {}).get("text") for name, each in record.get("files", {}).items()}
    if "python" not in record or None in files.values():
        raise UsageError(f"the ledger lacks the source of {kernel}")
    if "files" not in record:
        return upgraded(record["python"], record["cuda"])
    return Source.resolve(record["python"], record["cuda"], files.get)


def candidate_of(verdict: Record, records: Sequence[Record]) -> Candidate:
    source = source_of(verdict["source"], by_id(records), verdict["name"])
    constants = {name: sweep.parse_option(f"{name}={text}")[1][0] for name, text in verdict["constants"].items()}
    shape = checked_shape(verdict["shape"]) if "shape" in verdict else None
    claim = (verdict["name"], verdict["op"], verdict["spec"], verdict["arch"], tuple(verdict["classes"]))
    return Candidate(*claim, sweep.apply(source.python, constants), source.cuda, verdict["origin"], shape, source.files)
