"""Hopper's kernels for the gated delta rule on the CPU, against the token-by-token recurrence."""

import dataclasses

import emulator
import pytest
import torch
from support import pretend_admitted, strictly
from test_delta import check, draw

import justgoal_kernels as jg
from justgoal_kernels import launch
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.runtime.target import INTERPRETING
from justgoal_kernels.runtime.tree import installed

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not INTERPRETING, reason="needs TRITON_INTERPRET=1")]
CALLS = {
    "head": {"sequences": (260, 0), "dim": 72},  # more chunks than stages
    "channel": {"sequences": (40, 0), "heads": 2, "dim": 72, "value_dim": 72, "channels": True, "resets": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_a_call(name, tmp_path, settings, monkeypatch):
    launched = []
    for kernel in (Candidate.of(each) for each in installed("gated_delta_rule") if each.arch == "sm90"):
        pretend_admitted(tmp_path, dataclasses.replace(kernel, name=kernel.spec, arch="portable"))
    settings(JG_KERNEL_PATH=tmp_path)
    monkeypatch.setattr(launch, "CudaProgram", lambda *args: launched.append(args[1]) or emulator.emulated(*args))
    check(strictly(jg.gated_delta_rule), draw("cpu", torch.float16, states=True, unused=3, **CALLS[name]))
    assert "gradients" in launched
