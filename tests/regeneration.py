"""What the tests of regeneration share."""

import contextlib
import importlib.util
import json
import os
import shlex
import time

import pytest
from justgoal_kernels.agent.admission import ledger
from justgoal_kernels.agent.authoring import model, sandbox
from justgoal_kernels.agent.cli import main
from justgoal_kernels.agent.release import run_options
from pretend import PretendJudge
from scripted import KEY, Server, call, in_turn, reply, text

from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.tree import read_tree


def _no_sandbox():
    try:
        sandbox.require()
    except UsageError as error:
        return str(error)
    return None


NO_SANDBOX = _no_sandbox()
needs_sandbox = pytest.mark.skipif(bool(NO_SANDBOX), reason=str(NO_SANDBOX))
needs_sdk = pytest.mark.skipif(not importlib.util.find_spec("anthropic"), reason="needs the `agent` extra")
DONE = reply(text("Done."))
IDLE = 1  # the exit code of a run in which no candidate was judged


def kernel(extra="", spec="forward"):
    """The source of a correct rms_norm kernel, with lines for the pretend gate."""
    return (GENERATED / f"rms_norm/portable/{spec}.py").read_text() + extra + "\n"


def write(extra, spec="forward"):
    return call("write_file", path=f"candidates/{spec}.py", content=kernel(extra, spec))


def hands_in(extra):
    """A model that, for any goal, writes this forward kernel, submits it and stops."""
    return in_turn(reply(write(extra), call("submit")), DONE)


def kernel_from_scratch(extra):
    """It uses no generated code. Only the pretend gate can pass it."""
    return f'"""Nothing."""\ndef supports(): ...\ndef launch(): ...\n{extra}\n'


def hands_in_from_scratch(extra):
    source = kernel_from_scratch(extra)
    return in_turn(reply(call("write_file", path="candidates/forward.py", content=source), call("submit")), DONE)


def command_that_writes(source, name="forward"):
    return f"printf %s {shlex.quote(source)} > candidates/{name}.py"


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return value


class Bench:
    """A scratch tree, a work folder and a scripted server, with the command line that ties them together."""

    def __init__(self, folder, server):
        self.folder, self.tree, self.work, self.server = folder, folder / "tree", folder / "work", server

    def run(self, *arguments, classes=("medium",), command="regenerate", arch="sm90"):
        line = [command, "rms_norm", "--arch", arch, "--tree", self.tree, "--work", self.work]
        line += ["--base-url", self.server.url, *(f"--class={name}" for name in classes)]
        return main(list(map(str, [*line, *["--no-sandbox"] * bool(NO_SANDBOX), *arguments])))

    def goal(self, name="rms_norm-medium"):
        (folder,) = self.work.glob(f"*/goals/{name}")
        return folder

    def read(self, file, name="rms_norm-medium"):
        return json.loads((self.goal(name) / file).read_text())

    def report(self):
        """The newest one, with single spaces."""
        return " ".join(
            max(self.work.glob("*/report.md"), key=lambda path: path.stat().st_mtime_ns).read_text().split()
        )

    def incumbent(self, shape_class="medium", spec="forward", arch="sm90"):
        found = [k for k in read_tree(self.tree, "rms_norm") if k.arch == arch and k.serves(spec, shape_class)]
        assert len(found) <= 1
        return found[0] if found else None

    def records(self, kind):
        return [record for record in ledger.read(self.tree / ledger.NAME) if record["kind"] == kind]


@contextlib.contextmanager
def workbench(folder, monkeypatch, judge=PretendJudge):
    for name in [name for name in os.environ if name.startswith("ANTHROPIC_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("JG_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr(model, "WAITS", (0,) * len(model.WAITS))
    monkeypatch.setattr(run_options, "Judge", judge)
    with Server() as server:
        try:
            yield Bench(folder, server)
        finally:
            server.shutdown()


@pytest.fixture(name="bench")
def bench_fixture(tmp_path, monkeypatch):
    with workbench(tmp_path, monkeypatch) as bench:
        yield bench
