"""What model-written commands can and cannot reach. Every file and socket that they try is the test's own."""

import ast
import py_compile
import shutil
import sys

import pytest
from justgoal_kernels.agent.admission import judge
from justgoal_kernels.agent.authoring import sandbox
from justgoal_kernels.agent.release import run_options
from justgoal_kernels.agent.workspaces import public
from pretend import CARD, SandboxedJudge
from regeneration import DONE, IDLE, bench_fixture, command_that_writes, kernel, needs_sandbox, needs_sdk  # noqa: F401
from scripted import KEY, call, reply

from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.files import PACKAGE

pytestmark = pytest.mark.slow


def connects(bench):
    return f"(: <> /dev/tcp/127.0.0.1/{bench.server.server_port}) 2> /dev/null && echo connected || echo refused"


@needs_sandbox
@needs_sdk
def test_the_shell_has_its_workspace_and_little_else(bench):
    (private := bench.folder / "private.txt").write_text("private")
    commands = {
        connects(bench): "refused\n",
        "env | grep -c -e ANTHROPIC -e JG_; true": "0\n",
        "grep CapEff /proc/self/status": "CapEff:\t0000000000000000\n",
        f"ls -d {private} {bench.tree} {PACKAGE}/ops ../transcript.json 2> /dev/null; ls ..": (
            "bin\nhome\nlibrary\nworkspace\n"
        ),
        "touch ../library/justgoal_kernels/gate/new.py 2> /dev/null || echo refused": "refused\n",
        "ls -A ../library/justgoal_kernels/generated; echo kept > ~/file; echo *": (
            "BRIEF.md candidates goal.json include start\n"
        ),
        "cat ~/file": "kept\n",
    }
    calls = [call("shell", command=command) for command in commands]
    calls += [call("edit_file", path=str(private), old="private", new="changed")]
    calls += [call("shell", command=f"ln -s {private} candidates/forward.py"), call("submit")]
    bench.server.script = [reply(*calls), DONE, DONE]
    assert bench.run() == IDLE
    *results, edit, _, verdict = bench.server.results()
    assert results == list(commands.values())
    assert "No such file" in edit and private.read_text() == "private"
    assert "must be a plain file" in verdict and bench.records("source") == []


@needs_sandbox
def test_another_agent_gets_the_network_a_key_and_files_only_when_asked(bench):
    (theirs := bench.folder / "agent.txt").write_text("mounted\n")
    command = f"{connects(bench)}; echo ${{ANTHROPIC_API_KEY:-none}}; cat {theirs} 2> /dev/null"
    assert bench.run("--command", command) == IDLE
    assert (bench.goal() / "command.log").read_text() == "refused\nnone\n"
    opened = ["--allow-network", "--pass-env", "ANTHROPIC_API_KEY", "--mount", theirs]
    assert bench.run("--command", command, *opened, classes=["wide"]) == IDLE
    assert (bench.goal("rms_norm-wide") / "command.log").read_text() == f"connected\n{KEY}\nmounted\n"


@needs_sandbox
def test_what_is_hidden_stays_so_inside_a_shown_folder_and_under_its_other_name(tmp_path, monkeypatch):
    for name in ("libs/tree/kernel.py", "libs/libcuda.so", "home/file"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to(tmp_path / "libs")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "link"))
    box = sandbox.Sandbox(True, tmp_path / "home", tmp_path / "home", hidden=[tmp_path / "libs/tree"])
    result = box.run(["bash", "-c", "cd ..; find libs link -type f"], tmp_path / "home", 60)
    assert result == (0, "libs/libcuda.so\nlink/libcuda.so\n")


@pytest.mark.parametrize("program", [None, "echo 'bwrap: No permissions to create a namespace'; exit 1"])
def test_without_a_sandbox_nothing_runs(bench, monkeypatch, capsys, program):
    monkeypatch.setattr(run_options, "Judge", judge.Judge)
    monkeypatch.setenv("PATH", str(bench.folder))
    monkeypatch.setattr("regeneration.NO_SANDBOX", None)
    if program:
        (bench.folder / "bwrap").write_text(f"#!/bin/sh\n{program}\n")
        (bench.folder / "bwrap").chmod(0o755)
    assert bench.run("--command", "true") == 2
    *_, line = capsys.readouterr().err.splitlines()
    assert "--no-sandbox" in line and ("No permissions" if program else "not on the PATH") in line
    assert not bench.work.exists()


def test_the_flag_runs_without_one_and_still_withholds_the_key(bench):
    command = f"echo ${{ANTHROPIC_API_KEY:-none}} > {bench.folder}/outside; " + command_that_writes(kernel("SPEED = 2"))
    assert bench.run("--no-sandbox", "--command", command) == 0
    assert (bench.folder / "outside").read_text() == "none\n"
    assert bench.incumbent()


@pytest.mark.parametrize(("script", "words"), [("exit(7)", "exit code 7"), ("while 1: pass", "stopped after 0.5 s")])
def test_a_gate_that_crashes_or_hangs_gives_no_verdict(bench, monkeypatch, capsys, script, words):
    class Faulty(run_options.Judge):
        def _command(self, folder):
            return [sys.executable, "-S", "-c", script.replace("exit", "raise SystemExit")]

        def _start(self, folder, *others):
            (judge.Judge if (folder / "candidates").exists() else Faulty.__base__)._start(self, folder, *others)

    monkeypatch.setattr(run_options, "Judge", Faulty)
    monkeypatch.setattr(judge, "SECONDS", 0.5 if "stopped" in words else 60)
    command = "echo ran >> count; " + command_that_writes(kernel("SPEED = 2"))
    assert bench.run("--command", command) == 1
    assert words in capsys.readouterr().out
    assert bench.incumbent() is None and not bench.read("../../run.json")["finished"]

    monkeypatch.setattr(run_options, "Judge", Faulty.__base__)
    assert bench.run("--command", command) == 0
    assert bench.incumbent() and (bench.goal() / "workspace/count").read_text() == "ran\n"


@needs_sandbox
@pytest.mark.parametrize("inside_a_shown_folder", [False, True])
def test_the_bytecode_of_held_out_cases_is_hidden(tmp_path, monkeypatch, inside_a_shown_folder):
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(prefix := tmp_path / "libs" / "bytecode"))
    if inside_a_shown_folder:
        monkeypatch.setenv("LD_LIBRARY_PATH", str(prefix.parent))
    monkeypatch.setattr(sys, "pycache_prefix", str(prefix))
    _, public_file = (py_compile.compile(str(source)) for source in (PACKAGE / "ops/mlp/glu.py", ast.__file__))
    (home := tmp_path / "home").mkdir()
    assert sandbox.Sandbox(True, home, home).run(["find", str(prefix), "-type", "f"], home, 60) == (
        0,
        f"{public_file}\n",
    )


@needs_sandbox
def test_the_sanitizer_must_work_inside_the_sandbox(tmp_path, monkeypatch):
    class OnlyTheGpuIsPretended(judge.Judge):
        _command = SandboxedJudge._command

    (tmp_path / "bin").mkdir()
    (program := tmp_path / "bin/compute-sanitizer").write_text("#!/bin/sh\n")
    program.chmod(0o755)
    (programs := tmp_path / "programs").mkdir()
    (programs / "bwrap").symlink_to(shutil.which("bwrap"))
    monkeypatch.setenv("PATH", f"{program.parent}:{programs}")
    monkeypatch.setenv("CUDA_HOME", str(programs))
    with pytest.raises(UsageError, match="in the sandbox, the gate needs a working compute-sanitizer"):
        OnlyTheGpuIsPretended(sandboxed=True).card()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert OnlyTheGpuIsPretended(sandboxed=True).card() == CARD


@needs_sandbox
def test_the_gpu_must_be_there_inside_the_sandbox(monkeypatch):
    monkeypatch.setattr("justgoal_kernels.gate.stages.current_target", lambda: CARD)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UsageError, match="in the sandbox, this needs an NVIDIA GPU"):
        judge.Judge(sandboxed=True).card()


def test_the_models_copy_of_the_library_has_no_held_out_case_and_no_kernel(tmp_path):
    public.write_library(tmp_path)
    package = tmp_path / PACKAGE.name
    assert list((package / "generated").iterdir()) == []
    for path in (package / "ops").rglob("*.py"):
        calls = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]
        assert "Case" not in [ast.unparse(call.func) for call in calls], path
    loaded = {"__file__": str(package / "ops/cases.py")}
    exec((package / "ops/cases.py").read_text(), loaded)
    for name, op in OPS.items():
        timed = [case.params for case in op.cases if case.kind == "timed"]
        assert [case.params for case in loaded["cases_in"](name)()] == timed * 2
    assert not list(package.rglob("*.zip"))
    assert {path.name for path in (package / "gate").iterdir()} == {
        path.name for path in (PACKAGE / "gate").iterdir() if path.is_file()
    }, "the model runs the whole gate"
