"""The quantised copies that a patched model keeps of its weights. It must give the bits of one that keeps none."""

import copy
import functools
import gc
import pickle
import weakref
from types import SimpleNamespace

import pytest
import recorded_graphs
import torch
from fp8_models import DTYPE, EVERY_LAYER, ON_GPU, WHERE, gradients, inputs, model_of, reasons
from test_patch_fp8 import CHANGES, assert_identical, kernels_only_on_a_gpu, patched  # noqa: F401
from test_patch_fp8_lora import adapted
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import justgoal_kernels as jg
from justgoal_kernels.integrations.graphs import layer, sizes
from justgoal_kernels.integrations.patch.fp8 import copies, room
from justgoal_kernels.integrations.patch.fp8.copies import PART
from justgoal_kernels.runtime.dispatch.modes import observed

WITHOUT = EVERY_LAYER | {"skip": PART}
AMPLE = room.Usage(capacity=2**40, peak=2**30, allocated=2**29, ran_out=False)
FULL = AMPLE._replace(peak=2**40)
MEASURED, MIN_WORK = room.usage, copies.MIN_WORK


@pytest.fixture(autouse=True)
def memory(monkeypatch):
    """Its `usage` is what a review finds. No other test's weights count, and calls of any size use copies."""
    found = SimpleNamespace(usage=AMPLE)
    monkeypatch.setattr(room, "is_measured", lambda device: True)
    monkeypatch.setattr(room, "usage", lambda device: found.usage)
    monkeypatch.setattr(copies, "_entries", weakref.WeakSet())
    monkeypatch.setattr(copies, "MIN_WORK", 0)
    return found


def held():
    return [each.held.copies for each in copies._entries if each.held]


def mlp(options=EVERY_LAYER, dtype=DTYPE):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(32, 144), nn.Tanh(), nn.Linear(144, 32)).to(WHERE, dtype)
    return model, jg.patch(model, **options)


def rows(dtype=DTYPE):
    return torch.randn(160, 32, generator=torch.Generator().manual_seed(2)).to(WHERE, dtype).requires_grad_()


def step(model, run=None, dtype=DTYPE):
    output = (run or model)(x := rows(dtype))
    found = torch.autograd.grad(output.square().sum(), [x, *model.parameters()])
    return dict(enumerate([output.detach(), *found]))


def warm(options=EVERY_LAYER):
    model, report = mlp(options)
    for _ in range(2):
        step(model)
    return model, report


def both(scenario):
    """It gives tensors by name, which must be the same with copies as without."""
    model, _ = warm()
    assert len(held()) == 2
    assert_identical(scenario(model), scenario(warm(WITHOUT)[0]))


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def lora_on_experts(model):
    return adapted(model, target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])


@pytest.mark.parametrize(
    ("family", "prepare", "count"),
    [
        ("llama", lambda model: model, 7),
        ("gpt2", lambda model: model, 4),
        ("qwen3_moe", lambda model: model, 6),
        ("llama", adapted, 7),
        ("llama", functools.partial(checkpointed, reentrant=False), 7),
        ("llama", functools.partial(checkpointed, reentrant=True), 7),
        ("qwen3_moe", functools.partial(checkpointed, reentrant=False), 6),
        pytest.param("gpt_oss", functools.partial(checkpointed, reentrant=False), 6, marks=pytest.mark.slow),
        pytest.param("llama4_text", lambda model: model, 9, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", lora_on_experts, 6, marks=pytest.mark.slow),
        pytest.param("llama", lambda model: adapted(checkpointed(model, False)), 7, marks=pytest.mark.slow),
    ],
)
def test_every_product_reads_the_copies_from_the_second_step_on(family, prepare, count):
    model, plain = (prepare(model_of(family)) for _ in range(2))
    report, other = (
        jg.patch(each, graphs=False, **options) for each, options in ((model, EVERY_LAYER), (plain, WITHOUT))
    )
    gradients(model)
    assert not held() and PART not in repr(report)
    for _ in range(2):
        assert_identical(gradients(model), gradients(plain))
        CHANGES["data"]([*model.parameters(), *plain.parameters()])
    assert len(held()) == count and report.swapped[PART] and not reasons(report, PART) and PART not in repr(other)
    calls = []
    with observed(lambda op, args: op.name.startswith("fp8") and calls.append(args._asdict())):
        model(**inputs())
    wide = [(call, name) for call in calls for name in call if name.endswith("weight") and call[name] is not None]
    assert len(wide) == count and all(call[name.replace("weight", "transposed")] is not None for call, name in wide)


def test_an_unchanged_weight_is_not_quantised_again_in_either_direction():
    """Spoilt copies stay so. The backward's kernel reads the transposed one, and its reference the other."""
    model, _ = warm()
    for name, spoilt in (("transposed", ON_GPU), ("data", True)):
        for each in held():
            getattr(each, name).view(torch.uint8).zero_()
        output, for_input, *_ = step(model).values()
        assert bool(for_input.any()) != spoilt and bool((output == model[2].bias).all()) == (name == "data")


def _replace(parameters, model):
    model[0].weight = nn.Parameter(model[0].weight.detach().flip(0))


def _through_an_address(parameters, model):
    torch.from_dlpack(model[0].weight.detach())[143, 31] += 1


def _reshape(parameters, model):
    model[0].weight.data = model[0].weight.data.view(32, 144).T


OTHER_CHANGES = {
    "in place": lambda parameters, model: nn.init.normal_(model[2].weight),
    "replaced": _replace,
    "an address": _through_an_address,
    "another layout": _reshape,
    "loaded": lambda _, model: model.load_state_dict({name: -each for name, each in model.state_dict().items()}),
    "cast and back": lambda _, model: model.to(torch.float8_e5m2).to(DTYPE),
}


@pytest.mark.parametrize("change", [*CHANGES, *OTHER_CHANGES])
def test_every_change_is_seen(change):
    def scenario(model):
        before = step(model)
        torch.manual_seed(5)
        OTHER_CHANGES.get(change, lambda parameters, _: CHANGES[change](parameters))(list(model.parameters()), model)
        first, second = step(model), step(model)
        assert_identical(first, second)
        assert not torch.equal(first[0], before[0])
        return first

    both(scenario)


def test_tied_weights_and_a_layer_that_runs_twice():
    def scenario(model):
        model[2].weight = nn.Parameter(model[0].weight.detach().T)
        for _ in range(3):
            found = step(model, lambda x: model(model(x)))
            model[0].weight.data.mul_(0.9)
        return found

    both(scenario)


def test_a_pending_backward_survives_other_forwards_and_a_new_weight():
    def scenario(model):
        first, second = model(x := rows()), model(2 * x)
        _replace(None, model)
        for _ in range(2):
            step(model)
        return {"": torch.autograd.grad((first * second).sum(), x)[0]}

    both(scenario)


def test_autograd_still_refuses_a_weight_that_changed_in_place():
    model, _ = warm()
    output = model(rows())
    nn.init.normal_(model[2].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("then", ["made", "dropped"])
def test_a_checkpoint_is_recomputed_as_it_ran(then, memory):
    model, _ = mlp()
    truth = step(model)
    memory.usage, later = (FULL, AMPLE) if then == "made" else (AMPLE, FULL)

    def run(x):
        output, before = checkpoint(model, x, use_reentrant=False), len(held())
        memory.usage = later
        model(x)
        assert {before, len(held())} == {0, 2}
        return output

    assert_identical(step(model, run), truth)


def test_a_checkpoint_whose_weights_move_before_its_recomputation():
    def scenario(model):
        def run(x):
            output = checkpoint(model, x, use_reentrant=False)
            model[0].weight.data = model[0].weight.data.clone()
            return output

        return step(model, run)

    both(scenario)


def test_inference_makes_none_and_copies_that_are_made_in_it_serve_training():
    model, report = mlp()
    with torch.inference_mode():
        first, _ = model(rows()), model(rows())
    model(rows()), model(rows())
    assert not held() and PART not in repr(report)
    truth = step(model)
    with torch.inference_mode():
        assert torch.equal(model(rows()), first) and held()
    assert_identical(step(model), truth)


def test_they_are_made_only_with_ample_room_and_dropped_when_it_runs_short(memory):
    size, (model, report) = 2 * 32 * 144, mlp()
    memory.usage = room.Usage(capacity=100 * size, peak=50 * size, allocated=23 * size, ran_out=False)
    truth = step(model)
    for change, kept in (
        ({}, False),  # a step of twice the size, an optimizer's state and the copies would take 91%
        ({"allocated": 25 * size}, True),
        ({"peak": 89 * size}, True),
        ({"peak": 91 * size}, False),
        ({"peak": 30 * size}, True),
        ({"ran_out": True}, False),
    ):
        memory.usage = memory.usage._replace(**change)
        assert_identical(step(model), truth)
        assert len(held()) == 2 * kept and ("too little" in reasons(report, PART).get("0", "")) != kept


def test_calls_that_the_host_may_limit_neither_make_nor_check_any(monkeypatch):
    monkeypatch.setattr(copies, "MIN_WORK", 320 * 32 * 144)
    (model, report), seen = warm(), []
    assert not held() and "so small" in reasons(report, PART)["0"]
    for _ in range(2):
        step(model, lambda x: model(x.repeat(2, 1)))
    assert len(held()) == 2 and report.swapped[PART]
    with observed(lambda op, args: seen.append(op.name)):
        step(model)
    assert "refresh_fp8" not in seen


@pytest.mark.parametrize("end", [jg.unpatch, jg.patch, lambda model: model.to(torch.float16)])
@pytest.mark.filterwarnings("ignore:jg.patch found nothing")
def test_their_memory_is_freed_at_once(end):
    model, _ = warm()
    memories = [weakref.ref(each.data.untyped_storage()) for each in held()]
    gc.disable()
    try:
        end(model)
        assert memories and not any(each() for each in memories)
    finally:
        gc.enable()


def test_state_pickles_and_copies_hold_none():
    (model, _), (fresh, _) = warm(), mlp()
    assert model.state_dict().keys() == fresh.state_dict().keys() and not list(model.buffers())
    assert len(pickle.dumps(model)) < len(pickle.dumps(fresh)) + 100
    twin = copy.deepcopy(model)
    assert len(held()) == 2
    twin[0].weight.data.neg_()
    truth, others = step(model), [step(twin) for _ in range(2)]
    assert len(held()) == 4
    assert_identical(step(model), truth)
    assert_identical(*others)


def _offloaded(model, x):
    with torch.autograd.graph.save_on_cpu():
        return model(x)


def _selective(model, x):
    contexts = functools.partial(create_selective_checkpoint_contexts, [])
    return checkpoint(model, x, use_reentrant=False, context_fn=contexts)


def _computed(model, x):
    return torch.func.functional_call(model, {name: 1 * each for name, each in model.named_parameters()}, x)


@pytest.mark.parametrize(
    ("run", "words"), [(_offloaded, "hooks"), (_selective, "selective"), (_computed, "no parameter")]
)
def test_calls_that_keep_none(run, words):
    model, report = mlp()
    found = [step(model, functools.partial(run, model)) for _ in range(2)]
    assert not held() and words in reasons(report, PART)["0"]
    assert_identical(found[1], step(model))


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 2), (torch.float16, 0)])
def test_under_autocast_only_weights_that_are_quantised_as_they_are(dtype, count):
    (model, _), (plain, _) = mlp(dtype=dtype), mlp(WITHOUT, dtype)
    for _ in range(2):
        assert_identical(*(step(each, torch.autocast(WHERE, torch.bfloat16)(each), dtype) for each in (model, plain)))
    assert len(held()) == count


def test_a_compiled_model_quantises_as_before_with_no_graph_break():
    model, _ = warm()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    step(model, compiled)
    model[0].weight.data.neg_()
    assert_identical(step(model, compiled), step(model))


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_moe", marks=[pytest.mark.gpu])])
def test_graphs_refresh_the_copies_and_follow_their_coming_and_going(family, monkeypatch, memory):
    if not ON_GPU:
        recorded_graphs.install(monkeypatch)
    monkeypatch.setattr(sizes, "_LEAST_STEP", 16)
    monkeypatch.setattr(copies, "MIN_WORK", MIN_WORK)
    replay, counts = layer.LayerGraphs.forward, []

    def counted(graphs, x):
        counts.append(len(set(graphs._fp8_copies)))
        return replay(graphs, x)

    (model, _), (plain, _) = (patched(family, options=each | {"graphs": True}) for each in (EVERY_LAYER, WITHOUT))
    for memory.usage in (FULL, FULL, AMPLE, AMPLE, AMPLE, AMPLE, FULL, FULL, FULL):
        memories = [weakref.ref(each.data.untyped_storage()) for each in held()]
        with monkeypatch.context() as only_here:
            only_here.setattr(layer.LayerGraphs, "forward", counted)
            found = gradients(model)
        assert_identical(found, gradients(plain))
        assert all((each() is None) == (memory.usage is FULL) for each in memories)
        CHANGES["data"]([*model.parameters(), *plain.parameters()])
    assert counts == [0, *[7 if family == "llama" else 6] * 2, 0]


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_gpu(monkeypatch):
    """With the card's own figures, but for what earlier tests have done to them."""
    monkeypatch.setattr(room, "usage", lambda device: MEASURED(device)._replace(ran_out=False))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    (model, _), x = warm(), rows()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(held()) == 2


@pytest.mark.gpu
def test_other_streams_and_your_own_graphs_use_none():
    (model, report), x, graph, side = warm(), rows().detach(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(side):
            model(x)
        assert "stream" in reasons(report, PART)["0"]
        with torch.cuda.graph(graph):
            output = model(x)
        jg.patch(model, **EVERY_LAYER)
        model[0].weight.neg_()
        graph.replay()
        assert torch.equal(output, model(x))
