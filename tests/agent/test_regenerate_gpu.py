"""From a goal to a selected kernel through the real gate. It uses the sandbox wherever there is one."""

import pytest
from justgoal_kernels.agent.admission.judge import Judge
from regeneration import DONE, NO_SANDBOX, command_that_writes, kernel, needs_sdk, workbench
from scripted import call, reply
from support import assert_same_function, leaf, naive_rms_norm, user_kernel

import justgoal_kernels as jg
from justgoal_kernels.gate.evidence import problems
from justgoal_kernels.runtime.compilers.cuda_backend import find_tool
from justgoal_kernels.runtime.plans.target import current_target
from justgoal_kernels.runtime.stored.tree import read_kernel

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.large,
    pytest.mark.skipif(not find_tool("compute-sanitizer"), reason="needs compute-sanitizer"),
]
SCREEN = "jg-agent evaluate candidates/forward.py --screen-only"


def four_times(source):
    """A correct kernel that any other beats."""
    head, _, launch = source.rpartition("    run_triton(")
    return head + f"    run_triton({launch}" * 4


@pytest.mark.parametrize("driver", [pytest.param("loop", marks=needs_sdk), "command"])
def test_from_a_goal_to_a_selected_kernel(driver, tmp_path, monkeypatch, settings):
    print(NO_SANDBOX or "The model's commands and the gate run under bubblewrap.")
    with workbench(tmp_path, monkeypatch, Judge) as bench:
        slow = user_kernel(bench.tree, "rms_norm/portable/forward", four_times, classes=["medium"])
        before = read_kernel(slow).hash
        wrong = kernel(spec="backward").replace("offset, WIDTH)", "0.0, WIDTH)")  # no timed case has an offset
        assert wrong != kernel(spec="backward")
        line = f"{command_that_writes(wrong, 'backward')} && {command_that_writes(kernel())} && {SCREEN}"
        if driver == "command":
            assert bench.run("--command", line, arch="portable") == 0
            screened = (bench.goal() / "command.log").read_text()
        else:
            bench.server.script = [reply(call("shell", command=line), call("submit")), DONE]
            assert bench.run(arch="portable") == 0
            screened, verdicts = bench.server.results()
            assert "backward: parity: a held-out case" in verdicts and "forward: wins medium" in verdicts
        assert bench.incumbent(spec="backward", arch="portable") is None
    assert "screened rms_norm/portable/forward" in screened
    promoted = bench.incumbent(arch="portable")
    assert promoted.hash != before and promoted.evidence["machine"]["gpu"] == current_target().name
    assert all(case["incumbent"] > 2 * case["us"] for case in promoted.evidence["times"].values())
    assert "promoted portable/forward" in bench.report() and problems(bench.tree) == []

    settings(JG_KERNEL_PATH=bench.tree)
    x, weight = leaf(50, 1024), leaf(1024)
    with jg.strict():
        assert jg.explain(jg.rms_norm, x, None, weight).forward == promoted.label
        assert_same_function(lambda x, w: jg.rms_norm(x, None, w, 1e-6), naive_rms_norm, x, weight)
