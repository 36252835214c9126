"""Release runs, with the gate's GPU stages replaced: the tasks, promotion, the report, and bad input."""

import io

import pytest
import torch
from justgoal_kernels.agent.admission import submissions
from justgoal_kernels.agent.cli import main
from justgoal_kernels.agent.release import run_options, tasks
from pretend import CARD, SandboxedJudge
from regeneration import DONE, IDLE, bench_fixture, command_that_writes, kernel, needs_sdk, write  # noqa: F401
from scripted import MODEL, call, reply
from support import ROOT, copy_kernels, python

import justgoal_kernels as jg
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.evidence import problems
from justgoal_kernels.runtime.dispatch import selection
from justgoal_kernels.runtime.stored.files import GENERATED, PACKAGE, write_record
from justgoal_kernels.runtime.stored.tree import read_kernel

pytestmark = pytest.mark.slow
FORWARD = "rms_norm/portable/forward"


def amend(path, **evidence):
    write_record(path.with_suffix(".json"), read_kernel(path).evidence | evidence)


@pytest.fixture
def release(bench, monkeypatch):
    """The scratch tree stands for the shipped one, and has the portable rms_norm kernels alone."""
    copy_kernels(bench.tree, "rms_norm", "portable")
    for module in ("release.tasks", "admission.promote"):
        monkeypatch.setattr(f"justgoal_kernels.agent.{module}.GENERATED", bench.tree)
    return bench


def files(tree):
    return {str(path.relative_to(tree)): path.read_bytes() for path in tree.glob("*/*/*") if path.is_file()}


@needs_sdk
def test_from_a_goal_to_a_selected_kernel(bench, monkeypatch, settings):
    monkeypatch.setattr(run_options, "Judge", SandboxedJudge)
    wrong = call("write_file", path="candidates/forward_wrong.py", content=kernel("SPEED = 9\nWRONG = True"))
    check = call("shell", command="jg-agent evaluate candidates/forward.py --compile-only")
    bench.server.script = [reply(write("SPEED = 2"), wrong, check), reply(call("submit")), DONE]
    assert bench.run() == 0
    *_, compiled, verdicts = bench.server.results()
    assert "compiled rms_norm/sm90/forward: " in compiled and "0 B spilled" in compiled
    assert "forward: wins medium" in verdicts
    assert "forward_wrong: parity: a held-out case: output has an error" in verdicts
    assert [verdict["status"] for verdict in bench.records("verdict")] == ["passed", "rejected"]
    assert bench.records("verdict")[1]["reason"].startswith("medium ")
    assert bench.incumbent().evidence["origin"]["model"] == MODEL
    assert "| forward | 32768x1024 | 100.0 | 50.0 | 2.00x | promoted sm90/forward |" in bench.report()
    assert problems(bench.tree) == []

    monkeypatch.setattr(selection, "target_of", lambda device: CARD)
    settings(JG_KERNEL_PATH=bench.tree)
    with jg.strict():
        chosen = [jg.explain(jg.rms_norm, torch.ones(8, width).bfloat16()).forward for width in (1024, 4096)]
    assert chosen == [str(bench.tree / "rms_norm/sm90/forward"), "rms_norm/sm90/forward"]


def test_a_new_architecture_starts_from_the_portable_kernels_and_must_beat_them(release):
    command = "cmp - BRIEF.md && for s in forward backward; do cp start/rms_norm/portable/$s.py candidates; done; "
    command += "echo 'SPEED = 1.5' >> candidates/forward.py; echo 'SPEED = 0.9' >> candidates/backward.py"
    assert release.run("--command", command, "--model", "their-model") == 0
    origin = release.incumbent().evidence["origin"]
    assert (origin["driver"], origin["model"]) == ("command", "their-model") and FORWARD in origin["parent"]
    assert [verdict["wins"] for verdict in release.records("verdict")] == [[], ["medium"]]
    assert main(["promote", "--tree", str(release.tree)]) == 0
    assert release.incumbent(spec="backward") is None
    assert "| backward | 32768x1024 | 100.0 | 100.0 | 1.00x | kept |" in release.report()
    assert "The forward to beat takes 100.0 us on 32768x1024." in (release.goal() / "BRIEF.md").read_text()


def test_a_kernel_in_a_users_tree_must_beat_the_shipped_one_that_it_would_hide(bench):
    assert bench.run("--command", command_that_writes(kernel("SPEED = 0.9")), arch="portable") == 0
    (verdict,) = bench.records("verdict")
    assert verdict["rivals"] == {"medium": read_kernel(GENERATED / "rms_norm/sm90/forward.py").hash}
    assert files(bench.tree) == {}


@pytest.mark.parametrize(("second", "wins"), [({"incumbent": 100}, ["wide"]), ({"incumbent": 99.9}, []), ({}, [])])
def test_no_case_may_get_slower_even_within_the_noise(second, wins):
    slots = {"forward": tasks.Slot(incumbent=Candidate.of(read_kernel(GENERATED / f"{FORWARD}.py")))}
    verdict = {"op": "rms_norm", "arch": "sm90", "classes": ["wide"], "spec": "forward", "status": "passed"}
    verdict |= {"wins": ["wide"], "times": {"a": {"us": 50, "incumbent": 100}, "b": {"us": 100, **second}}}
    assert submissions._stamped(tasks.Task("", "rms_norm", "sm90", "wide", slots), verdict, {})["wins"] == wins


def break_forward(tree):
    (path := tree / f"{FORWARD}.py").write_text(kernel("WRONG = True\nSPEED = 9"))
    amend(path, hashes=Candidate.of(read_kernel(path)).hashes)


def edit_forward(tree):
    (tree / f"{FORWARD}.py").write_text(kernel("MINE = 1"))


def delete_forward(tree):
    for path in tree.glob(f"{FORWARD}.*"):
        path.unlink()


@pytest.mark.parametrize(
    ("harm", "state"), [(break_forward, "broken"), (edit_forward, "stale"), (delete_forward, "missing")]
)
def test_what_is_broken_stale_or_missing_is_found_and_regenerated(release, harm, state):
    options = {"arch": "portable", "classes": ()}
    harm(release.tree)
    before = files(release.tree)
    assert release.run("--check", **options) == 1
    assert not (release.tree / "ledger.jsonl").exists()
    assert release.run("--command", "true", **options) == 1
    assert "Still wrong" in release.report() and files(release.tree) == before
    assert release.run("--command", command_that_writes(kernel("SPEED = 0.8")), **options) == 0
    assert f"| rms_norm-wide | {state} | 1 of 1 |" in release.report()
    assert release.run("--check", **options) == 0
    assert problems(release.tree) == []
    if old := before.get(f"{FORWARD}.py"):
        assert old.decode() in [source["python"] for source in release.records("source")]


def test_stale_evidence_is_refreshed_when_the_kernel_still_passes(release):
    amend(release.tree / f"{FORWARD}.py", gate=0)
    assert release.run("--check", arch="portable") == 1
    assert release.run("--command", "true", arch="portable") == IDLE
    assert "evidence refreshed: it passed version 0" in release.report()
    assert {case["class"] for case in release.incumbent(arch="portable").evidence["times"].values()} > {
        "medium",
        "wide",
    }
    assert problems(release.tree) == [] and release.run("--check", arch="portable") == 0


def test_check_fails_on_evidence_that_cannot_be_read(bench):
    assert bench.run("--command", command_that_writes(kernel("SPEED = 2"))) == bench.run("--check") == 0
    amend(bench.incumbent().path, hashes={})
    with pytest.warns(UserWarning, match="hashes lacks source"):
        assert bench.run("--check") == 1


def test_the_plan_puts_faults_first_and_then_the_biggest_gap(release, capsys, monkeypatch):
    for spec, classes in (
        ("forward", ["narrow", "medium", "wide"]),
        ("backward", ["narrow", "medium", "wide", "other"]),
    ):
        slowness = {"narrow": 80, "medium": 50, "wide": 120, "other": 10}
        times = {name: {"class": name, "us": us, "torch": 300, "compile": 100} for name, us in slowness.items()}
        amend(release.tree / f"rms_norm/portable/{spec}.py", classes=classes, times=times)
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert main(["regenerate", "rms_norm", "--dry-run", "--arch", "portable", "--tree", str(release.tree)]) == 0
    rows = [line.replace("|", "").split() for line in capsys.readouterr().out.splitlines()[4:]]
    assert rows == [
        ["rms_norm-other", "missing", "no", "forward", "kernel"],
        ["rms_norm-wide", "challenge", "1.2x"],
        ["rms_norm-narrow", "challenge", "0.8x"],
        ["rms_norm-medium", "challenge", "0.5x"],
    ]


def test_an_op_with_no_backward(bench):
    line = ["regenerate", "adamw", "--tree", bench.tree, "--work", bench.work, "--no-sandbox", "--command", "true"]
    assert main(list(map(str, line))) == IDLE
    assert "| adamw-" in bench.report() and "backward" not in bench.report()


def test_a_terminal_that_knows_only_ascii_does_not_end_the_run(bench, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert bench.run("--command", "echo 3 µs", "--model", "modèle") == IDLE
    terminal.flush()
    assert b"mod\\xe8le" in terminal.buffer.getvalue() and "modèle" in bench.report()


def test_the_model_cannot_change_its_goal(bench):
    command = "sed -i s/medium/wide/ goal.json; " + command_that_writes(kernel("SPEED = 2\nCLASSES = ['wide']"))
    assert bench.run("--command", command) == IDLE
    assert bench.records("verdict") == [] and files(bench.tree) == {}


def test_a_missing_key_gets_one_line_before_any_work(bench, monkeypatch, capsys):
    monkeypatch.setenv("ANTHROPIC_API_KEY", " ")
    assert main(["regenerate", "--tree", str(bench.tree), "--work", str(bench.work)]) == 2
    output = capsys.readouterr()
    assert output.out == "" and output.err.count("\n") == 1 and "ANTHROPIC_API_KEY is not set" in output.err
    assert list(bench.folder.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--class", "huge"], "unknown shape class 'huge'; these ops have narrow"),
        (["--base-url", "localhost:8080"], "must look like http://"),
        (["--base-url", "http://127.0.0.1:port"], "must look like http://"),
        (["--check"], "tree, which is not a folder"),
        (["--allow-network"], "are for --command"),
        (["--command", " "], "--command is empty"),
        (["--command", "no-such-agent"], "no-such-agent: command not found"),
        (["--command", "true", "--arch", "sm80"], "the GPU is Pretend H100 (sm90)"),
        (["--command", "true", "--pass-env", "UNSET_HERE"], "UNSET_HERE, which is not set"),
        (["--command", "true", "--pass-env", "A=b"], "takes only a name"),
        (["--command", "true", "--notes", "absent"], "cannot read absent"),
        (["--command", "true", "--tool", ROOT / "README.md"], "takes an executable file"),
        (["--command", "true", "--mount", PACKAGE.parent], "would show the model"),
        (["--command", "true", "--gpu-type", "H100"], "needs --executor ray"),
    ],
)
def test_bad_input_gets_one_line_with_the_cause(bench, capsys, arguments, words):
    assert bench.run(*arguments) == 2
    *_, line = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize("name", ["run.json", "goals/*/transcript.json", "goals/*/spent.json"])
def test_a_run_from_a_later_release_is_refused_and_restart_gets_past_it(bench, capsys, name):
    assert bench.run("--command", "true") == IDLE
    (run,), (path,) = bench.work.glob("*/run.json"), bench.work.glob(f"*/{name}")
    run.write_text(run.read_text().replace('"finished": true', '"finished": false'))
    path.write_text(later := path.read_text().replace('"format": 1', '"format": 2', 1))
    assert bench.run("--command", "true") == 2
    assert f"{path} has format 2" in capsys.readouterr().err
    assert bench.run("--command", "true", "--restart") == IDLE
    assert path.read_text() == later


def test_the_commands_load_without_the_extras():
    script = "import sys; sys.modules.update(anthropic=None, httpx2=None, ray=None)\n"
    script += "from justgoal_kernels.agent.cli import main\n"
    script += "main(['regenerate']); main(['regenerate', '--check', '--executor', 'ray'])"
    lines = python("-c", script, ANTHROPIC_API_KEY="unused").stderr.splitlines()
    assert "needs the `agent` extra" in lines[-2] and "needs the `ray` extra" in lines[-1]
