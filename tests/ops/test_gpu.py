"""What only a GPU can show, through the public path."""

import contextlib
import gc
import os
import threading

import pytest
import torch
from support import (
    assert_near,
    assert_same_function,
    leaf,
    naive_attention,
    naive_rms_norm,
    needed_gradients,
    python,
)

import justgoal_kernels as jg
from justgoal_kernels.gate.baselines import gradients
from justgoal_kernels.gate.samples import Sample, reference
from justgoal_kernels.runtime.compilers import cache, cuda_backend
from justgoal_kernels.runtime.dispatch.dispatcher import DISPATCHERS
from justgoal_kernels.runtime.dispatch.explain import explain_inputs
from justgoal_kernels.runtime.specs.definition import OPS

pytestmark = pytest.mark.gpu

CASES = [
    pytest.param(op, case, id=f"{op.name} {case.name}", marks=[pytest.mark.large] * (case.pieces > 1))
    for op in OPS.values()
    for case in op.cases
    if case.kind == "parity" and op.backward and "fp8" not in op.name  # those are in test_fp8_kernels.py
]


@pytest.mark.parametrize("mode", [jg.strict, contextlib.nullcontext], ids=["strict", "default"])
@pytest.mark.parametrize(("op", "case"), CASES)
def test_every_case_from_forward_to_backward(op, case, mode):
    from justgoal_kernels.gate.guards import poison_free_memory

    gc.collect()
    torch.cuda.empty_cache()
    if case.pieces > 1 and torch.cuda.mem_get_info()[0] < 70 * 2**30:
        pytest.skip("needs 70 GiB of free GPU memory")
    sample = Sample(op.name, "forward", case, 0)
    args, grads = sample.draw("cuda")
    trainable, leaves = sample.trainable(args)
    if op.name == "dropout_attention" and mode is not jg.strict and explain_inputs(op, trainable).forward is None:
        pytest.skip("torch draws another mask")
    poison_free_memory()
    with mode():
        results = DISPATCHERS[op.name](*op.forward.split(trainable))
    graded = [index for index, grad in enumerate(grads) if grad is not None]
    values = [results[index].detach() for index in graded] + list(gradients(results, leaves, grads))
    del results

    precision = torch.float64 if args[0].dtype == torch.float32 else torch.float32
    exact = reference(op.forward, args, case.pieces, precision)
    later = DISPATCHERS[op.name].index_map.inputs(args, exact, grads, sample.needs(args))
    truths = [exact[index] for index in graded]
    truths += needed_gradients(sample, args, reference(op.backward, later, case.pieces, precision))
    # With scores near -120 the query's gradient is a small difference of large terms, for torch's kernels as well.
    ulps = 12 if "score_shift" in case.params else 2
    if case.params.get("channels") is True and "shared" in case.params:
        ulps = 4  # nearly parallel keys are rounded after their decay, which costs the reference itself 3 ulp
    if "limit" in case.params:
        ulps = 8  # rounding moves about one value in a thousand across the clamp, where the slope jumps
    if op.name == "linear_jsd" and "teacher_hidden" not in case.params:
        ulps = 16  # a close teacher's logits differ little from the student's, and both are rounded, as in torch
    if case.params.get("spread", 1) > 2**15:
        ulps = 24  # logits this large tie at the peak once they are rounded, which costs torch itself 17 ulp
    for value, truth in zip(values, truths, strict=True):
        coarsest = max(value.dtype, args[0].dtype, key=lambda dtype: torch.finfo(dtype).eps)
        # Rows are judged in pieces, so that a few wrong ones show. Sums over all rows are not: one element can cancel.
        pieces = case.pieces**2 if value.numel() > 2**24 else 1
        for piece, true_piece in zip(*(torch.atleast_1d(t).chunk(pieces) for t in (value, truth)), strict=True):
            assert_near(piece, true_piece, ulps, coarsest)


def block(x, weight, ids):
    with jg.strict():
        h = jg.rms_norm(x, None, weight, 1e-6).transpose(1, 2)
        return jg.attention(h, h, h, is_causal=True, document_ids=ids)


def naive_block(x, weight, ids):
    h = naive_rms_norm(x, weight).transpose(1, 2)
    return naive_attention(h, h, h, is_causal=True, document_ids=ids)


def inputs(length=300, device="cuda"):
    ids = torch.randint(0, 4, (2, length), device=device).sort().values
    return leaf(2, length, 4, 64, device=device), (0.3 * leaf(64, device=device)).detach().requires_grad_(), ids


def step(x, weight, ids):
    output = block(x, weight, ids)
    return output.detach(), *torch.autograd.grad(output, (x, weight), output.detach())


def test_no_host_synchronisation():
    x, weight, ids = inputs()
    offsets = torch.tensor([0, 100, 600], device="cuda", dtype=torch.int32)
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = step(x, weight, ids)[0]
        with jg.strict():
            jg.varlen_attention(*[x.flatten(0, 1)] * 3, offsets, offsets, 500, 500).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(output, naive_block(x.double(), weight.double(), ids))


def test_another_stream():
    x, weight, ids = inputs()
    expected, late = step(x, weight, ids), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        results = step(late.copy_(x.detach()).requires_grad_(), weight.detach().requires_grad_(), ids)
        assert all(map(torch.equal, results, expected))


def test_threads_share_a_plan():
    work = [inputs() for _ in range(4)]
    expected, agreed = [step(*each) for each in work], []

    def run(each, truth):
        agreed.extend(all(map(torch.equal, step(*each), truth)) for _ in range(20))

    threads = [threading.Thread(target=run, args=pair) for pair in zip(work, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 80


def test_a_tensor_on_another_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, weight, ids = inputs(device="cuda:1")
    assert_same_function(lambda x, w: block(x, w, ids), lambda x, w: naive_block(x, w, ids), x, weight)
    assert torch.cuda.current_device() == 0


def test_a_cuda_graph_replays_on_new_data():
    held, new, graph = inputs(), inputs(), torch.cuda.CUDAGraph()
    expected = step(*new)
    with torch.cuda.graph(graph):
        results = step(*held)
    for tensor, value in zip(held, new, strict=True):
        tensor.detach().copy_(value.detach())
    graph.replay()
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("mode", [jg.strict, contextlib.nullcontext], ids=["strict", "default"])
def test_deterministic_mode_repeats_bit_for_bit(mode):
    q, k, v, grad = (leaf(2, 8, 1500, 128) for _ in range(4))
    torch.use_deterministic_algorithms(True)
    try:
        with mode():
            runs = [torch.autograd.grad(jg.attention(q, k, v, is_causal=True), (q, k, v), grad) for _ in range(30)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


def test_new_lengths_compile_nothing(settings, monkeypatch):
    keys, fetch = set(), cache.fetch
    settings()
    monkeypatch.setattr(cache, "fetch", lambda key, build: keys.add(key) or fetch(key, build))
    step(*inputs(1024))
    first = set(keys)
    for length in (1025, 512, 1, 7):
        step(*inputs(length))
    assert keys == first != set()


def test_kernels_built_ahead_by_nvcc_run(tmp_path):
    if not cuda_backend.toolchain() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs ninja, nvcc and an sm90 card")
    python("-m", "justgoal_kernels", "precompile", "rms_norm", "--shape", "width=4096", JG_CACHE_DIR=tmp_path)
    built = set(os.listdir(tmp_path / "binaries"))
    program = "from support import *; from test_norms import strict_norm as f; "
    program += "assert_same_function(f, naive_rms_norm, leaf(999, 4096), leaf(4096))"
    python("-c", program, cwd=os.path.dirname(__file__), JG_CACHE_DIR=tmp_path)
    assert set(os.listdir(tmp_path / "binaries")) == built
