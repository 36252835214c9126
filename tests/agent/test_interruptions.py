"""Ctrl-C, kill -9, and two runs at once. The runs are forks, which saves importing torch again."""

import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import threading

import pytest
from justgoal_kernels.agent.admission import ledger, promote, submissions
from regeneration import DONE, IDLE, bench_fixture, command_that_writes, kernel, needs_sdk, wait_for, write  # noqa: F401
from scripted import call, in_turn, reply

from justgoal_kernels.gate.evidence import problems
from justgoal_kernels.runtime.stored import swap
from justgoal_kernels.runtime.stored.tree import read_tree

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]


@pytest.fixture
def start():
    """Runs a function in a process of its own, whose exit code is its value."""
    processes = []

    def fork(function, **environment):
        def child():
            os.environ.update(environment)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            sys.exit(function())

        processes.append(multiprocessing.get_context("fork").Process(target=child))
        processes[-1].start()
        return processes[-1]

    yield fork
    for process in processes:
        process.kill()


def code_of(process):
    process.join(120)
    return process.exitcode


@needs_sdk
@pytest.mark.parametrize(("how", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_the_same_command_resumes(bench, start, capsys, how, code):
    import anthropic  # noqa: F401  (once, and not in each fork)

    slow = call("shell", command="echo ran >> count; sleep 20")
    bench.server.script = [reply(write("SPEED = 2")), DONE, DONE, reply(write("SPEED = 3"), slow, call("submit"))]
    run = start(lambda: bench.run(classes=("narrow", "medium")))
    wait_for(lambda: list(bench.work.glob("*/goals/*/workspace/count")))
    assert bench.run(classes=("narrow", "medium")) == 2
    assert "the same command is running already" in capsys.readouterr().err
    os.kill(run.pid, how)
    assert code_of(run) == code
    assert bench.incumbent("narrow") and not bench.incumbent("medium")

    bench.server.script = [reply(call("submit")), DONE]
    assert bench.run(classes=("narrow", "medium")) == 0
    wrote, *cut, verdict = bench.server.results()
    assert wrote.startswith("wrote") and ["interrupted" in each for each in cut] == [True, True] and "wins" in verdict
    assert (bench.goal() / "workspace/count").read_text() == "ran\n"
    assert (bench.read("spent.json")["turns"], len(bench.records("verdict"))) == (3, 2)
    assert bench.report().count("promoted") == 2 and problems(bench.tree) == []


@needs_sdk
def test_two_runs_at_once_leave_one_kernel_a_class_and_a_whole_ledger(bench, start):
    import anthropic  # noqa: F401

    together = threading.Barrier(2)

    def script(request):
        together.wait(120)
        return in_turn(reply(write(f"SPEED = {request['model']}"), call("submit")), DONE)(request)

    bench.server.script = script
    runs = [start(lambda n=n: bench.run("--model", n, classes=()), CUDA_VISIBLE_DEVICES=n) for n in "23"]
    assert list(map(code_of, runs)) == [0, 0]
    assert all(bench.incumbent(name) for name in ("narrow", "medium", "wide", "other"))
    assert all("SPEED = 3" in kernel.path.read_text() for kernel in read_tree(bench.tree, "rms_norm"))
    assert (len(bench.records("source")), len(bench.records("verdict"))) == (2, 8)
    assert problems(bench.tree) == []


def test_two_runs_take_turns_on_one_gpu(bench, start):
    command = f"mkdir {bench.folder}/busy && sleep 0.5 && rmdir {bench.folder}/busy && echo alone"
    runs = [start(lambda n=n: bench.run("--no-sandbox", "--command", command, "--model", n)) for n in "ab"]
    assert list(map(code_of, runs)) == [IDLE, IDLE]
    assert [path.read_text() for path in bench.work.glob("*/goals/*/command.log")] == ["alone\n"] * 2


@pytest.mark.parametrize("exchange", [True, False], ids=["local disk", "NFS"])
def test_a_promotion_killed_at_any_step_leaves_the_old_kernel_or_the_new(bench, start, monkeypatch, exchange):
    assert bench.run("--command", command_that_writes(kernel("SPEED = 2"))) == 0
    old, pristine = bench.incumbent().hash, shutil.copytree(bench.tree, bench.folder / "pristine")
    assert bench.run("--command", command_that_writes(kernel("SPEED = 3")), "--work", bench.folder / "second") == 0
    new, verdicts = bench.incumbent().hash, list(bench.folder.glob(f"second/*/goals/*/{submissions.NAME}"))
    if not exchange:
        monkeypatch.setattr(swap, "_exchange", lambda *_: False)

    def dies_at(step):
        steps = itertools.count()

        def hook(event, _):
            if event in ("os.rename", "os.remove", "os.rmdir", "shutil.copyfile") and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)
        promote.promote(bench.tree, verdicts)

    seen = set()
    for step in itertools.count():
        shutil.rmtree(bench.tree)
        shutil.copytree(pristine, bench.tree)
        if code_of(start(lambda step=step: dies_at(step))) == 0:
            break
        seen.add(bench.incumbent() and bench.incumbent().hash)
        assert problems(bench.tree) == []
        promote.promote(bench.tree, verdicts)
        assert bench.incumbent().hash == new
        assert sorted(os.listdir(bench.tree)) == [f".{ledger.NAME}.lock", "_shared", ledger.NAME, "rms_norm"]
    assert seen == {old, new} | (set() if exchange else {None})
