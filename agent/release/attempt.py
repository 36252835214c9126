"""One goal from start to end: a workspace, an author in a sandbox, and the gate. It changes no kernel tree."""

import contextlib
import dataclasses
import functools
import shlex
import sys
from pathlib import Path
from typing import Any, NamedTuple

from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.stored.files import PACKAGE, locked, read_text, write_atomically, writing

from ..admission.judge import Judge
from ..admission.submissions import Submissions, verdicts_in
from ..authoring.author import Author, Command
from ..authoring.budget import Budget, Limits
from ..authoring.loop import FINISHED, Loop
from ..authoring.model import Client, Model
from ..authoring.sandbox import Sandbox
from ..authoring.tools import Tools
from ..authoring.transcript import Transcript
from ..workspaces import public, workspace
from . import progress, runs
from .tasks import Task

_MAX_LOG = 2**22
_EXITED = "the command ended with exit code"


class Outcome(NamedTuple):
    verdicts: int
    abandoned: str | None  # the ending, if the author refused, failed or never answered, and handed in nothing
    unjudged: list[str]  # why submissions have no verdicts; resuming tries them again


def _shown_incumbents(task: Task) -> dict[str, Candidate]:
    incumbents = {spec: slot.incumbent for spec, slot in task.slots.items() if slot.incumbent and slot.start}
    return {} if task.from_scratch else incumbents


def _entry_point(incumbent: Candidate) -> str:
    return f"{incumbent.op}/{incumbent.arch}/{Path(incumbent.name).name}.py"


def _addendum(task: Task, author: Author, limits: Limits) -> str:
    """Facts about this run. Like the brief, it gives no advice."""
    budget = f"{limits.goal.seconds / 60:g} minutes"
    if isinstance(author.driver, Model):
        budget += f", {limits.goal.turns:.0f} turns or {limits.goal.tokens:,.0f} tokens"
    lines = [
        "You work alone, in this workspace. Here `jg-agent evaluate` knows only the timed cases. What is in "
        "`candidates/` at the end goes through the whole gate, and each direction is judged on its own.",
        f"The work stops after {budget}.",
    ]
    for spec, slot in task.slots.items():
        if slot.times:
            times = ", ".join(f"{each['us']:.1f} us on {case}" for case, each in slot.times.items())
            lines.append(f"The {spec} to beat takes {times}.")
        if incumbent := _shown_incumbents(task).get(spec):
            lines.append(f"The {spec} to beat is `start/{_entry_point(incumbent)}`.")
    if author.tools:
        lines.append(f"These programs are on your PATH: {', '.join(f'`{name}`' for name in author.tools)}.")
    notes = f"\n## Notes\n\n{author.notes}\n" if author.notes else ""
    return "\n## This run\n\n" + "\n\n".join(lines) + "\n" + notes


@dataclasses.dataclass(frozen=True)
class Attempt:
    task: Task
    run: Path
    author: Author
    judge: Judge
    limits: Limits
    tree: Path
    promotes: bool = True  # whether winners are to enter the tree

    @property
    def folder(self) -> Path:
        return self.run / "goals" / self.task.name

    def _prepare(self) -> str:
        """Returns the brief. Once a model has been in the workspace, links may lie there, and nothing is written."""
        folder, space = self.folder, self.folder / "workspace"
        if not (folder / "BRIEF.md").exists() or not (folder / "library").exists():
            public.write_library(folder / "library")
        if not (folder / "BRIEF.md").exists():
            workspace.create(space, self.task.goal, self.tree)
            for incumbent in _shown_incumbents(self.task).values():
                workspace.write_start(space, incumbent.source.named(_entry_point(incumbent)))
            launcher = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m justgoal_kernels.agent "$@"\n'
            for name, data in {"jg-agent": launcher.encode(), **self.author.tools}.items():
                write_atomically(folder / "bin" / name, data)
                (folder / "bin" / name).chmod(0o755)
            (folder / "home").mkdir(exist_ok=True)
            text = read_text(space / "BRIEF.md") + _addendum(self.task, self.author, self.limits)
            for path in (space, folder):
                write_atomically(path / "BRIEF.md", text.encode())
        return read_text(folder / "BRIEF.md")

    def _sandbox(self) -> Sandbox:
        folder, library = self.folder, self.folder / "library"
        return Sandbox(
            self.judge.sandboxed,
            folder / "home",
            library,
            writable=[folder / "workspace", library / PACKAGE.name / "generated"],
            readable=[library, folder / "bin", *self.author.mounts],
            hidden=[self.tree, self.run.parent],
            programs=[folder / "bin"],
        )

    def _origin(self, transcript: Transcript) -> dict[str, Any]:
        parents = [incumbent.name for incumbent in _shown_incumbents(self.task).values()]
        return {
            "driver": "loop" if isinstance(self.author.driver, Model) else "command",
            "model": ", ".join(transcript.models) or self.author.model,
            "parent": ", ".join(parents) or None,
            "given": ", ".join(self.author.machinery) or None,
            **self.task.goal.origin,
        }

    def _hand_to(self, command: Command, brief: str, budget: Budget) -> str:
        sandbox = dataclasses.replace(self._sandbox(), network=command.network, variables=command.variables)
        echo = progress.Echo(self.task.name)
        path = self.folder / "command.log"
        with path.open("ab", buffering=0) as log:

            def watch(chunk: bytes) -> None:
                with writing(path):
                    log.write(chunk[: max(_MAX_LOG - log.tell(), 0)])
                echo(chunk)
                budget.tick()

            line, seconds = ["bash", "-c", command.line], budget.left().seconds
            code, output = sandbox.run(line, self.folder / "workspace", seconds, brief.encode(), watch=watch)
        if code in (126, 127):
            cause = output.strip().rpartition("\n")[2]
            raise UsageError(
                f"--command could not start ({cause}); a program outside the system's folders needs --mount"
            )
        return f"reached {budget.reached()}" if code is None else f"{_EXITED} {code}"

    def __call__(self) -> Outcome | None:
        """Does what is left of the goal. Returns None if the run's limits leave no room to begin."""
        if not (self.run / runs.NAME).exists():
            raise UsageError(f"a worker cannot see {self.run}; put --work on a file system that all nodes share")
        log = functools.partial(progress.show, self.task.name)
        with locked(self.folder / "workspace"):  # a worker that Ray gave up on may still be alive
            transcript, budget = Transcript.open(self.folder), Budget(self.folder, self.limits)
            if not (self.folder / "BRIEF.md").exists() and budget.reached():
                return None
            brief, space, driver = self._prepare(), self.folder / "workspace", self.author.driver
            tree = self.tree if self.promotes else None
            submissions = Submissions(self.task, self.folder, self.judge, self.author.triage, tree)

            def submit() -> str:
                return submissions.submit(space, self._origin(transcript))

            if transcript.ending is None:
                try:
                    if isinstance(driver, Command):
                        transcript.ending = self._hand_to(driver, brief, budget)
                    else:
                        tools = Tools(self._sandbox(), space, budget, submit)
                        with contextlib.closing(Client(driver, budget, log)) as client:
                            loop = Loop(brief, client, tools, transcript, budget, submissions.has_won, log)
                            transcript.ending = loop.run()
                    transcript.save()
                finally:
                    budget.charge()
            log(transcript.ending, None)
            unjudged = submissions.finish(space, self._origin(transcript))
            verdicts = len(verdicts_in(self.folder))
            answered = isinstance(driver, Command) or transcript.replies
            orderly = answered and transcript.ending.startswith((FINISHED, "reached ", f"{_EXITED} 0"))
            return Outcome(verdicts, None if orderly or verdicts else transcript.ending, unjudged)
