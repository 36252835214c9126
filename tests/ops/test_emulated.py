"""Hopper's tensor-core kernels on the CPU, on random calls, with the Triton steps of their plans in the interpreter."""

import contextlib
import dataclasses
import functools
import random

import emulator
import pytest
import test_delta
import test_isolation
import torch
from random_calls import check, draw
from support import Route, assert_same_function, leaf, naive_grouped_mm, patch_kernel_file, pretend_admitted, strictly

import justgoal_kernels as jg
from justgoal_kernels import launch
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.runtime.plans.target import INTERPRETER, INTERPRETING
from justgoal_kernels.runtime.specs.definition import find_op
from justgoal_kernels.runtime.stored.tree import installed

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not INTERPRETING, reason="needs TRITON_INTERPRET=1")]


@pytest.fixture
def emulate(tmp_path, settings, monkeypatch):
    """Has an op run on its kernels for sm90. Returns a list that gets each CUDA launch."""

    def install(op, seed):
        launched, card = [], INTERPRETER._replace(sm_count=6 if seed % 2 else 2)
        kernels = [Candidate.of(kernel) for kernel in installed(op) if kernel.arch == "sm90"]
        for kernel in random.Random(seed).sample(kernels, len(kernels)):
            pretend_admitted(tmp_path, dataclasses.replace(kernel, name=kernel.spec, arch="portable"))
        settings(JG_KERNEL_PATH=tmp_path)
        monkeypatch.setattr(launch, "CudaProgram", lambda *args: launched.append(args) or emulator.emulated(*args))
        patch_kernel_file(monkeypatch, "_shared/gemm/hopper.py", target=lambda: card)
        return launched

    return install


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["attention", "varlen_attention", "gated_mlp", "grouped_mm", "moe", "muon", "token_logprobs"]
)
def test_a_random_call(name, example, emulate):
    launched = emulate(find_op(name).name, example)
    for attempt in range(30):  # some calls are for the Triton kernels
        dice, call = draw(name, 30 * example + attempt, "cpu", [torch.float16], tiled=True)
        check(dice, call, strictly(call.function))
        if launched:
            return
    pytest.fail("no call reached a CUDA kernel")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("", "", None),
        ("min(k - coord.begin, 0)", "0", "relative error|outside every buffer"),
        ("wait_for_products<1>();", "wait_for_products<2>();", "relative error"),
        ("shared.pipeline.wait(at);", "", "relative error|barrier|hangs|in flight"),
        ("if (k_block) release(before);", "", "hangs"),
    ],
    ids=["none", "another group's rows", "an early release", "an early read", "no release"],
)
def test_a_fault_in_the_mainloop_shows(right, wrong, words, emulate, monkeypatch):
    translate, offs = emulator.translate, torch.tensor([700, 700, 900])
    emulate("grouped_mm", 0)
    monkeypatch.setattr(emulator, "translate", lambda text: translate(text.replace(right, wrong)))
    monkeypatch.setattr(emulator, "_load", functools.cache(emulator._load.__wrapped__))
    functions = (functools.partial(each, offs=offs) for each in (strictly(jg.grouped_mm), naive_grouped_mm))
    a, b = leaf(950, 72).T, leaf(950, 136).detach()
    with pytest.raises(AssertionError, match=words) if words else contextlib.nullcontext():
        assert_same_function(*functions, a.detach().requires_grad_(), b)


DELTA_CALLS = {
    "head": {"sequences": (260, 0), "dim": 72},  # more chunks than stages
    "channel": {"sequences": (40, 0), "heads": 2, "dim": 72, "value_dim": 72, "channels": True, "resets": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DELTA_CALLS)
def test_the_delta_rule_follows_the_recurrence(name, emulate):
    launched = emulate("gated_delta_rule", 0)
    call = test_delta.draw("cpu", torch.float16, states=True, unused=3, **DELTA_CALLS[name])
    test_delta.check(strictly(jg.gated_delta_rule), call)
    assert "gradients" in [args[1] for args in launched]


@pytest.mark.slow
@pytest.mark.parametrize("packing", [test_isolation.on_documents, test_isolation.on_sequences])
@pytest.mark.parametrize("softcap", [None, 3.0], ids=["fused backward", "two passes"])
def test_attention_keeps_nan_in_its_document(packing, softcap, emulate):
    launched, route = emulate("attention", 0), Route("cpu", torch.float16)
    attend = packing(route, is_causal=True, softcap=softcap)
    place, counts = (test_isolation.MIDDLE, True) if softcap is None else (test_isolation.TAIL, False)
    test_isolation.check(attend, test_isolation.heads(route), place, counts)
    assert {"attention_forward", "attention_backward"} <= {args[1] for args in launched}
