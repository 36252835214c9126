"""`--executor ray`, on a real Ray instance on the loopback interface that is told it has two GPUs."""

import os
import signal
import tempfile
import threading

import pytest
from justgoal_kernels.agent.release import run_options
from pretend import PretendJudge
from regeneration import DONE, bench_fixture, needs_sdk, write  # noqa: F401
from scripted import call, error, in_turn, reply
from support import ROOT

from justgoal_kernels.gate.evidence import problems

pytestmark = [pytest.mark.slow, needs_sdk]


@pytest.fixture
def cluster(bench, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps every address on the loopback interface
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{ROOT / 'tests'}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    ray = pytest.importorskip("ray")
    # Even with no dashboard and no statistics, that process would query the clouds' metadata addresses.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *args, **options: None)
    resources = {"accelerator_type:H100": 1, "accelerator_type:A100": 1}
    with tempfile.TemporaryDirectory() as folder:  # pytest's paths are too long for a socket
        options = {"include_dashboard": False, "object_store_memory": 80 * 2**20, "_temp_dir": folder}
        ray.init("local", num_cpus=2, num_gpus=2, resources=resources, **options)
        yield
        ray.shutdown()


def test_goals_spread_over_the_gpus_and_survive_the_loss_of_a_worker(bench, cluster, monkeypatch, capsys):
    marks, together, killed = bench.folder, threading.Barrier(2), []

    class Marking(PretendJudge):
        def evaluate(self, goal, *others):
            (marks / f"{goal.classes[0]}.pid").write_text(str(os.getpid()))
            return super().evaluate(goal, *others)

    replies = in_turn(
        reply(write("SPEED = 2"), call("submit"), call("shell", command="echo $CUDA_VISIBLE_DEVICES")), DONE
    )
    gpus = []

    def script(request):
        if len(request["messages"]) == 3 and len(gpus) < 2:
            gpus.append(request["messages"][-1]["content"][-1]["content"])
            together.wait(120)
            if "- `narrow`" in request["messages"][0]["content"][0]["text"]:
                killed.append(int((marks / "narrow.pid").read_text()))
                os.kill(killed[0], signal.SIGKILL)
        return replies(request)

    monkeypatch.setattr(run_options, "Judge", Marking)
    bench.server.script, on_ray = script, ["--executor", "ray", "--gpu-type", "H100"]
    assert bench.run(*on_ray[:2]) == bench.run(*on_ray[:3], "B200") == 2
    assert capsys.readouterr().err.count("with --gpu-type: A100, H100") == 2

    assert bench.run(*on_ray, classes=("narrow", "medium")) == 0
    assert sorted(gpus) == ["0\n", "1\n"] and len(killed) == 1
    assert sorted(len(request["messages"]) for request in bench.server.requests) == [1, 1, 3, 3, 3]
    assert bench.incumbent("narrow") and bench.incumbent("medium") and problems(bench.tree) == []

    bench.server.script = [(403, error("permission_error", "Not allowed"))]
    capsys.readouterr()
    assert bench.run(*on_ray, classes=["wide"]) == 2
    assert capsys.readouterr().err.endswith("(403): Not allowed\n")
