"""The gate as a program, which `judge.py` starts in a sandbox: it reads request.json and writes answer.json."""

import contextlib
import functools
import json
import sys
from pathlib import Path
from typing import Any

from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.stages import Gate, Trial, require_gpu
from justgoal_kernels.runtime.errors import UsageError

from . import evaluate, ledger, workspace
from .forecast.triage import follow


def _verify(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    trials = [Trial(Candidate(**each)) for each in request["kernels"]]
    with contextlib.closing(Gate(require_gpu(), log=lambda line: print(line, flush=True))) as gate:
        (gate.measure if request["job"] == "time" else gate.admit)(trials)
        machine = gate.machine()
    return {"machine": machine, "trials": [{"failure": each.failure, "findings": each.findings} for each in trials]}


def _evaluate(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    rivals = {spec: Candidate(**each) for spec, each in request["rivals"].items()}
    try:
        variants = workspace.read_variants([folder], {}, {})
    except UsageError as error:
        return {"error": str(error).replace(f"{folder}/", "")}
    path = folder / ledger.NAME
    pick = None if request["forecasts"] is None else functools.partial(follow, request["forecasts"])
    evaluate.evaluate(variants, lambda candidate, _: rivals.get(candidate.spec), path, "admit", None, 60, pick)
    return {"records": ledger.read(path)}


def main(folder: Path) -> None:
    request = json.loads((folder / "request.json").read_text())
    answer = {"verify": _verify, "time": _verify, "evaluate": _evaluate}[request["job"]](request, folder)
    (folder / "answer.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
