"""Hopper's tensor-core kernels on the CPU, on random calls, with the Triton steps of their plans in the interpreter."""

import contextlib
import dataclasses
import functools
import itertools

import emulator
import pytest
import test_attention_dropout
import test_attention_gpu
import test_delta
import test_isolation
import torch
from random_calls import check, draw
from random_calls.dice import Dice
from support import (
    Route,
    assert_near,
    assert_same_function,
    labels,
    leaf,
    naive_attention,
    naive_grouped_mm,
    naive_loss,
    patch_kernel_file,
    pretend_admitted,
    strictly,
    weight,
    wide,
)

import justgoal_kernels as jg
from justgoal_kernels import launch
from justgoal_kernels.gate.candidate import Candidate
from justgoal_kernels.gate.samples import Sample
from justgoal_kernels.ops.losses import kept
from justgoal_kernels.runtime.plans.target import INTERPRETER, INTERPRETING, Target
from justgoal_kernels.runtime.specs.cases import Case
from justgoal_kernels.runtime.specs.definition import find_op
from justgoal_kernels.runtime.stored.files import GENERATED
from justgoal_kernels.runtime.stored.sources import Source, files_in
from justgoal_kernels.runtime.stored.tree import installed

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not INTERPRETING, reason="needs TRITON_INTERPRET=1")]


class EmulatedCard(Target):
    interpreted = True


@pytest.fixture
def emulate(tmp_path, settings, monkeypatch):
    """Has an op run on its kernels for sm90, or on those given. Returns a list that gets each CUDA launch."""

    def install(op, seed, kernels=None):
        launched, card = [], EmulatedCard(*INTERPRETER._replace(sm_count=6 if seed % 2 else 2))
        shipped = {each.path.stem: Candidate.of(each) for each in installed(op) if each.arch == "sm90"}
        for name, kernel in (kernels or shipped).items():
            pretend_admitted(tmp_path, dataclasses.replace(kernel, name=name, arch="portable"))
        settings(JG_KERNEL_PATH=tmp_path)
        monkeypatch.setattr(launch, "CudaProgram", lambda *args: launched.append(args) or emulator.emulated(*args))
        monkeypatch.setattr(launch, "target", lambda: card)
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
@pytest.mark.parametrize("options", [{"reduction": "sum"}, {"reduction": "sum", "softcap": 2.0, "z_loss": 0.01}])
def test_the_exponentials_that_the_loss_keeps(options, emulate, monkeypatch):
    """float16 has the range for these logits."""
    monkeypatch.setattr(kept, "DTYPE", torch.float16)
    patch_kernel_file(monkeypatch, "linear_cross_entropy/sm90/epilogue.py", suits_epilogue=lambda *_: True)
    launched, target = emulate("linear_cross_entropy", 0), labels(200, 301)
    assert_same_function(
        lambda x, w: strictly(jg.linear_cross_entropy)(x / 2, w, target, skip_ignored=False, **options),
        lambda x, w: naive_loss(x / 2 @ w.T, target, **options),
        leaf(200, 72),
        weight(301, 72),
    )
    assert launched


ON_THE_MAINLOOP = """
from generated._shared.gemm.hopper import HopperGemm
from justgoal_kernels.launch import CudaFile

def supports():
    return None

def launch(mat_a, mat_b, offs, output):
    HopperGemm(CudaFile(__file__), 2).k_grouped(mat_a.T, mat_b, output, offs)
"""


def on_the_mainloop():
    """A kernel for `grouped_mm` that is the shared mainloop alone. The shipped one has a k-loop of its own."""
    name, cuda = "grouped_mm/sm90/forward", '#include "_shared/gemm/grouped.cuh"'
    source = Source.at(f"{name}.py", files_in(GENERATED) | {f"{name}.py": ON_THE_MAINLOOP, f"{name}.cu": cuda})
    shipped = next(kernel for kernel in installed("grouped_mm", "sm90") if kernel.serves("forward", "sums"))
    return {"forward": Candidate.of(shipped).with_source(source)}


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
    emulate("grouped_mm", 0, on_the_mainloop())
    monkeypatch.setattr(emulator, "translate", lambda text: translate(text.replace(right, wrong)))
    monkeypatch.setattr(emulator, "_load", functools.cache(emulator._load.__wrapped__))
    a, b = leaf(950, 72).T, leaf(950, 136)
    with pytest.raises(AssertionError, match=words) if words else contextlib.nullcontext():
        assert_near(strictly(jg.grouped_mm)(a, b, offs=offs), naive_grouped_mm(*wide(a, b), offs))


@pytest.mark.slow
@pytest.mark.parametrize("resident", [3, 1], ids=["every cluster", "one cluster at a time"])
def test_the_mainloop_takes_its_tiles_from_a_queue(resident, emulate, monkeypatch):
    """There are more tiles than the queue has slots, and some have no k-loop."""
    patch_kernel_file(monkeypatch, "_shared/gemm/tile_queue.py", LEAST_WORK=0)
    monkeypatch.setattr(emulator, "RESIDENT", resident)
    launched, offs = emulate("grouped_mm", 1, on_the_mainloop()), torch.tensor([9, 9, 9, 150, 160, 160, 170, 200])
    a, b = leaf(200, 72).T, leaf(200, 24)
    assert_near(strictly(jg.grouped_mm)(a, b, offs=offs), naive_grouped_mm(*wide(a, b), offs))
    assert [args[1] for args in launched] == ["clear_tile_counters", "k_grouped_gemm"]


@pytest.mark.slow
@pytest.mark.parametrize("resident", [3, 1], ids=["every cluster", "one cluster at a time"])
def test_the_grouped_gemm_keeps_nan_in_its_group(resident, emulate, monkeypatch):
    """Groups end in the first k-block, are empty, or span two tiles. Every other one holds NaN, as does the tail."""
    launched, ends, rows = emulate("grouped_mm", 1), [5, 30, 30, 31, 330, 394, 411], 430
    monkeypatch.setattr(emulator, "RESIDENT", resident)
    offs, spoiled = torch.tensor(ends), torch.zeros(rows, dtype=torch.bool)
    for start, end in list(itertools.pairwise([0, *ends, rows]))[1::2]:
        spoiled[start:end] = True
    tensors = [leaf(*shape).detach() for shape in [(rows, 72), (len(ends), 72, 24), (rows, 24)]]
    truths = test_isolation.results(functools.partial(naive_grouped_mm, offs=offs), wide(*tensors))
    tensors[0][spoiled] = tensors[1][1::2] = tensors[2][spoiled] = torch.nan
    values = test_isolation.results(functools.partial(strictly(jg.grouped_mm), offs=offs), tensors)
    for value, truth in zip(values[:2], truths, strict=False):
        assert_near(value[~spoiled], truth[~spoiled])
        assert value[: ends[-1]][spoiled[: ends[-1]]].isnan().all() and not value[ends[-1] :].any()
    assert_near(values[2][::2], truths[2][::2])
    assert values[2][1::2].isnan().all()
    assert len(launched) == 4  # the queue and the GEMM, each way


@pytest.mark.slow
def test_the_grouped_gemm_on_more_groups_than_threads(emulate):
    launched, offs = emulate("grouped_mm", 1), torch.randint(200, (150,)).sort().values
    functions = (functools.partial(each, offs=offs) for each in (strictly(jg.grouped_mm), naive_grouped_mm))
    assert_same_function(*functions, leaf(210, 8), leaf(150, 8, 8).detach())
    assert len(launched) == 4


@pytest.mark.slow
def test_a_random_call_with_packed_heads(example, emulate):
    """Few of attention's random calls are large enough for that kernel."""
    launched = emulate("attention", example, {"forward": test_attention_gpu.always_packing_gqa()})
    dice = Dice(example, "cpu", [torch.float16], tiled=True)
    group, queries, keys = dice.size(7, 7), 17 + dice.size(150, 300), 1 + dice.size(384, 384, 128)
    options = {"is_causal": dice.flip(0.75), "window_size": (dice.choice([-1, 30, 200]), -1), "return_lse": True}
    options["align"] = dice.choice(["top_left", "bottom_right"])
    dim, value_dim = dice.choice([80, 128]), dice.choice([72, 128])
    sizes = [(group, queries, dim), (1, keys, dim), (1, keys, value_dim)]
    q, k, v = (dice.noise(1, *each).half() for each in sizes)
    results = strictly(jg.attention)(q, k, v, **options), naive_attention(*wide(q, k, v), **options)
    for value, truth in zip(*results, strict=True):
        assert_near(value, truth, dtype=torch.float16)
    assert launched[-1][1] == "attention_forward_pack_gqa"


@pytest.mark.slow
@pytest.mark.parametrize("resident", [6, 1], ids=["every block", "one block at a time"])
def test_attention_with_an_odd_group_and_narrow_heads(resident, emulate, monkeypatch):
    """The forward pairs heads across rows, and the backward splits the group into parts."""
    backward = next(Candidate.of(each) for each in installed("attention", "sm90") if each.serves("backward", "d128"))
    passes = backward.files[name := "_shared/hopper_attention/passes.py"].replace(
        "== torch.bfloat16", "== torch.float16"
    )
    split = dataclasses.replace(backward, files={**backward.files, name: passes})
    launched = emulate("attention", 1, {"forward": test_attention_gpu.always_packing_gqa(), "backward": split})
    monkeypatch.setattr(emulator, "RESIDENT", resident)
    functions = (functools.partial(each, is_causal=True) for each in (strictly(jg.attention), naive_attention))
    assert_same_function(*functions, leaf(1, 3, 300, 80), leaf(1, 1, 300, 80), leaf(1, 1, 300, 72))
    assert [args[1:3] for args in launched[1:]] == [
        ("attention_forward_pack_gqa", (6, 1, 1)),
        ("attention_backward", (6, 1, 1)),  # every SM, which three key tiles would not fill
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "softcap"), [(64, None), (80, 3.0)], ids=["fused backward", "two passes"])
def test_attention_with_dropout(dim, softcap, emulate):
    launched = emulate("dropout_attention", 0)
    tensors = leaf(2, 2, 70, dim), leaf(2, 1, 141, dim), leaf(2, 1, 141, dim)
    test_attention_dropout.check(*tensors, is_causal=True, align="bottom_right", softcap=softcap)
    assert {"attention_forward", "attention_backward"} <= {args[1] for args in launched}


# The heads and key heads, the queries and keys, and whether the call is causal.
PLAIN_CALLS = {"causal": (4, 1, 200, 200, True), "no groups": (1, 1, 330, 330, True), "full": (2, 1, 70, 384, False)}


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAIN_CALLS)
@pytest.mark.parametrize("packs_gqa", [False, True], ids=["one head", "packed heads"])
def test_attention_rescales_for_a_sink_at_the_first_key(name, packs_gqa, emulate, monkeypatch):
    """Hopper's kernels come to that key last, and its weight would overflow float16. The class is d128."""
    launched = emulate("attention", 1, {"forward": test_attention_gpu.always_packing_gqa()} if packs_gqa else None)
    heads, key_heads, queries, keys, causal = PLAIN_CALLS[name]
    monkeypatch.setattr(emulator, "RESIDENT", 2)
    q, k, v = (leaf(1, *sizes, 80).detach() for sizes in [(heads, queries), (key_heads, keys), (key_heads, keys)])
    q[..., 0], k[..., 0] = torch.linspace(-4, 12, queries), 0
    k[:, :, 0, 0] = 16
    output = strictly(jg.attention)(q, k, v, is_causal=causal, enable_gqa=True)
    assert_near(output, naive_attention(*wide(q, k, v), is_causal=causal))
    assert launched[-1][1] == ("attention_forward_pack_gqa" if packs_gqa else "attention_forward")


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
def test_the_delta_rule_on_more_documents_than_sms(emulate):
    """The walk sorts 32 documents at a time, and many of these have equal lengths. It clears the long tail too."""
    launched, lengths = emulate("gated_delta_rule", 0), [7 * index % 5 for index in range(35)]
    call = test_delta.draw("cpu", torch.float16, sequences=lengths, states=True, unused=700, dim=72)
    values = test_delta.call(strictly(jg.gated_delta_rule), call)(*call[:6])
    truths = test_delta.call(test_delta.naive_delta_rule, call)(*wide(*call[:6]))
    for value, truth in zip(values, truths, strict=True):
        assert_near(value, truth, dtype=torch.float16)
    assert launched[-1][1] == "walk"


@pytest.mark.slow
@pytest.mark.parametrize("packing", [test_isolation.on_documents, test_isolation.on_sequences])
@pytest.mark.parametrize("softcap", [None, 3.0], ids=["fused backward", "two passes"])
def test_attention_keeps_nan_in_its_document(packing, softcap, emulate):
    launched, route = emulate("attention", 0), Route("cpu", torch.float16)
    attend = packing(route, is_causal=True, softcap=softcap)
    place, counts = (test_isolation.MIDDLE, True) if softcap is None else (test_isolation.TAIL, False)
    test_isolation.check(attend, test_isolation.heads(route), place, counts)
    assert {"attention_forward", "attention_backward"} <= {args[1] for args in launched}


@pytest.mark.slow
@pytest.mark.parametrize("packing", [test_isolation.on_documents, test_isolation.on_sequences])
@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_packed_heads_keep_one_bad_value_in_its_document(packing, junk, emulate):
    """That kernel looks for it in half of its rows."""
    launched = emulate("attention", 0, {"forward": test_attention_gpu.always_packing_gqa()})
    route, place = Route("cpu", torch.float16), test_isolation.MIDDLE
    attend, (q, k, v, _) = packing(route, is_causal=True), (each.detach() for each in test_isolation.heads(route, 80))
    clean, v[place.start, 0, 77] = attend(q, k, v), junk
    output = attend(q, k, v)
    assert not output[place, :, 77].isfinite().any()
    output[place] = clean[place]
    assert_near(output, clean.double(), ulps=2)
    assert launched[-1][1] == "attention_forward_pack_gqa"


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["dealt out", "queued", "queued, one block at a time"])
def test_paged_prefill(schedule, emulate, monkeypatch):
    """The planner reads 32 sequences at a time, so there are more."""
    if queued := schedule != "dealt out":
        patch_kernel_file(monkeypatch, "_shared/gemm/tile_queue.py", LEAST_WORK=0)
    if schedule.endswith("at a time"):
        monkeypatch.setattr(emulator, "RESIDENT", 1)
    launched = emulate("paged_attention", 0)
    sizes = {"lengths": (0, *[3] * 32, 300), "queries": (0, *[2] * 32, 200), "heads": 3, "key_heads": 1, "tail": 3}
    a = Sample("paged_attention", "forward", Case("", "parity", sizes | {"dtype": torch.float16}), 0).inputs("cpu")
    output = strictly(jg.paged_attention)(*a[:5], cu_seq_q=a.cu_seq_q, max_q=a.max_q)
    assert_near(output, find_op("paged_attention").forward.reference(a)[0].double())
    assert [args[1] for args in launched] == ["clear_tile_counters"] * queued + ["prefill", "report"]
