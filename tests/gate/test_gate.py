"""The parts of the gate that need no GPU."""

import collections
import contextlib
import dataclasses
import itertools
import os
import time
from unittest import mock

import pytest
import torch
from support import python

from justgoal_kernels.gate import Rejection, float16, stages, static, timing
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.parity import Oracle
from justgoal_kernels.gate.processes import Child
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.gate.stages import WORKER_BYTES, Gate, Trial
from justgoal_kernels.runtime.plans.target import TARGETS
from justgoal_kernels.runtime.specs.cases import Case
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.tree import read_kernel


def edited(arch="portable", old="", new="", cuda=("", "")):
    base = Candidate.of(read_kernel(GENERATED / f"rms_norm/{arch}/forward.py"))
    assert old in base.python
    python = base.python.replace(old, new) if old else base.python + new
    return dataclasses.replace(base, classes=("medium",), python=python, cuda=base.cuda and base.cuda.replace(*cuda))


@pytest.mark.parametrize(
    ("added", "reason"),
    [
        ("import threading", "may not use threading"),
        ("from liger_kernel import ops", "may not use liger_kernel"),
        ("from . import sibling", r"may not use \."),
        ("import torch.nn.functional as F", r"torch\.nn\.functional"),
        ("import torch\ntorch.cuda.Stream()", r"torch\.cuda"),
        ("import torch as t\nalias = t", "the module itself"),
        ("from torch import rms_norm", r"torch\.rms_norm"),
        ("from justgoal_kernels.triton_lib import exp", "run `jg migrate`"),
        ("from generated._shared.rows.tiles import triton", r"tiles\.triton"),
        ("from generated._shared.rows.other import tile", r"imports _shared/rows/other\.py, which is neither"),
        ("import generated._shared.rows.tiles", "write `from generated"),
        ("class A:\n    def keep(self):\n        self.calls = 1", "assign to self.calls"),
        ("from justgoal_kernels.gate import parity", r"justgoal_kernels\.gate"),
        ("import justgoal_kernels.launch", "write `from"),
        ("tuned = triton.autotune([], [])", r"triton\.autotune"),
        ("Tensor.equal = None", "assign to Tensor.equal"),
        ("print('passed')", "use print"),
        ("__import__('os')", "use __import__"),
        ("cdiv.__globals__", r"use \.__globals__"),
        ("def f(x):\n    return x.data_ptr()", r"use \.data_ptr"),
        ("def f():\n    global calls", "keep state"),
        ("def f(:", "invalid syntax"),
        ("#" * 70000, "the limit is"),
    ],
    ids=lambda value: value[:30],
)
def test_static_rejections(added, reason):
    with pytest.raises(Rejection, match=reason):
        static.check(edited(new=added + "\n"))


def test_cuda_is_for_one_architecture_and_its_own_headers():
    with pytest.raises(Rejection, match="Triton alone"):
        static.check(dataclasses.replace(edited("sm90"), arch="portable"))
    with pytest.raises(Rejection, match=r"includes cublas\.h"):
        static.check(edited("sm90", cuda=('"_shared/rows/rows.cuh"', "<cublas.h>")))


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("_shared/mine/a.py", '"""Doc."""\nimport os\nA = 1', r"_shared/mine/a\.py: line 2: a kernel may not use os"),
        ("_shared/mine/a.py", "A = (", r"_shared/mine/a\.py: .*never closed"),
        ("rms_norm/portable/backward.py", '"""Doc."""\nA = 1', "imports the entry point"),
        ("no_op/portable/a.py", '"""Doc."""\nA = 1', "its folder is neither"),
    ],
)
def test_every_file_of_a_candidate_is_checked(name, text, reason):
    candidate = edited(new=f"from generated.{name.removesuffix('.py').replace('/', '.')} import A\n")
    with pytest.raises(Rejection, match=reason):
        static.check(dataclasses.replace(candidate, files={**candidate.files, name: text}))


def test_rounding_to_float16_is_rejected_unless_the_call_or_the_op_has_it(monkeypatch):
    old = "tl.sum(x * x, 1, keep_dims=True)"
    half = Case("half", "parity", {"rows": 8, "width": 1024, "dtype": torch.float16})
    cases = [(half, "medium"), (dataclasses.replace(half, name="brain", params={"rows": 8, "width": 1024}), "medium")]
    monkeypatch.setattr(Gate, "_cases", lambda gate, trial, kind: cases if kind == "parity" else [])
    trials = [Trial(edited(old=old, new=f"{old}.to(tl.{dtype}).to(tl.float32)")) for dtype in ("bfloat16", "float16")]
    with contextlib.closing(Gate(None)) as gate:
        gate.compile(trials, ("parity",))
        gate.ranges(trials)
    assert trials[0].failure is None
    assert trials[1].failure[1].startswith("brain: rms_norm_forward rounds to float16")
    assert not float16.is_forbidden(Sample("gated_delta_rule", "forward", OPS["gated_delta_rule"].cases[0], 0))


def test_compile_rejections_leave_the_other_candidates_alone():
    shape, state = "    layout = row_group(input, PACKS, BLOCK, 1024)\n", '__device__ float kept[4096];\nextern "C"'
    reasons = {
        None: edited("sm90"),
        "calls torch": edited("sm90", shape, shape + "    output.copy_(input * weight)\n"),
        "refuses a case of its class: wrong shape": edited("sm90", "return None", "return 'wrong shape'"),
        "launches nothing": edited("sm90", shape, "    return\n"),
        "takes 'x', which is none of": edited("sm90", "supports()", "supports(x)"),
        "ZeroDivisionError": edited("sm90", shape, "    1 / 0\n"),
        "outside CUDA's limits": edited("sm90", 'cdiv(len(input), layout["ROWS"])', "(1, 70000)"),
        "bytes of shared memory": edited("sm90", "overlap=", "shared=300000, overlap="),
        'no extern "C" kernel named other': edited("sm90", '"rms_norm_forward"', '"other"'),
        '"undefined_name" is undefined': edited("sm90", cuda=("+ eps", "+ undefined_name")),
        "global variables": edited("sm90", cuda=('extern "C"', state)),
    }
    trials = {reason: Trial(candidate) for reason, candidate in reasons.items()}
    with contextlib.closing(Gate(None)) as gate:
        gate.compile(list(trials.values()), ("timed",))
    assert trials.pop(None).plans["32768x1024"]["steps"][0]["name"] == "rms_norm_forward"
    for reason, trial in trials.items():
        assert reason in trial.failure[1]


def test_a_child_survives_crashes_and_hangs():
    with contextlib.closing(Child()) as child:
        with pytest.raises(Rejection, match="crashed, with exit code 3"):
            child.call(os._exit, 3, timeout=30)
        with pytest.raises(Rejection, match="timed out"):
            child.call(time.sleep, 60, timeout=0.5)
        assert child.call(abs, -2, timeout=30) == 2


def test_a_child_that_hangs_ends_with_its_parent():
    script = """
import os, threading, time
from justgoal_kernels.gate.processes import Child
(child := Child(gpu=True)).call(abs, 1, timeout=30)
threading.Timer(0.2, os._exit, [0]).start()
child.call(time.sleep, 100, timeout=100)
"""
    began = time.monotonic()
    python("-c", script)  # returns once the child, too, has closed the standard output
    assert time.monotonic() - began < 100


def one_element_off(output, rstd):
    output[5, 7] += 0.2 * output.abs().max()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (one_element_off, "output has worst-element error"),
        (lambda output, rstd: output.mul_(1.007), "output has L2 error"),
        (lambda output, rstd: output[-1].fill_(torch.nan), "output holds 512 NaN"),
        (lambda output, rstd: rstd[0].fill_(torch.inf), "rstd holds"),
        (lambda output, rstd: rstd.copy_(rstd.half()), "rstd has"),
    ],
)
def test_the_parity_rule(spoil, reason):
    spec = OPS["rms_norm"].forward
    args = Sample("rms_norm", "forward", Case("", "parity", {"rows": 300, "width": 512}), 0).inputs("cpu")
    oracle, outputs = Oracle(spec, args), spec.reference(args)
    assert 0 < oracle.judge(outputs)["output"][1] < 0.002
    spoil(*outputs)
    with pytest.raises(Rejection, match=reason):
        oracle.judge(outputs)


def test_held_out_shapes_change_with_the_seed_but_not_with_the_device():
    case = next(case for case in OPS["rms_norm"].cases if case.name == "narrow")
    draws = ((1, "meta"), (1, "cpu"), (2, "cpu"))
    shapes = [Sample("rms_norm", "forward", case, seed).inputs(device).input.shape for seed, device in draws]
    assert shapes[0] == shapes[1] != shapes[2]


def test_only_an_underflow_case_tells_a_float16_intermediate_from_rounding():
    op = OPS["gated_mlp"]
    case = Case("small", "parity", {"tokens": 40, "hidden": 64, "inner": 96})

    def judge(case):
        args = Sample(op.name, "forward", case, 0).inputs("cpu")
        Oracle(op.forward, args).judge([each.half().to(each.dtype) for each in op.forward.reference(args)])

    judge(case)
    with pytest.raises(Rejection, match="output"):
        judge(case.with_underflow("input"))


def test_workers_that_share_the_card_get_time_for_each_others_turns(monkeypatch):
    timeouts = set()

    def call(function, *args, timeout):
        if function.__name__ == "release_memory":
            return 3 * WORKER_BYTES
        timeouts.add((args[1].case.pieces > 1, timeout))
        return {"output": [0.0] * 4}

    monkeypatch.setattr(stages, "Child", mock.MagicMock(return_value=mock.Mock(call=call)))
    kernel = Candidate.of(read_kernel(GENERATED / "glu/portable/forward.py"))
    with contextlib.closing(Gate(TARGETS["sm90"], jobs=8, timeout=10)) as gate:
        gate.parity([Trial(kernel, plans=collections.defaultdict(dict)) for _ in range(16)])
    assert timeouts == {(False, 30), (True, 10)}


@pytest.mark.parametrize("count", range(1, 8))
def test_each_contender_follows_every_other_equally_often(count):
    names = list("abcdefg"[:count])
    rounds = [timing.in_balanced_order(names, turn) for turn in range(2 * count)]
    assert all(sorted(each) == names for each in rounds)
    pairs = collections.Counter(pair for each in rounds for pair in itertools.pairwise(each))
    assert pairs == dict.fromkeys(itertools.permutations(names, 2), 2)
