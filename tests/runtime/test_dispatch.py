"""Selection, fallback, and the switches that steer them."""

import contextlib
import warnings

import pytest
import torch
from support import DEVICE, assert_near, assert_same_function, leaf, naive_rms_norm, python, user_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import justgoal_kernels as jg
from justgoal_kernels.runtime.dispatch import dispatcher, memo, selection
from justgoal_kernels.runtime.errors import UsageError
from justgoal_kernels.runtime.plans.target import TARGETS, target_of
from justgoal_kernels.runtime.specs.definition import OPS
from justgoal_kernels.runtime.stored.files import write_record
from justgoal_kernels.runtime.stored.tree import installed

kernels = pytest.mark.kernels
FORWARD, BACKWARD = "rms_norm/portable/forward", "rms_norm/portable/backward"


def norm(x, weight=None):
    return jg.rms_norm(x, None, weight, 1e-6)


def test_importing_starts_no_cuda_and_no_compiler():
    program = "import sys, torch, justgoal_kernels; "
    program += "print(torch.cuda.is_initialized(), 'triton' in sys.modules, 'torch._dynamo' in sys.modules)"
    assert python("-c", program).stdout.split() == ["False"] * 3


def test_strict_raises_with_the_reason_and_then_ends():
    x = torch.ones(2, 8, dtype=torch.float64)
    with pytest.raises(jg.FallbackError, match="rms_norm would fall back") as raised, jg.strict():
        norm(x)
    explanation = jg.explain(jg.rms_norm, x)
    assert explanation.forward is None
    assert explanation.reason in str(raised.value)
    assert explanation == jg.explain("rms_norm", x)
    assert_near(norm(x), naive_rms_norm(x))


def test_explain_rejects_what_is_no_op():
    with pytest.raises(TypeError, match="one of this library's ops"):
        jg.explain(torch.sin, torch.ones(1))
    with pytest.raises(UsageError, match="unknown op 'norm'"):
        jg.explain("norm")


def test_explain_says_so_where_a_public_function_needs_no_kernel():
    x = torch.ones(4, 4)
    assert str(jg.explain(jg.linear, x, x)).startswith("linear: torch, because")
    assert str(jg.explain(jg.lora_linear, x, x, x, x)).startswith("lora_linear: torch, because")


def test_a_tensor_subclass_goes_to_torch():
    class Marked(torch.Tensor):
        pass

    x = torch.randn(2, 8, device=DEVICE)
    y = norm(x.as_subclass(Marked))
    assert type(y) is Marked
    assert_near(y.as_subclass(torch.Tensor), naive_rms_norm(x.double()))


@pytest.mark.parametrize(
    ("arch", "expected"),
    [("sm90", ["sm90", "portable"]), ("sm80", ["portable"]), ("portable", ["portable"])],
)
def test_the_exact_architecture_comes_first(arch, expected):
    assert [kernel.arch for kernel in installed("rms_norm", arch) if kernel.serves("forward", "wide")] == expected


def never_slower(op, shape_class, target):
    forward = next(kernel for kernel in installed(op, target.arch) if kernel.serves("forward", shape_class))
    return selection.torch_is_better(OPS[op], forward, shape_class, target)


def test_the_evidence_keeps_hopper_on_our_kernels():
    for name in OPS["attention"].classes:
        assert never_slower("attention", name, TARGETS["sm90"]) is None
    assert never_slower("rms_norm", "wide", TARGETS["sm90"]) is None


def test_an_untimed_card_keeps_fused_attention_with_torch_until_it_is_verified(settings, tmp_path):
    card = TARGETS["sm80"]._replace(name="Some Card")
    settings(JG_CACHE_DIR=tmp_path)
    assert "jg verify" in never_slower("attention", "d128", card)
    assert never_slower("attention", "d128-extras", card) is None
    assert never_slower("rms_norm", "wide", card) is None

    for us, reason in ((1.0, None), (3.0, "torch's own kernel is 1.50x as fast on the class d128")):
        result = {"failure": None, "times": {"case": {"class": "d128", "us": us, "torch": 2.0}}}
        results = {kernel.key: result for kernel in installed("attention")}
        write_record(selection.verified_path(card), {"format": 1, "kernels": results})
        settings()
        assert never_slower("attention", "d128", card) == reason


@kernels
def test_a_kernel_that_failed_verification_is_not_selected(settings, tmp_path):
    settings(JG_CACHE_DIR=tmp_path)
    results = {kernel.key: {"failure": "wrong output"} for kernel in installed("rms_norm")}
    write_record(selection.verified_path(target_of(leaf(1).device)), {"format": 1, "kernels": results})
    assert "failed `jg verify` on this card (wrong output)" in jg.explain(jg.rms_norm, leaf(2, 8)).reason


@kernels
def test_explain_names_both_kernels():
    explanation = jg.explain(jg.rms_norm, leaf(2, 769))
    assert (explanation.forward, explanation.backward, explanation.reason) == (FORWARD, BACKWARD, None)
    q, offsets = leaf(8, 2, 16), torch.tensor([0, 8], device=DEVICE)
    arch = "sm90" if DEVICE == "cuda" and torch.cuda.get_device_capability() == (9, 0) else "portable"
    assert f"forward attention/{arch}/" in str(jg.explain(jg.varlen_attention, q, q, q, offsets, offsets, 8, 8))


@kernels
@pytest.mark.parametrize(
    ("setting", "disabled"),
    [("1", True), ("TRUE", True), ("attention, rms_norm", True), ("varlen_attention", False), ("0", False)],
)
def test_jg_disable(settings, setting, disabled):
    settings(JG_DISABLE=setting)
    assert (jg.explain(jg.rms_norm, leaf(2, 8)).reason == "JG_DISABLE is set") == disabled
    assert ("Direct" not in type(norm(leaf(2, 8)).grad_fn).__name__) == disabled


def test_a_mistyped_op_in_jg_disable_is_an_error(settings):
    settings(JG_DISABLE="rmsnorm")
    with pytest.raises(UsageError, match=r"JG_DISABLE .* unknown op 'rmsnorm'"):
        norm(torch.ones(2, 8))


@kernels
def test_a_missing_kernel_path_is_an_error(settings, tmp_path):
    settings(JG_KERNEL_PATH=tmp_path / "absent")
    with pytest.raises(UsageError, match=r"JG_KERNEL_PATH names .*absent"):
        norm(leaf(2, 8))


@kernels
def test_a_users_tree_comes_first_where_it_accepts_the_call(settings, tmp_path):
    def edit(text):
        text = text.replace("def supports() ->", "def supports(input) ->")
        text = text.replace("    return None\n", '    return None if input.shape[1] == 64 else "only 64"\n')
        return text.replace("x * r *", "2 * x * r *")

    path = user_kernel(tmp_path, FORWARD, edit)
    settings(JG_KERNEL_PATH=tmp_path)
    with jg.strict():
        for width, factor in ((64, 2), (32, 1)):
            x = leaf(3, width)
            assert_near(norm(x), factor * naive_rms_norm(x.double()))
        assert jg.explain(jg.rms_norm, leaf(3, 64)).forward == str(path.with_suffix(""))


@kernels
@pytest.mark.parametrize("shipped", [FORWARD, BACKWARD])
@pytest.mark.parametrize("fault", ["import", "launch", "edited"])
def test_a_broken_kernel_falls_back_with_one_warning_or_raises_under_strict(settings, tmp_path, shipped, fault):
    edits = {
        "import": ("import triton\n", "import absent\n"),
        "launch": ("= input.shape", "= 1 / 0"),
        "edited": ("", ""),
    }
    path = user_kernel(tmp_path, shipped, lambda text: text.replace(*edits[fault]))
    if fault == "edited":
        path.write_text(path.read_text() + "EXTRA = 1\n")
    settings(JG_KERNEL_PATH=tmp_path)
    with jg.strict(), pytest.raises(jg.FallbackError, match="failed to compile or load"):
        norm(leaf(3, 64)).sum().backward()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows, width in ((3, 64), (4, 64), (3, 769)):
            assert_same_function(norm, naive_rms_norm, leaf(rows, width), leaf(width))
    assert len([each for each in caught if str(path.with_suffix("")) in str(each.message)]) == 1


@kernels
def test_strict_binds_a_backward_that_runs_after_it(settings, tmp_path):
    user_kernel(tmp_path, BACKWARD, lambda text: text.replace("= input.shape", "= 1 / 0"))
    settings(JG_KERNEL_PATH=tmp_path)
    with jg.strict():
        y = norm(leaf(3, 64))
    with pytest.raises(jg.FallbackError, match="backward"):
        y.sum().backward()


@kernels
def test_a_backward_with_no_working_kernel_uses_the_reference(settings, monkeypatch):
    load = selection.load
    settings()
    monkeypatch.setattr(
        selection, "load", lambda op, spec, *rest: load(op, spec, *rest) if spec is op.forward else "no"
    )
    assert_same_function(norm, naive_rms_norm, leaf(3, 64), leaf(64))


@pytest.mark.parametrize("evidence", ["{", '{"format": 99}', '{"format": 2}', None])
def test_a_kernel_without_readable_evidence_is_ignored_with_a_warning(settings, tmp_path, evidence):
    path = user_kernel(tmp_path, FORWARD).with_suffix(".json")
    path.unlink() if evidence is None else path.write_text(evidence)
    settings(JG_KERNEL_PATH=tmp_path)
    with pytest.warns(UserWarning, match=r"ignoring the kernel .*forward\.json"):
        assert not any(kernel.path.is_relative_to(tmp_path) for kernel in installed("rms_norm"))


@kernels
def test_remembered_signatures_are_bounded(settings, monkeypatch):
    settings()
    monkeypatch.setattr(memo, "MAX_KEYS", 4)
    with jg.strict():
        for rows in range(1, 12):
            assert_same_function(norm, naive_rms_norm, leaf(rows, 16))
    assert 0 < len(dispatcher.DISPATCHERS["rms_norm"].backward._runners.values) <= 4


@kernels
def test_a_remembered_call_is_not_mistaken_for_one_that_only_looks_like_it():
    base, weight = leaf(2 * 16 * 16 + 1), leaf(16)
    views = [
        lambda t: t[:256].view(16, 16),
        lambda t: t[1:257].view(16, 16),
        lambda t: t[:256].view(16, 16).T,
        lambda t: t[:512].view(16, 32)[:, :16],
        lambda t: t[1:513].view(16, 32)[:, :16],
        lambda t: t[:256].view(16, 16)._neg_view(),
        lambda t: t[:256].view(16, 16).float(),
    ]
    with jg.strict():
        for view in views * 2:
            assert_same_function(*(lambda x, w, f=f, v=view: f(v(x), w) for f in (norm, naive_rms_norm)), base, weight)


@kernels
def test_a_dispatch_mode_sees_calls_that_are_remembered():
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    x = leaf(3, 16)
    for mode in (contextlib.nullcontext, Recorder, Recorder):
        with jg.strict(), mode():
            torch.autograd.grad(norm(x), x, x.detach())
    expected = ["justgoal.rms_norm_forward.default", "justgoal.rms_norm_backward.default"]
    assert [name for name in seen if "justgoal" in name] == expected * 2


@kernels
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_torch_jit_traces_torchs_ops_in_place_of_a_remembered_kernel():
    x, other = leaf(3, 16), leaf(3, 16) + 1
    with jg.strict():
        norm(x)
    assert_near(torch.jit.trace(norm, (x,), check_trace=False)(other), naive_rms_norm(other.double()))


def test_a_call_that_repeats_a_tensor_is_remembered_too():
    x, y, table = torch.ones(3), torch.ones(3), memo.Memo()
    table.get("options", (x, None, x, x), lambda: "route")
    calls = [(x, None, x, x), (x, None, y, y), (x, None, x, y.double())]
    assert [table.recent("options", tensors) for tensors in calls] == ["route", "route", None]
