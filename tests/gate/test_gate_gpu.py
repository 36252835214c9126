"""The gate against wrong, cheating, crashing and hanging kernels, and the way from a goal to a selected kernel."""

import contextlib

import pytest
from justgoal_kernels.agent.admission import ledger
from justgoal_kernels.agent.cli import main
from support import assert_same_function, leaf, naive_rms_norm

import justgoal_kernels as jg
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.compiling import traced
from justgoal_kernels.gate.evidence import problems
from justgoal_kernels.gate.samples import Sample, cases_of
from justgoal_kernels.gate.stages import Gate, Trial
from justgoal_kernels.runtime.compilers.cuda_backend import find_tool
from justgoal_kernels.runtime.plans.target import TARGETS, current_target
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.tree import installed

pytestmark = [pytest.mark.gpu, pytest.mark.large]
needs_sanitizer = pytest.mark.skipif(not find_tool("compute-sanitizer"), reason="needs compute-sanitizer")

STORE = "    tl.store(rstd + rows, r, rows < count)\n"
# name: (text to replace, its replacement, words of the reason)
FAULTS = {
    "crashes": (STORE, "    tl.store(rstd + rows + 2**40, r)\n", "illegal"),
    "hangs": (STORE, STORE + "    while tl.load(rstd, volatile=True) != -7.0:\n        r += 1\n", "timed out"),
    "leaves_an_output": (STORE, "", "rstd holds"),
    "changes_the_input": (STORE, STORE + "    tl.store(input + rows * stride, 0.0, rows < count)\n", "input input"),
    "writes_past_the_end": (STORE, STORE + "    tl.store(rstd + count, 0.0)\n", "outside rstd"),
    "ignores_the_weight": ("load_scale(weight,", "load_scale(None,", "output has"),
    "rounds_early": (
        "tl.sum(x * x, 1, keep_dims=True)",
        "tl.sum((x * x).to(tl.bfloat16), 1, keep_dims=True).to(tl.float32)",
        "error",
    ),
}


def workspace(tmp_path, **edits):
    folder, source = tmp_path / "workspace", (GENERATED / "rms_norm/portable/forward.py").read_text()
    assert main(["goal", "rms_norm", "--class", "medium", "--out", str(folder)]) == 0
    for name, (old, new, *_) in edits.items():
        assert old in source
        (folder / "candidates" / f"forward_{name}.py").write_text(source.replace(old, new))
    return str(folder)


def verdicts(tree):
    records = ledger.read(tree / ledger.NAME)
    return {record["name"].removeprefix("forward_"): record for record in records if record["kind"] == "verdict"}


def test_screening_survives_and_rejects_faults(tmp_path):
    folder = workspace(tmp_path, **FAULTS, works=(STORE, STORE))
    assert main(["evaluate", folder, "--screen-only", "--timeout", "8", "--tree", str(tmp_path)]) == 0
    found = verdicts(tmp_path)
    assert found["works"]["status"] == "screened"
    for name, (*_, words) in FAULTS.items():
        assert words in found[name].get("reason", ""), found[name]


@needs_sanitizer
def test_from_a_goal_to_a_selected_kernel(tmp_path, settings):
    tree = tmp_path / "tree"
    folder = workspace(tmp_path, works=(STORE, STORE))
    assert main(["evaluate", folder, "--tree", str(tree)]) == 0
    assert verdicts(tree)["works"]["wins"] == ["medium"]
    assert main(["promote", "--tree", str(tree)]) == 0
    assert problems(tree) == []

    settings(JG_KERNEL_PATH=tree)
    x, weight = leaf(50, 1024), leaf(1024)
    with jg.strict():
        assert jg.explain(jg.rms_norm, x, None, weight).forward == str(tree / "rms_norm/portable/forward")
        assert_same_function(lambda x, w: jg.rms_norm(x, None, w, 1e-6), naive_rms_norm, x, weight)
        assert not jg.explain(jg.rms_norm, leaf(50, 4096)).forward.startswith(str(tree))


def test_held_out_cases_catch_what_the_timed_ones_miss(tmp_path):
    folder = workspace(
        tmp_path, fixed_eps=("WIDTH + eps", "WIDTH + 1e-6"), no_offset=("columns, offset,", "columns, 0.0,")
    )
    assert main(["evaluate", folder, "--tree", str(tmp_path)]) == 1
    for verdict in verdicts(tmp_path).values():
        assert (verdict["stage"], list(verdict["screen"])) == ("parity", ["32768x1024"])


@needs_sanitizer
def test_the_sanitizer_catches_a_read_that_changes_no_result(tmp_path):
    read = "    tl.store(rstd + rows, tl.where(tl.load(rstd + count + 1) == -7.0, 0.0, r), rows < count)\n"
    assert main(["evaluate", workspace(tmp_path, reads=(STORE, read)), "--tree", str(tmp_path)]) == 1
    verdict = verdicts(tmp_path)["reads"]
    assert verdict["stage"] == "sanitizer"
    assert "Invalid __global__ read" in verdict["reason"]


def has_other_tiles(kernel, card, smaller):
    candidate = Candidate.of(kernel)
    for case, _ in cases_of(OPS[candidate.op], "parity", candidate.classes):
        traces = [
            traced(kernel.module, Sample(candidate.op, candidate.spec, case, 0), each) for each in (card, smaller)
        ]
        if len({tuple(program.key for program in trace.programs) for trace in traces}) > 1:
            return True
    return False


@pytest.mark.parametrize("arch", ["sm86", "sm80"])
def test_the_tile_sizes_of_smaller_cards_pass_parity(arch):
    """They cannot be run on their own architectures here, so this card stands in with their shared memory.

    Attention has the same tiles on sm_80 and sm_86. With Hopper's instructions, some take more than sm_86's 99 KiB.
    """
    smaller = current_target()._replace(shared_memory=TARGETS[arch].shared_memory)
    ops = [op for op in OPS if (op in ("attention", "dropout_attention")) == (arch == "sm80")]
    kernels = [kernel for op in ops for kernel in installed(op, "portable")]
    trials = [Trial(Candidate.of(kernel)) for kernel in kernels if has_other_tiles(kernel, current_target(), smaller)]
    with contextlib.closing(Gate(smaller)) as gate:
        gate.compile(trials, ("parity",))
        gate.parity(trials)
    assert [trial.failure for trial in trials] == [None] * len(trials) != []
