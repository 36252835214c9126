"""Running out of memory is never held against a kernel."""

import collections
from unittest import mock

import pytest
import torch
from support import assert_same_function, leaf, naive_rms_norm, user_kernel

import justgoal_kernels as jg
from justgoal_kernels.gate import Rejection, fitting, stages, verify
from justgoal_kernels.gate.samples import Sample, cases_of
from justgoal_kernels.runtime.dispatch import selection
from justgoal_kernels.runtime.dispatch.routing import validate
from justgoal_kernels.runtime.plans.target import TARGETS
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.files import write_record
from justgoal_kernels.runtime.stored.tree import installed

CARD = TARGETS["sm86"]._replace(name="Small Card")
FULL = "OutOfMemoryError at guards.py:21: CUDA out of memory. Tried to allocate 2.00 GiB."


@pytest.mark.kernels
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory."), MemoryError()])
def test_a_load_that_runs_out_raises_and_the_next_call_uses_the_kernel(settings, monkeypatch, error):
    settings()
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(selection, "runner_of", mock.Mock(side_effect=error))
        jg.rms_norm(leaf(3, 9), eps=1e-6)
    with jg.strict():
        assert_same_function(lambda x: jg.rms_norm(x, eps=1e-6), naive_rms_norm, leaf(3, 9))


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuModuleGetFunction"])
def test_the_driver_gets_torchs_reserve_and_a_second_try(settings, monkeypatch, call):
    from justgoal_kernels.runtime.plans import driver

    real, answers = getattr(driver.cu, call), [(driver.cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)] * 3
    monkeypatch.setattr(driver.cu, call, lambda *args: answers.pop() if answers else real(*args))
    for cached in (driver._module, driver._function):
        cached.cache_clear()
    settings()
    with jg.strict():
        with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\."):
            jg.rms_norm(leaf(3, 9), eps=1e-6)
        assert_same_function(lambda x: jg.rms_norm(x, eps=1e-6), naive_rms_norm, leaf(3, 9))
    assert answers == []


@pytest.fixture
def verified(settings, monkeypatch, tmp_path, capsys):
    """Runs `jg verify` on a card whose worker fails as `failure(function, sample)` says."""

    def run(op, failure):
        def on_gpu(gate, function, *args, **options):
            sample = next((each for each in args if isinstance(each, Sample)), None)
            if sample and (reason := failure(function, sample)):
                raise Rejection(reason)
            return {"machine": {}, "parity": {"output": [0.0] * 4}, "measure": {"us": 1.0, "torch": 2.0}}[function]

        def compile(gate, trials, kinds):
            for trial in trials:
                trial.plans |= {case.name: {} for kind in kinds for case, _ in gate._cases(trial, kind)}

        monkeypatch.setattr(stages, "Child", mock.MagicMock())
        monkeypatch.setattr(stages.Gate, "_on_gpu", on_gpu)
        monkeypatch.setattr(stages.Gate, "compile", compile)
        monkeypatch.setattr(verify, "require_gpu", lambda: CARD)
        passed = verify.verify([OPS[op]], jobs=1)
        results = {k.evidence["spec"]: selection.verified(CARD).get(k.key) for k in installed(op, "portable")}
        return passed, results, capsys.readouterr().out

    settings(JG_CACHE_DIR=tmp_path)
    return run


def test_verify_times_a_smaller_case_in_both_directions(verified):
    def failure(function, sample):
        return function == "measure" and sample.spec == "backward" and sample.case.name.count("halved") < 2 and FULL

    passed, results, output = verified("moe", failure)
    assert passed and "too large for this card" in output and "timed instead" in output
    assert results["forward"]["failure"] is results["backward"]["failure"] is None
    assert set() < set(results["backward"]["times"]) < set(results["forward"]["times"])
    forward = next(kernel for kernel in installed("moe", "portable") if kernel.serves("forward", "fine"))
    assert selection.torch_is_better(OPS["moe"], forward, "fine", CARD) is None


@pytest.mark.parametrize("stage", ["parity", "measure"])
def test_verify_skips_what_never_fits_and_goes_on(verified, stage):
    ran, large = [], cases_of(OPS["rope"], "parity" if stage == "parity" else "timed", ["any"])[0][0].name

    def failure(function, sample):
        ran.append((function, sample.spec, sample.case.name))
        return (
            function == stage
            and sample.case.name.removesuffix(", halved" * sample.case.name.count("halved")) == large
            and FULL
        )

    passed, results, output = verified("rope", failure)
    assert passed and f"too large for this card: {large}" in output
    assert all(result["failure"] is None for result in results.values())
    assert {name for function, _, name in ran if function == "parity"} == {
        case.name for case in OPS["rope"].cases if case.kind == "parity"
    }
    assert max(collections.Counter(ran).values()) <= 2


@pytest.mark.parametrize("reason", [FULL, "the process crashed, with exit code -9"])
def test_verify_on_a_full_card_stores_nothing_and_does_not_pass(verified, reason):
    passed, results, output = verified("rope", lambda *_: reason)
    assert (passed, results) == (False, {"forward": None, "backward": None})
    assert output.count("too little free memory") == 2 and "FAILED" not in output


def test_verify_still_stores_a_wrong_result(verified):
    passed, results, _ = verified("rope", lambda _, sample: sample.spec == "forward" and "output has error 0.5")
    assert not passed and "error 0.5" in results["forward"]["failure"] and results["backward"]["failure"] is None


def test_verify_does_not_pass_over_unreadable_evidence(verified, settings, tmp_path):
    user_kernel(tmp_path / "tree", "rope/portable/forward").with_suffix(".json").write_text("{")
    settings(JG_KERNEL_PATH=tmp_path / "tree")
    with pytest.warns(UserWarning, match="ignoring the kernel"):
        passed, _, output = verified("rope", lambda *_: None)
    assert not passed and "2 of 3 kernels passed" in output


def test_running_out_as_version_0_1_0_stored_it_is_ignored(settings, tmp_path):
    settings(JG_CACHE_DIR=tmp_path)
    results = {"a": {"failure": f"16384x4096: {FULL}", "times": None}, "b": {"failure": "wrong", "times": None}}
    write_record(selection.verified_path(CARD), {"format": 1, "kernels": results})
    assert list(selection.verified(CARD)) == ["b"]


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_halved_case_is_valid_and_smaller(op):
    for case in (case for case in op.cases if case.kind == "timed"):
        if smaller := fitting.halved(op, case):
            before, after = (Sample(op.name, "forward", each, 0).inputs("meta") for each in (case, smaller))
            validate(op, after)
            sizes = [sum(t.nbytes for t in op.forward.split(a)[0] if t is not None) for a in (before, after)]
            assert sizes[1] < sizes[0]
        else:
            assert op.name not in ("adamw", "moe", "linear_cross_entropy", "token_logprobs"), case.name
