"""`jg-agent regenerate`: verifies what is there, works through the tasks, promotes each goal's winners, and reports."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from justgoal_kernels.gate.evidence import problems
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.plans.target import TARGETS, Target, current_target
from justgoal_kernels.runtime.specs.definition import Op
from justgoal_kernels.runtime.stored.files import make_folder, write_atomically
from justgoal_kernels.runtime.stored.sources import read_source
from justgoal_kernels.runtime.stored.tree import Kernel, locked_tree, require_migrated
from justgoal_kernels.runtime.stored.workload import Call

from ..admission import ledger, promote, submissions
from ..admission.judge import Judge
from ..authoring.author import Author
from ..authoring.budget import Limits
from . import progress, report, runs, specialise, survey
from .attempt import Attempt, Outcome
from .executors import Executor
from .tasks import Standing, Task, tasks_for


@dataclasses.dataclass(frozen=True)
class Scope:
    """What a run is about."""

    chosen: Sequence[tuple[Op, str]]  # ops with shape classes
    arch: str | None  # None for the card's
    tree: Path
    calls: Sequence[Call] = ()  # of a workload, whose shapes are then the goals
    top: int = 0  # how many of them
    from_scratch: bool = False

    def arch_on(self, card: Target | None) -> str:
        return self.arch or (card.arch if card and card.arch in TARGETS else "portable")

    @property
    def identity(self) -> dict[str, object]:
        workload = {"workload": list(map(dataclasses.asdict, self.calls)), "top": self.top} if self.calls else {}
        start = {"from_scratch": True} if self.from_scratch else {}
        return {"goals": [f"{op.name} {name}" for op, name in self.chosen], "tree": str(self.tree)} | workload | start


@dataclasses.dataclass(frozen=True)
class Site:
    """Where it runs."""

    executor: Executor
    judge: Judge
    work: Path

    def card(self, scope: Scope) -> Target:
        card: Target = self.executor.probe(self.judge.card)
        if scope.arch_on(card) not in ("portable", card.arch):
            raise UsageError(f"--arch is {scope.arch}, but the GPU is {card.name} ({card.arch})")
        return card


def dry_run(scope: Scope) -> None:
    require_migrated(scope.tree)
    arch = scope.arch_on(card := current_target())
    card_arch = card.arch if card and arch == "portable" else arch
    if scope.calls:
        goals = specialise.estimated(scope.calls, scope.tree, arch, card_arch)
        print(f"The goals for {arch}, from FLOP and byte counts. A run times the {len(goals)} shapes first.\n")
        print(report.task_table(specialise.tasks(goals, scope.top)))
        return
    standings = survey.on_record(scope.tree, arch, card_arch, scope.chosen)
    print(f"The goals for {arch}, from the evidence on record. A run verifies the kernels first.\n")
    print(report.task_table(tasks_for(scope.tree, arch, scope.chosen, standings)))


def _verify(scope: Scope, site: Site, card: Target, refresh: bool) -> dict[Kernel, Standing]:
    standings = survey.on_record(scope.tree, scope.arch_on(card), card.arch, scope.chosen)
    make_folder(site.work)
    with tempfile.TemporaryDirectory(prefix=".verify-", dir=site.work) as home:
        return survey.verified(
            standings, scope.chosen, site.judge, site.executor, Path(home), scope.tree if refresh else None
        )


def _uncovered(tasks: Sequence[Task]) -> list[str]:
    return [f"{t.name} has no working {spec} kernel" for t in tasks for spec, s in t.slots.items() if not s.incumbent]


def _unreadable(scope: Scope, arch: str, standings: Mapping[Kernel, Standing]) -> list[str]:
    """The faults of files that have no standing, such as a kernel whose evidence cannot be read."""
    ops = tuple(f"{op.name}/{arch}/" for op, _ in scope.chosen)
    known = tuple(f"{k.name}:" for k in standings if k.tree == scope.tree)
    return [line for line in problems(scope.tree) if line.startswith(ops) and not line.startswith(known)]


def check(scope: Scope, site: Site) -> bool:
    """Whether every kernel passes with fresh evidence, and every class has one. It changes nothing."""
    if not scope.tree.is_dir():
        raise UsageError(f"--tree names {scope.tree}, which is not a folder")
    card = site.card(scope)
    standings = _verify(scope, site, card, refresh=False)
    print(report.kernel_table([(kernel.label, each.state, each.reason) for kernel, each in standings.items()]))
    arch = scope.arch_on(card)
    gaps = _unreadable(scope, arch, standings) + _uncovered(tasks_for(scope.tree, arch, scope.chosen, standings))
    for line in gaps:
        print(line)
    return not gaps and all(each.state == "ok" for each in standings.values())


def _plan_workload(scope: Scope, site: Site, card: Target, run: runs.Run) -> None:
    goals = specialise.estimated(scope.calls, scope.tree, scope.arch_on(card), card.arch)
    with tempfile.TemporaryDirectory(prefix=".verify-", dir=site.work) as home:
        tasks = specialise.tasks(specialise.measured(goals, site.judge, site.executor, Path(home)), scope.top)
    run.save(kernels={}, tasks={task.name: task for task in tasks})


def _make_plan(scope: Scope, site: Site, card: Target, run: runs.Run) -> None:
    standings = _verify(scope, site, card, refresh=True)
    for kernel, standing in standings.items():
        if not standing.runs:  # it may be replaced, and an edit of it is on no record yet
            with contextlib.suppress(UsageError):
                ledger.append(scope.tree / ledger.NAME, ledger.source_records(read_source(kernel.path)))
    tasks = tasks_for(scope.tree, scope.arch_on(card), scope.chosen, standings)
    run.save(
        kernels={kernel.label: (each.state, each.reason, kernel.hash) for kernel, each in standings.items()},
        tasks={task.name: task for task in tasks},
    )


def _unmended(scope: Scope, card: Target, run: runs.Run) -> list[str]:
    """What is still wrong with the tree."""
    if scope.calls:
        return problems(scope.tree)
    arch, found = scope.arch_on(card), []
    standings = survey.on_record(scope.tree, arch, card.arch, scope.chosen)
    for kernel, standing in standings.items():
        state, reason, source = run.record["kernels"].get(kernel.label, ("ok", "", None))
        if standing.runs and state == "broken" and kernel.has_hash(source):
            standings[kernel] = standing = Standing(state, reason, {}, runs=False)
        if standing.state != "ok" and kernel.tree == scope.tree:
            found.append(f"{kernel.label} is {standing.state}: {standing.reason}")
    return (
        found + _unreadable(scope, arch, standings) + _uncovered(tasks_for(scope.tree, arch, scope.chosen, standings))
    )


def _promote(attempt: Attempt) -> list[str]:
    """Returns why any of its winners was left out."""
    if not (path := attempt.folder / submissions.NAME).exists():
        return []
    promotion = promote.promote(attempt.tree, [path])
    for line in promotion.lines:
        progress.show(attempt.task.name, line, None)
    return promotion.skipped


def _work(attempts: Sequence[Attempt], executor: Executor) -> tuple[list[str], bool]:
    """Returns what went wrong, and whether nothing is left for a resumed run."""
    outcomes: dict[int, Outcome | None] = {}
    faults = []
    try:
        with contextlib.closing(executor.map(attempts)) as results:
            for index, outcome in results:
                outcomes[index] = outcome
                faults += _promote(attempts[index])
    except UsageError:  # after a spend cap, say, this run may never be resumed
        for index, attempt in enumerate(attempts):
            if index not in outcomes:
                with contextlib.suppress(UsageError):
                    _promote(attempt)
        raise
    begun = {attempts[index].task.name: outcome for index, outcome in outcomes.items() if outcome}
    unjudged = [
        f"{name} has candidates with no verdict: {why}" for name, each in begun.items() for why in each.unjudged
    ]
    faults += [*unjudged, *(f"{name} was given up: {each.abandoned}" for name, each in begun.items() if each.abandoned)]
    if left := len(attempts) - len(begun):
        faults.append(f"{left} goals were not begun, since the run reached a limit")
    if not any(each.verdicts for each in begun.values()):
        faults.append("no candidate was judged in the whole run")
    return faults, not (left or unjudged)


def regenerate(scope: Scope, site: Site, author: Author, limits: Limits, restart: bool) -> bool:
    """Whether every goal was worked on and judged, and the tree is now sound."""
    card, tree = site.card(scope), scope.tree
    author = site.executor.probe(author.checked)
    ledger.append(tree / ledger.NAME, [])  # a tree that cannot be written should fail before the work
    with locked_tree(tree):
        require_migrated(tree)
    identity = scope.identity | author.identity | {"arch": scope.arch_on(card), "gpu": card.name}
    with runs.opened(site.work, "regenerate", identity, restart) as run:
        if "tasks" not in run.record:
            (_plan_workload if scope.calls else _make_plan)(scope, site, card, run)
        tasks = [dataclasses.replace(task, from_scratch=scope.from_scratch) for task in run.record["tasks"].values()]
        print(report.task_table(tasks), flush=True)
        attempts = [Attempt(task, run.folder, author, site.judge, limits, tree) for task in tasks]
        faults, finished = _work(attempts, site.executor)
        faults += _unmended(scope, card, run)
        text = report.release(run, tasks, tree, author, faults)
        write_atomically(run.folder / "report.md", text.encode(errors="backslashreplace"))
        print(f"\n{text}\nThis report is {run.folder / 'report.md'}")
        if scope.calls:
            print(f"Set JG_KERNEL_PATH={tree} to use the kernels that were promoted")
        run.save(finished=finished)
    return not faults
