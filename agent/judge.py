"""Runs the gate in a sandbox of its own, which has the held-out cases and shares no folder with the model's."""

import dataclasses
import json
import os
import stat
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.stages import require_gpu
from justgoal_kernels.runtime.cuda_backend import find_tool
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.files import CSRC, PACKAGE, ROOT, write_atomically
from justgoal_kernels.runtime.target import Target

from . import ledger, progress, sandbox, workspace

SECONDS = 1800  # for one submission, or one op's kernels
MAX_FILES, MAX_BYTES = 200, 2**20


class Unjudged(UsageError):
    """The gate gave no verdicts, for the reason given."""


def _read_plain(path: Path, limit: int) -> bytes:
    """Model-written code could write there, so a link or a pipe must not lead the reader elsewhere."""
    try:
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            handle = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        finally:
            os.close(folder)
        with open(handle, "rb") as file:
            if stat.S_ISREG(os.fstat(handle).st_mode) and len(data := file.read(limit + 1)) <= limit:
                return data
    except OSError:
        pass
    raise Unjudged(f"{path.parent.name}/{path.name} must be a plain file of at most {limit} bytes, and no link")


def snapshot(folder: Path) -> dict[str, bytes]:
    """The files in a workspace's candidates/."""
    paths = sorted(path for pattern in ("*.py", "*.cu") for path in (folder / "candidates").glob(pattern))
    if not any(path.suffix == ".py" for path in paths):
        raise Unjudged("candidates/ holds no .py file")
    if len(paths) > MAX_FILES:
        raise Unjudged(f"candidates/ holds {len(paths)} files, and the limit is {MAX_FILES}")
    return {path.name: _read_plain(path, MAX_BYTES) for path in paths}


@dataclasses.dataclass(frozen=True)
class Judge:
    sandboxed: bool

    def card(self) -> Target:
        """This machine's GPU. Whatever would fail every candidate fails here, before any work is paid for."""
        if self.sandboxed:
            sandbox.require()
        card = require_gpu()
        if find_tool("compute-sanitizer") is None:
            raise UsageError("the gate needs compute-sanitizer, which comes with the CUDA toolkit; set CUDA_HOME")
        return card

    def _command(self, folder: Path) -> list[str]:
        return [sys.executable, "-m", f"{__package__}.examine", str(folder)]

    def _start(self, folder: Path, home: Path, label: str) -> None:
        code = [PACKAGE, ROOT / "agent", CSRC]
        box = sandbox.Sandbox(self.sandboxed, home, PACKAGE.parent, writable=[folder], readable=code)
        status, output = box.run(self._command(folder), folder, SECONDS, watch=progress.Echo(label))
        if status is None:
            raise Unjudged(f"the gate was stopped after {SECONDS} s")
        if status != 0:
            raise Unjudged(f"the gate crashed, with exit code {status}: {output.strip()[-1500:]}")

    def _ask(self, request: dict[str, Any], folder: Path, home: Path, label: str) -> Any:
        home.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "request.json", json.dumps(request).encode())
        self._start(folder, home, label)
        answer = json.loads(_read_plain(folder / "answer.json", 2**28))
        if "error" in answer:
            raise Unjudged(answer["error"])
        return answer

    def verify(self, kernels: Sequence[Candidate], home: Path, job: str = "verify") -> dict[str, Any]:
        """The `machine`, and `trials` with each kernel's `failure` and `findings`.

        They come from the whole gate, or for the job "time" from the timed cases alone.
        """
        request = {"job": job, "kernels": list(map(dataclasses.asdict, kernels))}
        with tempfile.TemporaryDirectory(prefix="jg-judge-") as name:
            return dict(self._ask(request, Path(name), home, kernels[0].op))

    def evaluate(
        self, goal: workspace.Goal, files: Mapping[str, bytes], rivals: Mapping[str, Candidate], home: Path, label: str,
        forecasts: Mapping[str, Any] | None = None,
    ) -> list[ledger.Record]:  # fmt: skip
        """The sources and the verdicts. `rivals` are the kernels to time beside them, by spec.

        With `forecasts`, only the candidates that those choose are measured.
        """
        request = {"job": "evaluate", "rivals": {spec: dataclasses.asdict(each) for spec, each in rivals.items()}}
        with tempfile.TemporaryDirectory(prefix="jg-judge-") as name:
            workspace.write_goal(folder := Path(name), goal)  # the model may have edited its own
            for file, data in files.items():
                write_atomically(folder / "candidates" / file, data)
            return list(self._ask(request | {"forecasts": forecasts}, folder, home, label)["records"])
