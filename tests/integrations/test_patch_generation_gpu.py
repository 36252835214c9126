"""Replayed generation on the kernels, in bfloat16, and what only real CUDA graphs can show."""

import contextlib
import copy
import gc
import threading

import generating
import pytest
import torch
from families import FAMILIES, HYBRIDS
from generating import assert_same, generate, pair, prompts, reason

import justgoal_kernels as jg
from justgoal_kernels.integrations.transformers import decode_cache

pytestmark = pytest.mark.gpu
LENGTHS = (70, 9, 33, 50)


@pytest.fixture
def counts(monkeypatch):
    return generating.counting(monkeypatch)


def assert_as_close_as_unpatched(model, patched, exact):
    """Each model is led along the tokens of the exact one."""
    truth = generate(exact, 40, inputs := prompts(LENGTHS))
    tokens = truth.sequences[:, max(LENGTHS) :].T

    def lead(so_far, scores):
        return torch.zeros_like(scores).scatter(1, tokens[so_far.shape[1] - max(LENGTHS)][:, None], 1.0)

    ours, theirs = (
        (torch.stack(generate(each, 40, inputs, logits_processor=[lead]).logits) - torch.stack(truth.logits)).norm()
        for each in (patched, model)
    )
    assert ours < 2 * theirs


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5_text", "qwen3_next"])
def test_bfloat16_logits_are_as_close_to_float32_as_unpatched(family, counts):
    model, patched, report = pair(family, None, "eager", width=256, **HYBRIDS.get(family, {}))
    exact = copy.deepcopy(model.bfloat16()).float()
    assert_as_close_as_unpatched(model, patched.bfloat16(), exact)
    assert (reason(report), counts.captures, counts.replays) == (None, 1, 39)


@pytest.mark.parametrize("base", ["bfloat16", "nf4", "dora"])
def test_adapters_are_replayed_on_the_kernels(base, counts):
    peft, (model, _, _) = pytest.importorskip("peft"), pair(width=256)
    if base == "nf4":
        pytest.importorskip("bitsandbytes")
        from bench.models import _in_nf4

    settings = {"r": 8, "target_modules": "all-linear", "init_lora_weights": False, "use_dora": base == "dora"}
    model = _in_nf4(model.bfloat16(), "cuda") if base == "nf4" else model.bfloat16()
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    report = jg.patch(patched := copy.deepcopy(model))
    exact = copy.deepcopy(model)
    for module in exact.modules():
        vars(module).update({"compute_dtype": torch.float32} if "compute_dtype" in vars(module) else {})
    for parameter in exact.parameters():
        parameter.data = parameter.data.float() if parameter.is_floating_point() else parameter.data
    assert_as_close_as_unpatched(model, patched, exact)
    assert (reason(report), counts.replays) == (None, 39)


def test_memory_does_not_grow_from_call_to_call(counts):
    patched, marks = pair(graphs=None, width=256)[1].bfloat16(), []
    gc.collect()  # what earlier tests left would go at some later time
    for _ in range(12):
        generate(patched, 20, prompts(LENGTHS))
        marks.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert counts.captures == 12 and len(set(marks[2:])) == 1


def test_another_stream_gets_the_ordinary_steps(counts):
    model, patched, report = pair()
    expected = generate(model)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(generate(patched), expected)
    assert counts.replays == 0 and "default stream" in reason(report)


def test_two_threads_generate_at_once_on_one_model_beside_a_third_that_draws(counts):
    (model, patched, _), found, done = pair(), {}, threading.Event()
    generate(patched)

    def work(seed):
        options = generating.GREEDY | generating.WITH_ALL | prompts(seed=seed)
        found[seed] = [patched.generate(max_new_tokens=30, **options) for _ in range(3)]

    def draw():
        while not done.wait(0.001):
            torch.rand(4, device="cuda").sum().item()
        found["drew"] = True

    workers = [threading.Thread(target=work, args=(seed,)) for seed in (1, 2)]
    for thread in (drawing := threading.Thread(target=draw), *workers):
        thread.start()
    for thread in workers:
        thread.join()
    done.set()
    drawing.join()
    assert found.pop("drew") and len(found) == 2 and (counts.captures, counts.replays) == (7, 5 + 6 * 29)
    for seed, outputs in found.items():
        for output in outputs:
            assert_same(output, generate(model, 30, prompts(seed=seed)))


def test_generation_goes_on_after_another_thread_has_spoilt_a_capture(counts, monkeypatch):
    model, patched, _ = pair()
    generate(patched)
    confirm, threads = decode_cache.Buffers.confirm, []

    def synchronize():
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()

    def disturbed(*args):
        if not threads:
            threads.append(threading.Thread(target=synchronize))
            threads[0].start()
            threads[0].join()
        confirm(*args)

    monkeypatch.setattr(decode_cache.Buffers, "confirm", disturbed)
    assert_same(generate(patched, 10), generate(model, 10))
    assert (counts.captures, counts.replays) == (2, 5 + 5)


def test_a_compiled_forward_stays_the_compilers(counts):
    model, patched, _ = pair()
    patched.forward = torch.compile(patched.forward, backend="eager", dynamic=True)
    assert_same(generate(patched, 4), generate(model, 4))
    assert counts.replays == 0
