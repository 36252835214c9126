"""A goal's submissions to the gate, kept as a ledger in its folder."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from justgoal_kernels.runtime.fingerprint import digest

from . import evaluate, ledger, progress
from .forecast.triage import Triage
from .judge import Judge, Unjudged, snapshot
from .plan import Task
from .sandbox import MAX_OUTPUT

NAME = "verdicts.jsonl"


def verdicts_in(folder: Path) -> list[ledger.Record]:
    records = ledger.read(folder / NAME) if (folder / NAME).exists() else []
    return [record for record in records if record["kind"] == "verdict"]


def _stamped(task: Task, verdict: ledger.Record, additions: Mapping[str, Any]) -> ledger.Record:
    """The verdict as promotion needs it. Here a winner may not be slower in any case, even within the noise."""
    content = {key: value for key, value in verdict.items() if key not in ("format", "kind", "id")} | dict(additions)
    if (verdict["op"], verdict["arch"], verdict["classes"]) != (task.op, task.arch, [task.shape_class]):
        raise Unjudged("the gate gave a verdict on another goal")
    if verdict["status"] == "passed":
        slot, name = task.slots[verdict["spec"]], task.shape_class
        content["incumbents"] = {name: slot.holder} if slot.holder else {}
        if slot.rival:
            content["rivals"] = {name: slot.rival.hashes["source"]}
            if not all(case["us"] <= case.get("incumbent", 0) for case in verdict["times"].values()):
                content["wins"] = []
    return ledger.verdict_record(content)


@dataclass(frozen=True)
class Submissions:
    task: Task
    folder: Path
    judge: Judge
    triage: Triage | None = None

    def has_won(self) -> bool:
        return any(verdict.get("wins") for verdict in verdicts_in(self.folder))

    def _for_the_model(self, verdict: ledger.Record) -> str:
        reason = verdict.get("reason", "")
        for case in self.task.goal.op.cases:
            if case.kind != "timed" and reason.startswith((f"{case.name}: ", f"{case.name} for sm")):
                return evaluate.describe(verdict | {"reason": "a held-out case" + reason.removeprefix(case.name)})
        return evaluate.describe(verdict)

    def submit(self, workspace: Path, origin: Mapping[str, Any]) -> str:
        """Judges the candidates and returns what the model may know. The same files never get a second chance."""
        task, log = self.task, functools.partial(progress.show, self.task.name)
        try:
            files = snapshot(workspace)
            submission = digest(f"{name!r} {data.hex()}" for name, data in files.items())
            if not (verdicts := [each for each in verdicts_in(self.folder) if each["submission"] == submission]):
                rivals = {spec: slot.rival for spec, slot in task.slots.items() if slot.rival}
                ask = functools.partial(self.judge.evaluate, task.goal, files, rivals, self.folder / "gate", task.name)
                records = ask(self.triage.notes(ask({}))) if self.triage else ask()
                additions = {"origin": dict(origin), "submission": submission}
                verdicts = [_stamped(task, each, additions) for each in records if each["kind"] == "verdict"]
                ledger.append(self.folder / NAME, [*(each for each in records if each["kind"] == "source"), *verdicts])
                for verdict in verdicts:
                    log(evaluate.describe(verdict))
        except Unjudged as error:
            log(f"nothing was judged: {error}", None)
            return f"Nothing was judged: {error}"
        verdicts.sort(key=lambda verdict: verdict["status"] != "passed")
        text = "\n".join(map(self._for_the_model, verdicts))
        return text if len(text) <= MAX_OUTPUT else f"{text[:MAX_OUTPUT]}\n[the other verdicts are left out]"
