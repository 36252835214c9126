"""`jg-agent compare`: the goal alone against a variant, with the same model, goals and budget. Nothing is promoted."""

import collections
import contextlib
import dataclasses
import datetime
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from justgoal_kernels.console import log, table
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.stored.files import write_atomically

from ..admission import ledger
from ..admission.submissions import verdicts_in
from ..authoring import budget
from ..authoring.author import Author
from ..authoring.transcript import Transcript
from . import report, runs
from .attempt import Attempt
from .regenerate import Scope, Site
from .tasks import Slot, Task

ARMS = ("control", "variant")
# Student's t for a two-sided 95% interval, by degrees of freedom. Between two entries the larger value serves.
_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 9: 2.262, 14: 2.145, 19: 2.093, 29: 2.045}
Speeds = Mapping[str, Mapping[tuple[str, str], Sequence[float | None]]]  # by arm, then goal and spec, for each repeat


def _speed(folder: Path, spec: str) -> float | None:
    """That of the best kernel that passed, in multiples of torch's."""
    passed = [each for each in verdicts_in(folder) if each["status"] == "passed" and each["spec"] == spec]
    speeds = [statistics.geometric_mean(t["torch"] / t["us"] for t in each["times"].values()) for each in passed]
    return max(speeds, default=None)


def ratio_of(speeds: Speeds) -> tuple[float, float, float]:
    """The variant's speed over the control's, with its 95% interval, from the logarithm of each repeat's ratio.

    A failure counts as torch's speed, or as that of the slowest kernel that passed, so that failing never pays.
    """
    columns = []
    for key in speeds["control"]:
        control, variant = (speeds[arm][key] for arm in ARMS)
        floor = min([1.0, *filter(None, [*control, *variant])])
        columns.append([math.log((b or floor) / (a or floor)) for a, b in zip(control, variant, strict=True)])
    repeats = list(map(statistics.fmean, zip(*columns, strict=True)))
    mean, t = statistics.fmean(repeats), _T[max(freedom for freedom in _T if freedom < len(repeats))]
    margin = t * statistics.stdev(repeats) / math.sqrt(len(repeats))
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def _arm_row(arm: str, folders: Sequence[Path]) -> list[str]:
    endings = collections.Counter(Transcript.open(folder).ending for folder in folders)
    return [arm, str(budget.total(folders)), "; ".join(f"{count}x {ending}" for ending, count in endings.items())]


def _text(record: ledger.Record, speeds: Speeds, arms: Sequence[Sequence[str]]) -> str:
    low, high = record["interval"]
    finding = "The variant wins: keep it." if low > 1 else "The variant loses." if high < 1 else "No gain is shown."
    rows = [
        [*key, *(" ".join("failed" if each is None else f"{each:.2f}" for each in speeds[arm][key]) for arm in ARMS)]
        for key in speeds["control"]
    ]
    sections = [
        f"# The goal alone against {', '.join(record['variant'])}",
        f"{record['gpu']}, {', '.join(record['answered'])}, {record['date']}. Each repeat's speed over torch's:",
        table(("Goal", "Spec", "Control", "Variant"), rows),
        table(("Arm", "Spent", "Endings"), arms),
        f"Variant / control: {record['ratio']:.3f}x, 95% interval {low:.3f} to {high:.3f}. {finding}",
    ]
    return "\n\n".join(sections) + "\n"


def compare(
    scope: Scope, site: Site, authors: Sequence[Author], limits: budget.Limits, repeats: int, restart: bool
) -> None:
    """`authors` are the control and the variant. Both start from scratch, with no kernel to beat."""
    card, tree = site.card(scope), scope.tree
    ledger.append(tree / ledger.NAME, [])
    authors = [site.executor.probe(each.checked) for each in authors]
    arch, by_arm = scope.arch_on(card), dict(zip(ARMS, authors, strict=True))
    identity = scope.identity | {"arch": arch, "gpu": card.name, "repeats": repeats, "limits": limits.goal}
    with runs.opened(site.work, "compare", identity | {arm: by_arm[arm].identity for arm in ARMS}, restart) as run:
        attempts: list[Attempt] = []
        folders: dict[tuple[str, str, str], list[Path]] = {}
        for repeat in range(repeats):
            for op, name in scope.chosen:
                goal = Task(
                    f"{op.name}-{name}", op.name, arch, name, dict.fromkeys(op.specs, Slot()), from_scratch=True
                )
                for arm in ARMS[:: -1 if repeat % 2 else 1]:  # so that drift in the server or the card hits both
                    task = dataclasses.replace(goal, name=f"{goal.name}-{arm}-{repeat + 1}")
                    attempts.append(Attempt(task, run.folder, by_arm[arm], site.judge, limits, tree, promotes=False))
                    for spec in op.specs:
                        folders.setdefault((arm, goal.name, spec), []).append(attempts[-1].folder)
        unjudged: list[str] = []
        with contextlib.closing(site.executor.map(attempts)) as results:
            for done, (_, outcome) in enumerate(results, 1):
                log.info("%d of %d attempts have ended", done, len(attempts))
                unjudged += outcome.unjudged
        if unjudged:  # they would count as failures of their arm
            raise UsageError(f"{len(unjudged)} submissions have no verdict: {unjudged[0]}")

        speeds: dict[str, dict[tuple[str, str], list[float | None]]] = {arm: {} for arm in ARMS}
        for (arm, name, spec), each in folders.items():
            speeds[arm][name, spec] = [_speed(folder, spec) for folder in each]
        if not any(any(each) for arm in ARMS for each in speeds[arm].values()):
            run.save(finished=True)
            raise UsageError(f"no kernel passed in either arm, so there is no ratio; see the attempts in {run.goals}")
        ratio, *interval = ratio_of(speeds)
        record = ledger.comparison_record(
            {
                "date": datetime.date.today().isoformat(),
                "model": authors[0].model,
                "answered": report.answered(each.folder for each in attempts) or [authors[0].model],
                "variant": authors[1].machinery,
                **{key: identity[key] for key in ("goals", "arch", "gpu", "repeats")},
                "limits": limits.goal._asdict(),
                "ratio": ratio,
                "interval": interval,
            }
        )
        arms = [_arm_row(arm, [each.folder for each in attempts if each.author is by_arm[arm]]) for arm in ARMS]
        write_atomically(run.folder / "report.md", (text := _text(record, speeds, arms)).encode())
        ledger.append(tree / ledger.NAME, [record])
        run.save(finished=True)
        print(f"\n{text}\nThis report is {run.folder / 'report.md'}")
