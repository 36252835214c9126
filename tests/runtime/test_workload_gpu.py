"""From a recorded step to a kernel for one of its shapes, through the real gate."""

import functools

import pytest
import torch
from justgoal_kernels.agent.admission import ledger
from justgoal_kernels.agent.cli import main
from support import assert_same_function, leaf, naive_rms_norm

import justgoal_kernels as jg
from justgoal_kernels.gate.evidence import problems
from justgoal_kernels.gate.stages import Gate
from justgoal_kernels.runtime.compilers.cuda_backend import find_tool
from justgoal_kernels.runtime.plans.target import current_target
from justgoal_kernels.runtime.stored.tree import read_tree
from justgoal_kernels.runtime.stored.workload import record

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.large,
    pytest.mark.skipif(not find_tool("compute-sanitizer"), reason="needs compute-sanitizer"),
]
ROWS, WIDTH = 2**21, 12  # rows of 24 bytes, which a general kernel cannot load in whole vectors

SPECIALISED = '''"""RMSNorm forward for dense rows of 12, which are read as three aligned pieces of four."""

import triton
import triton.language as tl

from justgoal_kernels.launch import run_triton

ROWS = 256
WARPS = 4
SWEEP = {"ROWS": [128, 256], "WARPS": [2, 4]}


@triton.jit
def rms_norm_12(input, weight, output, rstd, ROWS: tl.constexpr):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, 16)[None, :]
    places = tl.multiple_of(rows * 12, 4)[:, None] + columns
    x = tl.load(input + places, columns < 12, 0.0).to(tl.float32)
    r = tl.rsqrt(tl.sum(x * x, 1) / 12 + 1e-6)
    tl.store(output + places, x * r[:, None] * tl.load(weight + columns, columns < 12).to(tl.float32), columns < 12)
    tl.store(rstd + rows, r)


def supports():
    return None


def launch(input, weight, output, rstd):
    run_triton(rms_norm_12, len(input) // ROWS, input, weight, output, rstd, ROWS, num_warps=WARPS)
'''


def norm(x, weight):
    return jg.rms_norm(x, None, weight, 1e-6)


def test_a_specialised_kernel_is_admitted_and_kept_to_its_shape(tmp_path, settings, monkeypatch):
    # torch.compile's baseline decides nothing, and would take most of the time.
    monkeypatch.setattr(Gate, "_warm_up", lambda *_: None)
    monkeypatch.setattr(Gate, "time", functools.partialmethod(Gate.time, baselines=("torch",)))
    x, weight = leaf(ROWS, WIDTH), leaf(WIDTH)
    with record(path := tmp_path / "workload.json"), jg.strict():
        jg.swiglu(leaf(64, 256), leaf(64, 256)).sum().backward()
        norm(x, weight).backward(torch.randn_like(x))

    folder, tree = tmp_path / "workspace", tmp_path / "tree"
    assert main(["goal", "--workload", str(path), "--arch", current_target().arch, "--out", str(folder)]) == 0
    (folder / "candidates" / "forward.py").write_text(SPECIALISED)
    assert main(["evaluate", str(folder), "--tree", str(tree)]) == 0
    (verdict,) = [each for each in ledger.read(tree / ledger.NAME) if each.get("status") == "passed"]
    (times,) = verdict["times"].values()
    print(
        f"rms_norm forward, bfloat16 [{ROWS}, {WIDTH}], on {current_target().name}: specialised {times['us']:.1f} us, "
        f"general {times['incumbent']:.1f} us, torch {times['torch']:.1f} us"
    )
    assert main(["promote", "--tree", str(tree)]) == 0
    (kernel,) = read_tree(tree, "rms_norm")
    assert times["us"] < times["incumbent"] and problems(tree) == []

    settings(JG_KERNEL_PATH=tree)
    with jg.strict():
        assert jg.explain(norm, x, weight).forward == kernel.label
        assert_same_function(norm, naive_rms_norm, x, weight)
        for other in (leaf(1001, WIDTH), leaf(ROWS, 2 * WIDTH)[:, :WIDTH]):  # it would get both wrong
            assert jg.explain(norm, other, weight).forward == "rms_norm/portable/forward"
            assert_same_function(norm, naive_rms_norm, other, weight)
