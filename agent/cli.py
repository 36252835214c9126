"""The `jg-agent` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from justgoal_kernels.cli import chosen_ops, positive, run_command
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.stored.files import GENERATED

from .admission import evaluate, ledger, promote, rejudge, renew, sweep
from .admission.overlay import Base
from .forecast import commands as forecast
from .release import run_options, specialise
from .workspaces import workspace


def _chosen_goal(options: argparse.Namespace) -> workspace.Goal:
    if not options.workload:
        if options.shape or not options.op:
            raise UsageError("--shape needs --workload" if options.shape else "name an op, or a --workload")
        return workspace.make_goal(options.op, options.arch, options.classes)
    if options.classes:
        raise UsageError("--class does not go with --workload; choose one of its shapes with --shape")
    calls = specialise.read_calls(options.workload, chosen_ops([options.op] if options.op else []))
    return specialise.choose(specialise.estimated(calls, GENERATED, options.arch, options.arch), options.shape).goal


def _goal(options: argparse.Namespace) -> None:
    goal = _chosen_goal(options)._replace(from_scratch=options.from_scratch)
    name = f"{goal.op.name}-{goal.classes[0]}" if goal.shape else goal.op.name
    folder = options.out or Path("workspaces") / f"{name}-{goal.arch}"
    workspace.create(folder, goal, options.tree)
    print(f"The brief is {folder / 'BRIEF.md'}; candidates go in {folder / 'candidates'}.")


def _evaluate(options: argparse.Namespace) -> int:
    origin = {"driver": "workspace", "model": options.model, "parent": options.parent, "given": options.given}
    origin |= {"fix": options.fix} if options.fix else {}
    base = Base.of(options.tree)
    variants = workspace.read_variants(options.paths, dict(map(sweep.parse_option, options.sweep)), origin, base)
    path = options.ledger or options.tree / ledger.NAME
    triage = forecast.chosen_triage(options)
    verdicts = evaluate.evaluate(
        variants, options.tree, path, options.depth, options.jobs, options.timeout, base, triage
    )
    for verdict in verdicts:
        print(evaluate.describe(verdict))
    print(f"{len(verdicts)} verdicts were added to {path}")
    wanted = {"compile": "compiled", "screen": "screened", "admit": "passed"}[options.depth]
    return int(not any(verdict["status"] == wanted for verdict in verdicts))


def _promote(options: argparse.Namespace) -> int:
    promotion = promote.promote(options.tree, options.ledgers)
    print("\n".join(promotion.lines))
    return int(bool(promotion.skipped) and not promotion.promoted)


def _withdraw(options: argparse.Namespace) -> None:
    for verdict in promote.withdraw(options.tree, options.ledgers, options.reason):
        print(f"withdrew {ledger.label(verdict)}")


def _renew(options: argparse.Namespace) -> int:
    return int(not renew.renew(options.tree, chosen_ops(options.ops), options.jobs))


def _rejudge(options: argparse.Namespace) -> int:
    return int(not rejudge.rejudge(options.before, chosen_ops(options.ops), options.jobs))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jg-agent", description="Has a model write kernels, and gates them.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    goal = commands.add_parser("goal", help="write a workspace with the brief for an op")
    goal.add_argument("op", nargs="?", metavar="OP")
    goal.add_argument("--arch", default="portable", help=f"one of {', '.join(workspace.ARCHS)}; default: portable")
    goal.add_argument("--class", dest="classes", action="append", metavar="NAME", help="a shape class; default: all")
    goal.add_argument("--workload", type=Path, metavar="FILE", help="what jg.record wrote; the goal is one shape of it")
    goal.add_argument("--shape", metavar="NAME", help="as `regenerate --dry-run` lists it; default: the costliest")
    goal.add_argument("--out", type=Path, metavar="DIR", help="default: workspaces/OP-ARCH")
    run_options.add_from_scratch(goal)
    goal.set_defaults(run=_goal)

    judge = commands.add_parser("evaluate", help="run candidates through the gate and record the verdicts")
    judge.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="workspaces, or candidates in them")
    judge.add_argument("--sweep", action="append", default=[], metavar="NAME=A,B", help="try each value of a constant")
    depth = judge.add_mutually_exclusive_group()
    depth.add_argument("--compile-only", dest="depth", action="store_const", const="compile", help="needs no GPU")
    depth.add_argument("--screen-only", dest="depth", action="store_const", const="screen", help="admit nothing")
    judge.add_argument("--ledger", type=Path, metavar="FILE", help="where verdicts go; default: the tree's ledger")
    judge.add_argument("--jobs", type=positive, help="parallel compilers; default: one per CPU")
    judge.add_argument("--timeout", type=positive, default=60, metavar="SECONDS", help="for each case on the GPU")
    judge.add_argument("--model", help="the model that wrote the candidates, for the record")
    judge.add_argument("--parent", help="the kernel that they derive from")
    judge.add_argument("--given", help="anything that their author was given beyond the brief")
    judge.add_argument("--fix", metavar="FAULT", help="what they mend that no case shows; no slower is then enough")
    forecast.add_options(judge)
    judge.set_defaults(run=_evaluate, depth="admit")

    admit = commands.add_parser("promote", help="install the winners of a ledger; needs no GPU")
    admit.add_argument("ledgers", nargs="*", type=Path, metavar="FILE", help="default: the tree's own ledger")
    admit.set_defaults(run=_promote)

    bar = commands.add_parser("withdraw", help="keep kernels that passed, and have proved wrong, from being promoted")
    bar.add_argument("ledgers", nargs="+", type=Path, metavar="FILE", help="holds their verdicts")
    bar.add_argument("--reason", required=True, help="the fault, for the record")
    bar.set_defaults(run=_withdraw)

    keep = commands.add_parser("renew", help="keep evidence through edits that change nothing that runs; needs no GPU")
    keep.add_argument("ops", nargs="*", metavar="OP", help="default: every op")
    keep.add_argument("--jobs", type=positive, help="parallel compilers; default: one per CPU")
    keep.set_defaults(run=_renew)

    again = commands.add_parser("rejudge", help="admit an edit of the primitives or the launch helpers, on a GPU")
    again.add_argument("ops", nargs="*", metavar="OP", help="default: every op")
    again.add_argument("--before", type=Path, required=True, metavar="DIR", help="a checkout without the edit")
    again.add_argument("--jobs", type=positive, help="parallel compilers; default: one per CPU")
    again.set_defaults(run=_rejudge)

    for command in (goal, judge, admit, bar, keep, *run_options.add_commands(commands)):
        command.add_argument("--tree", type=Path, default=GENERATED, metavar="DIR", help="default: the shipped kernels")
    forecast.add_commands(commands)
    return run_command(parser, argv)
