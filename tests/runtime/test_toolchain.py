"""Compilers that are absent, or that do what this release does not expect."""

import dataclasses
import re
from types import SimpleNamespace

import pytest
import torch
from support import INTERPRETING, ROOT, python

from justgoal_kernels.gate.compiling import traced
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.runtime.errors import KernelError
from justgoal_kernels.runtime.plans import target
from justgoal_kernels.runtime.specs.cases import Case
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.tree import import_kernel

compiled = pytest.mark.skipif(INTERPRETING, reason="needs Triton's compiler")

WITHOUT_COMPILERS = """
import sys, warnings
sys.modules.update({"triton": None, "cuda.bindings": None})
import torch, justgoal_kernels as jg
from justgoal_kernels import cli
from justgoal_kernels.runtime.dispatch import selection
from justgoal_kernels.runtime.plans import target

selection.target_of = lambda device: target.TARGETS["sm90"]
x = torch.full((2, 4), 3.0, requires_grad=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    jg.swiglu(jg.rms_norm(x), x).sum().backward()
    jg.optim.AdamW([x], 1.0, weight_decay=0.0).step()
torch.testing.assert_close(x, torch.full((2, 4), 2.0))
(warning,) = caught
assert "kernels need triton and cuda-bindings" in str(warning.message)
assert [cli.main(command) for command in (["info"], ["verify"], ["precompile", "--arch", "sm90"])] == [0, 2, 2]
"""


def test_installing_brings_nothing_that_belongs_to_one_build_of_torch():
    required = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
    assert "torch" in required and not re.search("triton|cuda|nvidia", required)


def test_without_the_compilers_calls_go_to_torch_and_commands_say_why():
    assert python("-c", WITHOUT_COMPILERS, TRITON_INTERPRET=0).stderr.count("justgoal-kernels[cuda]") >= 2


@pytest.mark.parametrize(("hip", "found"), [("7.1", False), (None, True)])
def test_a_rocm_card_is_no_target(monkeypatch, hip, found):
    card = SimpleNamespace(major=9, minor=4, multi_processor_count=304, shared_memory_per_block_optin=65536, name="")
    monkeypatch.setattr(target, "INTERPRETING", False)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert (target.target_of.__wrapped__(torch.device("cuda", 0)) is not None) == found


@pytest.fixture
def program():
    sample = Sample("rms_norm", "forward", Case("small", "parity", {"rows": 3, "width": 9}), 0)
    kernel = import_kernel(GENERATED / "rms_norm/portable/forward.py")
    return traced(kernel, sample, target.TARGETS["sm100"]).programs[0]


@compiled
@pytest.mark.parametrize(
    ("metadata", "edit", "words"),
    [
        ({"tmem_size": 512}, ("", ""), None),
        ({"tmem_size": 640}, ("", ""), "needs 640 columns of tensor memory"),
        ({"num_ctas": 2}, ("", ""), "a cluster"),
        ({}, ("\t.param", "\t.param .u64 one_more,\n\t.param"), r"Triton \S+ gave \w+ parameters of"),
        ({}, ("\t.param .u32", "\t.param .u64"), r"Triton \S+ gave \w+ parameters of"),
    ],
)
def test_a_binary_that_our_launcher_cannot_run_is_refused(program, monkeypatch, metadata, edit, words):
    import triton

    def compile(*args, real=triton.compile):
        kernel = real(*args)
        asm = {"cubin": kernel.asm["cubin"], "ptx": kernel.asm["ptx"].replace(*edit, 1)}
        return SimpleNamespace(asm=asm, metadata=kernel.metadata._replace(**metadata))

    monkeypatch.setattr(triton, "compile", compile)
    if words is None:
        assert program.build().cubin
    else:
        with pytest.raises(KernelError, match=words):
            program.build()


@compiled
@pytest.mark.filterwarnings("error")
def test_products_fuse_with_sums_whatever_tritons_default_is(program, monkeypatch):
    """Triton 3.9 warns of a kernel that relies on the default."""
    monkeypatch.delenv("TRITON_DEFAULT_FP_FUSION", raising=False)
    fused, code = program.build().cubin, program.code()
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert (program.build().cubin, program.code()) == (fused, code)
    unfused = dataclasses.replace(program, options={**program.options, "enable_fp_fusion": False})
    assert unfused.build().cubin != fused and unfused.code() != code
