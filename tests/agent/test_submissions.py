"""No winner is lost: not to a killed gate, a cut ledger, a stray file or another run."""

import pytest
from justgoal_kernels.agent.admission import judge, submissions
from justgoal_kernels.agent.release import regenerate, run_options
from pretend import PretendGate, PretendJudge
from regeneration import (  # noqa: F401
    DONE,
    bench_fixture,
    command_that_writes,
    hands_in,
    hands_in_from_scratch,
    kernel,
    kernel_from_scratch,
    needs_sdk,
    write,
)
from scripted import call, reply

pytestmark = pytest.mark.slow
FAST = command_that_writes(kernel("SPEED = 3"))


def killed_at(monkeypatch, *numbers):
    """The gate dies in these judgements, counted from 1. Returns the list of all so far."""
    judgements = []

    class Killed(PretendJudge):
        def evaluate(self, *arguments):
            judgements.append(arguments)
            if len(judgements) in numbers:
                raise judge.GateFailed("the gate crashed, with exit code -9")
            return super().evaluate(*arguments)

    monkeypatch.setattr(run_options, "Judge", Killed)
    return judgements


def speed(bench):
    return bench.incumbent().path.read_text().split()[-1]


@needs_sdk
def test_a_submission_that_the_gate_dropped_is_judged_though_the_model_overwrote_it(bench, monkeypatch):
    killed_at(monkeypatch, 1)
    bench.server.script = [reply(write("SPEED = 3"), call("submit"), write("SPEED = 2"), call("submit")), DONE]
    assert bench.run() == 0
    assert speed(bench) == "3"


@needs_sdk
@pytest.mark.filterwarnings("ignore:.*cut short")
@pytest.mark.parametrize("cut", ["in the last line", "after a line", "to nothing"])
def test_a_cut_ledger_gets_its_verdicts_back_without_a_second_judgement(bench, monkeypatch, cut):
    def interrupt(attempt):
        raise KeyboardInterrupt

    judgements = killed_at(monkeypatch)
    bench.server.script = [
        reply(write("SPEED = 2"), call("submit"), write("SPEED = 3"), call("submit"), write("")),
        DONE,
    ]
    with monkeypatch.context() as patch:
        patch.setattr(regenerate, "_promote", interrupt)
        assert bench.run() == 130
    lines = (path := bench.goal() / submissions.NAME).read_bytes().splitlines(keepends=True)
    kept = {"in the last line": [*lines[:3], lines[3][:99]], "after a line": lines[:3], "to nothing": []}
    path.write_bytes(b"".join(kept[cut]))
    assert bench.run() == 0
    assert (speed(bench), len(judgements), len(bench.records("verdict"))) == ("3", 3, 3)


@pytest.mark.parametrize("reason", ["the process crashed, with exit code -9", "CUDA out of memory"])
@pytest.mark.parametrize("stage", ["verification", "judgement"])
def test_a_worker_that_was_killed_or_found_the_gpu_full_gets_another_try(bench, monkeypatch, reason, stage):
    admit, accidents = PretendGate.admit, [reason]

    def unlucky(gate, trials):
        if accidents and (stage == "verification" or trials[0].candidate.name == "forward"):
            for trial in trials:
                trial.failure = "parity", reason
            accidents.clear()
        admit(gate, trials)

    monkeypatch.setattr(PretendGate, "admit", unlucky)
    assert bench.run("--command", FAST) == 0
    assert not accidents and speed(bench) == "3" and "broken" not in bench.report()


def test_files_that_are_no_candidates_cost_the_others_nothing(bench, capsys):
    strays = {"forward_a": "SWEEP = 1", "forward_b": "A = 1\nSWEEP = {'A': [1e999]}"}
    commands = [command_that_writes(source, name) for name, source in (strays | {"unused": "A = 1"}).items()]
    assert bench.run("--command", "; ".join([*commands, "ln -s forward.py candidates/forward_c.py", FAST])) == 0
    output = capsys.readouterr().err
    assert speed(bench) == "3" and all(f"candidates/{name}.py" in output for name in [*strays, "forward_c"])


@pytest.mark.parametrize(("first", "second"), [(2, 4), (4, 2)])
def test_the_faster_of_two_runs_stays_whichever_promotes_first(bench, monkeypatch, first, second):
    promote = regenerate._promote

    def overtaken(attempt):
        monkeypatch.setattr(regenerate, "_promote", promote)
        assert bench.run("--command", command_that_writes(kernel(f"SPEED = {first}"))) == 0
        return promote(attempt)

    monkeypatch.setattr(regenerate, "_promote", overtaken)
    assert bench.run("--command", command_that_writes(kernel(f"SPEED = {second}"))) == 0
    assert speed(bench) == "4"


def test_a_command_that_fails_on_one_goal_fails_the_run(bench):
    assert bench.run("--command", f"grep -q narrow goal.json && exit 3; {FAST}", classes=("narrow", "medium")) == 1
    assert "rms_norm-narrow was given up: the command ended with exit code 3" in bench.report() and bench.incumbent()


def test_a_run_that_was_killed_before_its_first_file_resumes(bench):
    assert bench.run("--command", FAST) == 0
    (path,) = bench.work.glob("*/run.json")
    path.unlink()
    assert bench.run("--command", FAST) == 0
    assert list(bench.work.glob("*/run.json")) == [path]


@needs_sdk
def test_a_comparison_waits_for_every_verdict(bench, monkeypatch, capsys):
    bench.server.script = hands_in_from_scratch("SPEED = 2")
    killed_at(monkeypatch, 1, 2)
    arguments = ["--command", command_that_writes(kernel_from_scratch("SPEED = 3")), "--repeats", 2]
    assert bench.run(*arguments, command="compare") == 2
    assert "1 submissions have no verdict" in capsys.readouterr().err and bench.records("comparison") == []
    assert bench.run(*arguments, command="compare") == 0
    assert bench.records("comparison")[0]["ratio"] == pytest.approx(1.5**0.5)
