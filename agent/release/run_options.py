"""The options of `jg-agent regenerate` and `jg-agent compare`."""

import argparse
import dataclasses
import math
import time
from pathlib import Path
from typing import Any

from justgoal_kernels.cli import chosen_ops, positive
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.stored.files import GENERATED, PACKAGE

from ..admission.judge import Judge
from ..authoring import author, model
from ..authoring.budget import Amount, Limits
from ..authoring.sandbox import bytecode_of
from ..forecast import commands as forecast
from ..workspaces import workspace
from . import compare, executors, regenerate, specialise
from .tasks import chosen_classes

TOP = 10  # goals of a workload


def _minutes(text: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _scope(options: argparse.Namespace) -> regenerate.Scope:
    chosen = chosen_classes(chosen_ops(options.ops), options.classes)
    return regenerate.Scope(chosen, options.arch, options.tree.expanduser().resolve())


def _workload_scope(options: argparse.Namespace) -> regenerate.Scope:
    tree = options.tree.expanduser().resolve()
    if options.check:
        raise UsageError("--check takes no --workload; to verify its kernels, set JG_KERNEL_PATH and run `jg verify`")
    if options.classes:
        raise UsageError("--class does not go with --workload, whose shapes are the classes")
    if tree == GENERATED and not options.dry_run:
        raise UsageError("--workload needs --out DIR: kernels for one shape belong in a tree of your own")
    calls = specialise.read_calls(options.workload, chosen_ops(options.ops))
    return regenerate.Scope((), options.arch, tree, calls, options.top or TOP)


def _site(options: argparse.Namespace) -> regenerate.Site:
    if options.gpu_type and options.executor != "ray":
        raise UsageError("--gpu-type needs --executor ray; on this machine, choose a GPU with CUDA_VISIBLE_DEVICES")
    work = options.work.expanduser().resolve()
    if work.is_relative_to(options.tree.expanduser().resolve()):
        raise UsageError(f"--work must lie outside the kernel tree, and {work} is in it")
    executor = executors.Ray(options.gpu_type) if options.executor == "ray" else executors.Local()
    return regenerate.Site(executor, Judge(not options.no_sandbox), work)


def _model(options: argparse.Namespace) -> model.Model:
    return model.configure(options.model or model.DEFAULT, options.base_url, options.effort, options.context)


def _mounts(options: argparse.Namespace) -> tuple[Path, ...]:
    mounts = tuple(path.expanduser().absolute() for path in options.mount)
    for path in mounts:
        if not path.exists():
            raise UsageError(f"--mount names {path}, which does not exist")
        for secret in (PACKAGE, GENERATED, options.tree.resolve(), options.work.resolve(), *bytecode_of([PACKAGE])):
            if secret.is_relative_to(path.resolve()) or path.resolve().is_relative_to(secret):
                raise UsageError(f"--mount {path} would show the model {secret}; name a narrower folder")
    return mounts


def _author(options: argparse.Namespace) -> author.Author:
    driver: model.Model | author.Command
    if options.command is None:
        if options.allow_network or options.pass_env:
            raise UsageError("--allow-network and --pass-env are for --command; the loop's own shell never gets either")
        driver = _model(options)
    elif not options.command.strip():
        raise UsageError("--command is empty")
    else:
        variables = author.read_variables(options.pass_env)
        driver = author.Command(options.command, options.model, options.allow_network, variables)
    given = author.read_notes(options.notes), author.read_tools(options.tool), _mounts(options)
    return author.Author(driver, *given, forecast.chosen_triage(options, refit=True))


def _amount(options: argparse.Namespace, scope: str) -> Amount:
    tokens, turns, minutes = (getattr(options, f"{scope}_{unit}") for unit in ("tokens", "turns", "minutes"))
    return Amount(tokens, turns, 60 * minutes)


def _regenerate(options: argparse.Namespace) -> int:
    if options.top and not options.workload:
        raise UsageError("--top needs --workload")
    scope = _workload_scope(options) if options.workload else _scope(options)
    scope = dataclasses.replace(scope, from_scratch=options.from_scratch)
    if options.dry_run:
        regenerate.dry_run(scope)
        return 0
    if options.check:
        return int(not regenerate.check(scope, _site(options)))
    writer, limits = _author(options), Limits(_amount(options, "goal"), _amount(options, "run"), time.time())
    return int(not regenerate.regenerate(scope, _site(options), writer, limits, options.restart))


def _compare(options: argparse.Namespace) -> None:
    scope, variant = _scope(options), _author(options)
    if not variant.machinery:
        raise UsageError("name the variant with --notes, --tool, --command or --forecaster")
    if options.repeats < 2:
        raise UsageError("an interval needs --repeats of 2 or more")
    authors = author.Author(_model(options), mounts=variant.mounts), variant
    compare.compare(scope, _site(options), authors, Limits(_amount(options, "goal")), options.repeats, options.restart)


def _add_limits(parser: argparse.ArgumentParser, scope: str, *defaults: float) -> None:
    add = parser.add_argument_group(f"limits for {'each goal' if scope == 'goal' else 'the run'}").add_argument
    for unit, kind, default in zip(
        ("tokens", "turns", "minutes"), (positive, positive, _minutes), defaults, strict=True
    ):
        shown = "none" if default == math.inf else f"{default:,}"
        add(f"--{scope}-{unit}", type=kind, default=default, metavar="N", help=f"default: {shown}")


def _add_shared(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"action": "append", "default": []}
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="default: every op")
    add("--class", dest="classes", metavar="NAME", help="a shape class; default: all", **many)
    add("--arch", choices=workspace.ARCHS, help="default: the GPU's")
    add("--work", type=Path, default=Path("workspaces"), metavar="DIR", help="where runs are kept; default: workspaces")
    add("--restart", action="store_true", help="begin a new run, and leave an unfinished one as it is")
    add("--executor", choices=("local", "ray"), default="local", help="default: local")
    add("--gpu-type", metavar="TYPE", help="Ray's name for the GPUs to use, such as H100")

    add = parser.add_argument_group("the model").add_argument
    add("--model", help=f"default: {model.DEFAULT}")
    add("--base-url", metavar="URL", help="another server that speaks the Messages API")
    add(
        "--effort",
        choices=model.EFFORTS,
        default="high",
        help="none turns thinking off, on a model that can; default: high",
    )
    add("--context", type=positive, default=200_000, metavar="TOKENS", help="the model's window; default: 200,000")

    add = parser.add_argument_group("beyond the goal").add_argument
    add("--notes", type=Path, metavar="FILE", help="text to add to the brief")
    add("--tool", type=Path, metavar="FILE", help="a program to put on the PATH and name in the brief", **many)
    add("--command", metavar="CMD", help="another coding agent; it runs in the workspace, with the brief on stdin")

    add = parser.add_argument_group("the sandbox").add_argument
    add("--mount", type=Path, metavar="PATH", help="also show this path, read-only", **many)
    add("--allow-network", action="store_true", help="give --command the network")
    add("--pass-env", metavar="NAME", help="give --command this variable, such as its key", **many)
    add("--no-sandbox", action="store_true", help="run model-written code with your own rights")
    forecast.add_options(parser)
    _add_limits(parser, "goal", 20_000_000, 200, 60)


def add_from_scratch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--from-scratch", action="store_true", help="show the model no generated code at all")


def add_commands(commands: Any) -> list[argparse.ArgumentParser]:
    release = commands.add_parser("regenerate", help="verify the kernels, and have a model mend and challenge them")
    mode = release.add_mutually_exclusive_group()
    mode.add_argument("--dry-run", action="store_true", help="list the goals; needs no GPU and no model")
    mode.add_argument("--check", action="store_true", help="only verify; needs no model, and changes nothing")
    add = release.add_argument_group("your own shapes").add_argument
    add("--workload", type=Path, metavar="FILE", help="what jg.record wrote; each shape becomes a goal")
    add("--out", dest="tree", type=Path, default=GENERATED, metavar="DIR", help="the tree to write, as --tree")
    add("--top", type=positive, metavar="N", help=f"the shapes that take most time; default: {TOP}")
    add_from_scratch(release)
    _add_shared(release)
    _add_limits(release, "run", math.inf, math.inf, math.inf)
    release.set_defaults(run=_regenerate)

    trial = commands.add_parser("compare", help="measure notes, a tool or a command against the goal alone")
    trial.add_argument("--repeats", type=positive, default=5, metavar="N", help="for each goal and arm; default: 5")
    _add_shared(trial)
    trial.set_defaults(run=_compare)
    return [release, trial]
