"""Runs plans under compute-sanitizer. As a program, this is the process that it watches."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from ..runtime.compilers.cuda_backend import find_tool
from ..runtime.plans.driver import Executable
from ..runtime.plans.plan import Plan, launches
from ..runtime.stored.files import PACKAGE
from . import Rejection
from .samples import Sample

TIMEOUT = 300


def check(tool: str, runs: Sequence[tuple[Plan, Sample]]) -> None:
    if (program := find_tool("compute-sanitizer")) is None:
        raise Rejection("compute-sanitizer was not found; it comes with the CUDA toolkit")
    if tool == "racecheck":  # it looks only at our kernels' shared memory, and can crash beside cuBLAS's
        runs = [(Plan(**{**plan, "steps": list(launches(plan))}), sample) for plan, sample in runs]
    command = [program, "--tool", tool, "--error-exitcode", "9", "--print-limit", "2", "--show-backtrace", "no"]
    command += ["--report-api-errors", "no"] if tool == "memcheck" else []
    for name in sorted({step["name"] for plan, _ in runs for step in launches(plan)}):
        command += ["--kernel-name", f"kne={name}"]
    # Without the caching allocator each tensor is an allocation of its own, whose bounds the sanitizer knows.
    path = os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": path}
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(runs))
        command += [sys.executable, "-m", __name__, file.name]
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        ) as process:
            try:
                output = process.communicate(timeout=TIMEOUT)[0].decode(errors="replace")
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise Rejection(f"{tool} timed out after {TIMEOUT} s") from None
    if process.returncode or "SUMMARY: 0 " not in output:
        raise Rejection(f"{tool}: {output.strip()[:1200]}")


def _run(path: str) -> None:
    for plan, sample in pickle.loads(Path(path).read_bytes()):
        spec, args = sample.definition[1], sample.inputs("cuda", exact=False)
        Executable(plan, torch.cuda.current_device()).run(spec.split(args)[0], spec.numbers(args))
        torch.cuda.synchronize()


if __name__ == "__main__":
    _run(sys.argv[1])
