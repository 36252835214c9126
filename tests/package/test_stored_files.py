"""Every kind of stored file: those of 0.1.0 open whole, and a damaged or unwritable one is named with the cause."""

import dataclasses
import errno
import fcntl
import json
import os
import pickle
import re
import shutil
import warnings
from pathlib import Path

import pytest
from justgoal_kernels.agent.admission import ledger
from justgoal_kernels.agent.authoring import budget
from justgoal_kernels.agent.authoring.transcript import Transcript
from justgoal_kernels.agent.cli import main
from justgoal_kernels.agent.forecast.forecaster import read_recipe
from justgoal_kernels.agent.release import runs
from justgoal_kernels.agent.workspaces import workspace
from pretend import CARD
from support import ROOT

import justgoal_kernels as jg
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.runtime.dispatch import selection
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored import workload
from justgoal_kernels.runtime.stored.files import GENERATED, locked, write_atomically
from justgoal_kernels.runtime.stored.shapes import shape_of
from justgoal_kernels.runtime.stored.sources import Source
from justgoal_kernels.runtime.stored.tree import read_kernel

RELEASED = Path(__file__).parents[1] / "stored" / "0.1.0"


def verify_results(path):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(selection, "verified_path", lambda _: path)
        results = selection.verified.__wrapped__(CARD)
    if caught:
        raise UsageError(str(caught[0].message))
    return {"kernels": results}


def evidence(path):
    """Format 2 only adds to format 1, once `jg migrate` has given the kernel its files."""
    path.write_bytes(re.sub(rb'"format": ?1', b'"format":2', path.read_bytes()))
    return read_kernel(path.with_suffix(".py")).evidence


def goal(path):
    op, arch, classes, *_ = workspace.read_goal(path.parent)
    return {"op": op.name, "arch": arch, "classes": classes}


def forecaster(path):
    recipe, temperatures = read_recipe(path.parent)
    return recipe._asdict() | {"temperatures": temperatures}


def calls(path):
    found = [{"count": call.count, "backward": call.backward, **call.shape} for call in workload.read(path)]
    return {"calls": found}


READERS = {
    "evidence.json": evidence,
    "ledger.jsonl": ledger.read,
    "verdicts.jsonl": ledger.read,
    "workload.json": calls,
    "verified.json": verify_results,
    "goal.json": goal,
    "forecaster.json": forecaster,
    "run.json": lambda path: runs.Run(path.parent).record,
    "spent.json": lambda path: budget.spent_on(path.parent)._asdict(),
    "transcript.json": lambda path: {k: v for k, v in vars(Transcript.open(path.parent)).items() if k != "path"},
}


def holds(found, stored):
    """Whether all that was stored is there. A later release may add to it."""
    if isinstance(stored, dict):
        return all(key == "format" or (key in found and holds(found[key], value)) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}], ids=["as written", "on Windows"])
@pytest.mark.parametrize("name", READERS)
def test_a_file_of_the_first_release_opens_whole(name, saved, tmp_path):
    text = (RELEASED / name).read_text()
    (tmp_path / name).write_text(text, **saved)
    text = text.replace('"holder":', '"replaces":').replace('"rival":', '"incumbent":')  # a run's slots, as read
    stored = list(map(json.loads, text.splitlines())) if name.endswith("l") else json.loads(text)
    assert holds(json.loads(json.dumps(READERS[name](tmp_path / name), default=dataclasses.asdict)), stored)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"format":1,"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
        (b'{"format":1,"a":' + b"9" * 5000 + b"}", "an integer of 5,000 digits"),
        (b'{"format":1,"a":1,"a":2}', "'a' appears twice"),
        (b'{"format":1,"a":"\xe9"}', "can't decode byte 0xe9"),
        (b"[]", "should hold a JSON object"),
    ],
    ids=["deep", "long integer", "repeated key", "Latin-1", "list"],
)
@pytest.mark.parametrize("name", READERS)
def test_unreadable_json_is_named(name, data, cause, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        READERS[name](tmp_path / name)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("evidence.json", {"hashes": {}}, "hashes lacks source"),
        ("evidence.json", {"classes": None}, "classes should be a list, not null"),
        ("evidence.json", {"classes": []}, "classes should be non-empty"),
        ("evidence.json", {"spec": "sideways"}, 'spec should be one of "forward", "backward"'),
        ("evidence.json", {"machine": "H100"}, "machine should be an object"),
        ("evidence.json", {"times": {"a": {"class": "wide", "us": 1, "torch": 0}}}, "times.a.torch should be positive"),
        ("evidence.json", {"shape": {"op": "glu", "inputs": {}, "gradients": []}}, "inputs lacks gate"),
        ("ledger.jsonl", {"times": {}}, "times should be non-empty"),
        ("ledger.jsonl", {"machine": None}, "machine should be an object"),
        ("ledger.jsonl", {"constants": {"A": "1 +"}}, "constants.A should be a Python literal"),
        ("ledger.jsonl", {"status": "rejected"}, "lacks stage, reason"),
        ("ledger.jsonl", {"kind": "source", "python": "def (", "cuda": None}, "changed after it was recorded"),
        ("verified.json", {"kernels": {"a": 1}}, "kernels.a should be an object"),
        ("goal.json", {"arch": ["sm90"]}, "arch should be text, not a list"),
        ("run.json", {"tasks": {"a": {"name": "a"}}}, "tasks.a lacks op"),
        ("spent.json", {"tokens": float("nan")}, "tokens should be a number, not NaN"),
        ("transcript.json", {"messages": [{"role": "user", "content": [{}]}]}, "should be a content block"),
    ],
)
def test_a_wrong_entry_is_named(name, changes, cause, tmp_path):
    text = (RELEASED / name).read_text()
    record = json.loads(text.splitlines()[-1] if name.endswith("l") else text)
    (tmp_path / name).write_text(json.dumps(record | changes))
    with pytest.raises(UsageError, match=f"{name}: .*{cause}"):
        READERS[name](tmp_path / name)


@pytest.mark.parametrize(
    ("op", "option", "value"),
    [
        *((op, "activation", 99) for op in ("glu", "gated_mlp", "moe")),
        *((op, "reduction", 3) for op in ("cross_entropy", "linear_cross_entropy")),
        *((op, "softcap", -1) for op in ("cross_entropy", "token_logprobs", "attention")),
        ("token_logprobs", "temperature", 0),
        ("attention", "left", -2),
        ("moe", "limit", 0),
        ("muon", "adjustment", -1),
        ("muon", "iterations", 10**9),
        ("rms_norm", "eps", float("inf")),
    ],
)
def test_a_workload_takes_only_options_that_a_call_can_have(op, option, value, tmp_path):
    shape = shape_of(OPS[op], Sample(op, "forward", OPS[op].cases[0], 0).inputs("meta"), [])
    workload.write(path := tmp_path / "workload.json", [workload.Call(shape, 1)])
    assert workload.read(path)[0].shape == shape
    shape["inputs"][option] = value
    workload.write(path, [workload.Call(shape, 1)])
    with pytest.raises(UsageError, match=rf"workload\.json, call 1: inputs\.{option} should be"):
        workload.read(path)


@pytest.mark.parametrize("tail", [b'{"format":1,"kind":"ver\0\0\0', b"\0" * 99, b'{"f'])
def test_a_ledger_cut_by_a_power_failure_keeps_its_whole_lines(tail, tmp_path):
    (path := tmp_path / ledger.NAME).write_bytes((RELEASED / ledger.NAME).read_bytes() + tail)
    with pytest.warns(UserWarning, match="line 3 .* cut short"):
        ledger.append(path, [added := ledger.source_records(Source("A = 1", None, {}))[0]])
        assert ledger.read(path) == [*ledger.read(RELEASED / ledger.NAME), added]


def test_ledgers_from_windows_may_be_concatenated(tmp_path):
    (path := tmp_path / ledger.NAME).write_bytes(2 * (b"\xef\xbb\xbf" + (RELEASED / ledger.NAME).read_bytes()))
    assert ledger.read(path) == 2 * ledger.read(RELEASED / ledger.NAME)


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_full_disk_names_the_file_and_keeps_what_was_there(tmp_path, monkeypatch):
    (path := tmp_path / ledger.NAME).write_bytes(before := (RELEASED / ledger.NAME).read_bytes())
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    for write in (lambda: write_atomically(path, b"new"), lambda: ledger.append(path, [])):
        with pytest.raises(UsageError, match=f"^cannot write {path}: No space left on device$"):
            write()
    assert path.read_bytes() == before and [each.name for each in tmp_path.glob("*[!k]")] == [path.name]


def test_a_read_only_install_names_the_file_and_the_way_out(monkeypatch, capsys):
    monkeypatch.setattr(Path, "mkdir", failing(errno.EROFS))
    assert main(["promote", str(RELEASED / ledger.NAME)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"cannot write {GENERATED / ledger.NAME}: Read-only file system" in line and "--tree DIR" in line


def test_nothing_is_written_without_its_lock(tmp_path, monkeypatch):
    path = Path(shutil.copy(RELEASED / ledger.NAME, tmp_path))
    with locked(path):
        pass
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    with pytest.raises(UsageError, match=f"cannot lock {path}: No locks available"):
        ledger.append(path, [ledger.source_records(Source("A = 1", None, {}))[0]])
    assert path.read_bytes() == (RELEASED / ledger.NAME).read_bytes()


def test_a_pickle_of_the_release_finds_the_functions_that_a_model_holds():
    functions = pickle.loads((ROOT / "tests/stored/0.1.0/functions.pickle").read_bytes())
    assert "swiglu" in functions and functions == {name: getattr(jg, name) for name in functions}
