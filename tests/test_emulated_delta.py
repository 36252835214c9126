"""Hopper's kernels for the gated delta rule on the CPU, against the token-by-token recurrence."""

import dataclasses

import emulator
import pytest
import torch
from support import pretend_admitted, strictly
from test_delta import check, draw
from test_emulated import hopper_kernels

import justgoal_kernels as jg
from justgoal_kernels import launch
from justgoal_kernels.runtime.target import INTERPRETING

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not INTERPRETING, reason="needs TRITON_INTERPRET=1")]
CALLS = {
    "head": {"length": 330, "dim": 72, "value_dim": 72},
    "head, documents": {"sequences": (66, 0, 5), "unused": 3, "heads": 2},
    "channel": {"length": 70, "dim": 72, "value_dim": 136, "channels": True},
    "channel, documents": {"sequences": (40, 0), "unused": 3, "heads": 2, "channels": True, "resets": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_a_call(name, tmp_path, settings, monkeypatch):
    launched = []
    for kernel in hopper_kernels("gated_delta_rule"):
        pretend_admitted(tmp_path, dataclasses.replace(kernel, name=kernel.spec, arch="portable"))
    settings(JG_KERNEL_PATH=tmp_path)
    monkeypatch.setattr(launch, "CudaProgram", lambda *args: launched.append(args[1]) or emulator.emulated(*args))
    check(strictly(jg.gated_delta_rule), draw("cpu", torch.float16, states=True, **CALLS[name]))
    assert "gradients" in launched
